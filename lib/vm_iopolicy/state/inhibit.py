"""Domains that must not start on this host, whatever their policy. On every hook's path."""

from __future__ import annotations

import os

from vm_iopolicy.util.paths import Paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from contextlib import AbstractContextManager

VERSION = 1
FOLDER = "barred"


def reason(paths: Paths, name: str) -> str | None:
    try:
        if not os.listdir(paths.in_state(FOLDER)):
            return None
    except OSError:
        return None
    from vm_iopolicy.host import kernel
    from vm_iopolicy.host.processes import Process
    from vm_iopolicy.util import files
    from vm_iopolicy.util.errors import Refused

    try:
        bar = files.read_record(paths.record(FOLDER, name), VERSION)
    except (Refused, OSError) as error:
        return str(error)
    if not bar:
        return None
    if bar["process"] and not (
        bar["boot"] == kernel.boot_id() and Process(*bar["process"]).alive()
    ):
        return None
    return str(bar["reason"])


def add(paths: Paths, name: str, why: str, ends_with_process: bool = False) -> None:
    from vm_iopolicy.host import kernel, processes
    from vm_iopolicy.util import files

    process = processes.find(os.getpid()) if ends_with_process else None
    bar = {"reason": why, "process": process, "boot": kernel.boot_id()}
    files.write_record(paths.record(FOLDER, name), VERSION, bar)


def remove(paths: Paths, name: str) -> None:
    from vm_iopolicy.util import files

    files.remove_durably(paths.record(FOLDER, name))


def while_running(paths: Paths, name: str, why: str) -> AbstractContextManager[object]:
    """For a block. A killed process leaves no bar in force."""
    from contextlib import ExitStack

    from vm_iopolicy.util.errors import Busy

    if other := reason(paths, name):
        raise Busy(f"{name}: {other}")
    add(paths, name, why, ends_with_process=True)
    stack = ExitStack()
    stack.callback(remove, paths, name)
    return stack
