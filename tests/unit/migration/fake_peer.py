"""`vm-iopolicy peer` on a host with no guests. Arguments: its folder, and its protocols."""

import sys
from types import SimpleNamespace

from vm_iopolicy.cli import app
from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.hypervisors import detect, migration_driver
from vm_iopolicy.migration import transport


def forbidden(*argv, **_):
    sys.exit(f"this would reach the real host: {argv}")


def state(name):
    print('{"result": "what a library prints"}', flush=True)
    return migration_driver.OFF


if __name__ == "__main__":
    kernel_files.ROOT, *protocols = sys.argv[1:]
    transport.PROTOCOLS[:] = map(int, protocols)
    commands.run = forbidden
    detect.connect_for_migration = lambda paths: SimpleNamespace(state=state)
    folders = [
        "--config-dir",
        f"{kernel_files.ROOT}/etc",
        "--state-dir",
        f"{kernel_files.ROOT}/state",
    ]
    sys.exit(app.main([*folders, "peer"]))
