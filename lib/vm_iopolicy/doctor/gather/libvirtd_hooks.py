"""Finds out whether libvirtd has loaded the hook and may run it, without connecting to it."""

from __future__ import annotations

import ctypes
import json
import os
import time

from vm_iopolicy.doctor.facts import Confinement, HookLoading, Unknown
from vm_iopolicy.doctor.failed_reads import require_root
from vm_iopolicy.doctor.gather import installation
from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.host.processes import Process
from vm_iopolicy.hypervisors.libvirt import daemon

UNIT = "libvirtd.service"
# systemd's id for the entry that it logs when a unit has been reloaded.
RELOADED = "7b05ebc668384222baa8881179cfda54"
MAY_EXECUTE = 1


def loading(drivers: list[str]) -> list[HookLoading]:
    """libvirt has no call for this. It looks for a driver's hooks when it starts or reloads."""
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - _running().started_at()
    return [_loading(driver, time.time() - age) for driver in drivers]


def confinement(drivers: list[str]) -> Confinement | None:
    attributes = f"/proc/{_running().pid}/attr"
    label = kernel_files.read_optional(f"{attributes}/apparmor/current") or ""
    profile, _, mode = label.rpartition(" ")
    if mode not in ("(enforce)", "(kill)"):
        return None
    targets = {
        each.path: os.path.realpath(kernel_files.path(each.path)).removeprefix(kernel_files.ROOT)
        for each in installation.hooks(drivers)
        if each.exists
    }
    denied = (pair for pair in targets.items() if not may_execute(profile, pair[1]))
    return Confinement(profile, tuple(denied))


def may_execute(profile: str, path: str) -> bool:
    """Ask the kernel, because the profile that it has loaded may differ from the files."""
    library = ctypes.CDLL("libapparmor.so.1", use_errno=True)
    allowed, audited = ctypes.c_int(), ctypes.c_int()
    names = map(os.fsencode, (profile, path))
    if library.aa_query_file_path(MAY_EXECUTE, *names, *map(ctypes.byref, (allowed, audited))):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), f"AppArmor's profile {profile}")
    return bool(allowed.value)


def _running() -> Process:
    if found := daemon.process():
        return found
    raise Unknown("libvirtd is not running")


def _loading(driver: str, started: float) -> HookLoading:
    folder = f"{installation.HOOKS}/{driver}.d"
    if not installation.script(installation.hook_path(driver)).executable:
        raise Unknown("the hook is not installed")
    paths = [
        f"{installation.HOOKS}/{driver}",
        *(f"{folder}/{n}" for n in kernel_files.entries(folder)),
    ]
    usable = (kernel_files.path(path) for path in paths if installation.script(path).executable)
    # Use the change time, because a move or a chmod sets that too.
    installed = min(max(os.stat(path).st_ctime, os.lstat(path).st_ctime) for path in usable)
    if installed < started:
        return HookLoading(folder, installed, started)
    require_root("libvirtd's reloads in the journal")
    noticed = _last_entry(
        *(f"MESSAGE_ID={RELOADED}", f"UNIT={UNIT}", "JOB_RESULT=done", "_PID=1", "+"),
        *("SYSLOG_IDENTIFIER=vm-iopolicy", f"_SYSTEMD_UNIT={UNIT}"),
    )
    is_on_record = noticed > installed or bool(_last_entry(f"--until=@{int(installed) + 1}"))
    return HookLoading(folder, installed, max(started, noticed), is_on_record)


def _last_entry(*conditions: str) -> float:
    """Return the time of the last matching journal entry of this boot, or 0 if there is none."""
    options = ("--boot", "--reverse", "--lines=1", "--quiet", "--output=json")
    entry = commands.run("journalctl", *options, *conditions)
    return int(json.loads(entry)["__REALTIME_TIMESTAMP"]) / 1e6 if entry.strip() else 0
