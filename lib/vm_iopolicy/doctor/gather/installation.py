"""Reads the state of the package's hooks, scripts and service, and the cgroup controllers."""

from __future__ import annotations

import os
import stat

from vm_iopolicy.doctor.facts import ScriptFile, UnitState
from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.hypervisors.xen import BLOCK_SCRIPT
from vm_iopolicy.util.paths import PROGRAM

HOOKS = "/etc/libvirt/hooks"
VIF_SCRIPT = "vif-iopolicy"


def hook_path(driver: str) -> str:
    return f"{HOOKS}/{driver}.d/vm-iopolicy"


def hooks(drivers: list[str]) -> list[ScriptFile]:
    """Return the hooks and the program that they run. Without it they silently do nothing."""
    return [script(path) for path in (*map(hook_path, drivers), PROGRAM)]


def xen_scripts() -> list[ScriptFile]:
    names = ("vif-post.d/vm-iopolicy.hook", BLOCK_SCRIPT, VIF_SCRIPT)
    return [script(path) for path in (*(f"/etc/xen/scripts/{name}" for name in names), PROGRAM)]


def script(path: str) -> ScriptFile:
    try:
        mode = os.stat(kernel_files.path(path)).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return ScriptFile(path, False, False)
    return ScriptFile(path, stat.S_ISREG(mode), stat.S_ISREG(mode) and bool(mode & 0o111))


def unit(name: str) -> UnitState:
    shown = commands.run("systemctl", "show", "--property=ActiveState,UnitFileState", "--", name)
    values = dict(line.partition("=")[::2] for line in shown.splitlines())
    return UnitState(values["ActiveState"], values.get("UnitFileState", ""))


def controllers() -> frozenset[str] | None:
    listing = f"{hierarchy.TOP}/cgroup.controllers"
    return frozenset(kernel_files.read(listing).split()) if kernel_files.exists(listing) else None
