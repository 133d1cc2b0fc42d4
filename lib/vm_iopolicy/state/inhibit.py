"""Records the domains that must not start on this host, whatever their policy says.

A domain is inhibited while its disks are being moved or converted. Every hook imports this module.
"""

from __future__ import annotations

import os

from vm_iopolicy.util.paths import Paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import AbstractContextManager

VERSION = 1
FOLDER = "barred"


def reason(paths: Paths, name: str) -> str | None:
    """Return why the domain must not start, or None. An unreadable record inhibits it too."""
    try:
        if not os.listdir(paths.in_state(FOLDER)):
            return None
    except OSError:
        return None
    from vm_iopolicy.host import kernel_files
    from vm_iopolicy.host.processes import Process
    from vm_iopolicy.util import files
    from vm_iopolicy.util.errors import Refused

    try:
        record = files.read_record(paths.record(FOLDER, name), VERSION)
    except (Refused, OSError) as error:
        return str(error)
    if not record:
        return None
    if record["process"] and not (
        record["boot"] == kernel_files.boot_id() and Process(*record["process"]).alive()
    ):
        return None
    return str(record["reason"])


def add(paths: Paths, name: str, why: str, ends_with_process: bool = False) -> None:
    """Inhibit the domain until `remove`. With `ends_with_process`, it also ends when we exit."""
    from vm_iopolicy.host import kernel_files, processes
    from vm_iopolicy.util import files

    process = processes.find(os.getpid()) if ends_with_process else None
    record = {"reason": why, "process": process, "boot": kernel_files.boot_id()}
    files.write_record(paths.record(FOLDER, name), VERSION, record)


def remove(paths: Paths, name: str) -> None:
    from vm_iopolicy.util import files

    files.remove_durably(paths.record(FOLDER, name))


def while_running(paths: Paths, name: str, why: str) -> AbstractContextManager[object]:
    """Inhibit the domain during a `with` block. The inhibit ends if this process is killed."""
    from contextlib import ExitStack

    from vm_iopolicy.util.errors import Busy

    if other := reason(paths, name):
        raise Busy(f"{name}: {other}")
    add(paths, name, why, ends_with_process=True)
    stack = ExitStack()
    stack.callback(remove, paths, name)
    return stack
