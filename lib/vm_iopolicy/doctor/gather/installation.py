"""The package's own files and unit, and the cgroups that they need."""

from __future__ import annotations

import os
import stat

from vm_iopolicy.doctor.facts import Script, Unit
from vm_iopolicy.host import commands, kernel
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.hypervisors.xen import BLOCK_SCRIPT
from vm_iopolicy.util.paths import PROGRAM

HOOKS = "/etc/libvirt/hooks"
VIF_SCRIPT = "vif-iopolicy"


def hook_of(driver: str) -> str:
    return f"{HOOKS}/{driver}.d/vm-iopolicy"


def hooks(drivers: list[str]) -> list[Script]:
    """Without the program, they do nothing and say nothing."""
    return [script(path) for path in (*map(hook_of, drivers), PROGRAM)]


def xen_scripts() -> list[Script]:
    names = ("vif-post.d/vm-iopolicy.hook", BLOCK_SCRIPT, VIF_SCRIPT)
    return [script(path) for path in (*(f"/etc/xen/scripts/{name}" for name in names), PROGRAM)]


def script(path: str) -> Script:
    try:
        mode = os.stat(kernel.path(path)).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return Script(path, False, False)
    return Script(path, stat.S_ISREG(mode), stat.S_ISREG(mode) and bool(mode & 0o111))


def unit(name: str) -> Unit:
    shown = commands.run("systemctl", "show", "--property=ActiveState,UnitFileState", "--", name)
    values = dict(line.partition("=")[::2] for line in shown.splitlines())
    return Unit(values["ActiveState"], values.get("UnitFileState", ""))


def controllers() -> frozenset[str] | None:
    listing = f"{hierarchy.TOP}/cgroup.controllers"
    return frozenset(kernel.read(listing).split()) if kernel.exists(listing) else None
