"""Starts a migration's worker in a transient systemd unit, and sends signals to it."""

from __future__ import annotations

import json
import os
import signal
import time
from contextlib import suppress
from typing import Any

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.host.processes import Process
from vm_iopolicy.migration import events
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Busy, Error
from vm_iopolicy.util.paths import PROGRAM, RUN_DIR, Paths, file_name

ABORT = signal.SIGUSR1
# At a shutdown, the worker is stopped before these units, so that it can roll back or finish.
AFTER = (
    *("network.target", "iscsid.service", "open-iscsi.service", "blk-availability.service"),
    *("libvirtd.service", "virtqemud.service", "libvirt-guests.service", "xendomains.service"),
    "vm-iopolicy.service",
)
PROPERTIES = (
    f"After={' '.join(AFTER)}",
    "KillMode=mixed",
    "TimeoutStopSec=600",
    "OOMScoreAdjust=-900",
    "SyslogIdentifier=vm-iopolicy",
)


def running(name: str) -> Process | None:
    worker = events.worker_of(name)
    return worker if worker and worker.alive() else None


def send(name: str, number: int) -> bool:
    """Send a signal to the guest's worker. Return False if there is no worker."""
    with suppress(ProcessLookupError):
        if worker := running(name):
            os.kill(worker.pid, number)
            return True
    return False


def launch(paths: Paths, name: str, options: dict[str, Any] | None, abort: bool = False) -> None:
    """Start a worker, and return once it can be followed.

    Without options, the worker resolves an earlier migration.
    """
    with files.Lock(paths.in_state("locks", "launches", file_name(name))):
        if running(name):
            raise Busy(
                f"{name} is being migrated", f"follow it: vm-iopolicy migrate --resume {name}"
            )
        earlier, unit = events.worker_of(name), f"vm-iopolicy-migrate-{os.urandom(6).hex()}"
        # The request goes into a file. It may hold secrets, and systemd would expand parts of a
        # domain's name in an argument.
        path = kernel_files.path(f"{RUN_DIR}/{unit}.json")
        folders = [paths.config, paths.state]
        request = {"domain": name, "options": options, "abort": abort, "paths": folders}
        files.write_atomically(path, json.dumps(request).encode(), 0o600)
        try:
            _start(unit, path)
            while events.worker_of(name) == earlier:
                if not _wait(unit, name, earlier):
                    raise Error("the migration's worker did not start", f"journalctl -u {unit}")
        except (Error, OSError):
            files.remove(path)
            raise


def _start(unit: str, request: str) -> None:
    agent = ["--setenv=SSH_AUTH_SOCK"] if os.environ.get("SSH_AUTH_SOCK") else []
    commands.run(
        *("systemd-run", "--quiet", "--collect", f"--unit={unit}", *agent),
        "--description=Migration of a guest by vm-iopolicy",
        *(f"--property={setting}" for setting in PROPERTIES),
        *("--", PROGRAM, "worker", request),
        package="systemd",
    )


def _wait(unit: str, name: str, earlier: Process | None) -> bool:
    """Wait up to five seconds for the worker. Return False if its unit has ended silently."""
    for _ in range(50):
        if events.worker_of(name) != earlier:
            return True
        time.sleep(0.1)
    state = commands.run("systemctl", "show", "--value", "--property=ActiveState", unit).strip()
    return state in ("active", "activating") or events.worker_of(name) != earlier
