"""Queries and changes device-mapper. It reads no disk, so it works while an iSCSI link is dead."""

from __future__ import annotations

import fcntl
import os
import re
import struct
from typing import NamedTuple

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.host.block.disks import BLOCK

# LVM's udev rules do not look into a device of this name, and 0.4.0 knows how to remove it.
MIRROR = "pvmove0"
# LVM does not scan a device whose UUID has its own prefix.
UUID_PREFIX = "LVM-vm-iopolicy-"
CONTROL, DM_DEV_STATUS = "/dev/mapper/control", 0xC138FD07
# The kernel's struct dm_ioctl, with only its version, size, event number and name.
DM_IOCTL = struct.Struct("=3II16xI12x128s136x")

_known: dict[str, str] = {}  # An earlier result of `devices`.


class Mirror(NamedTuple):
    """The status of a mirror, as dmsetup reports it."""

    synced: int
    regions: int
    health: str  # A letter for the original, and one for the copy. A is alive.
    holds_failures: bool = True  # False for a mirror made by pvmove, as 0.4.0 used.
    events: int = 0  # The kernel raises one for a failure, and one when the copy is complete.

    @property
    def fault(self) -> str | None:
        """Why the copy must not be committed, or None if it is healthy."""
        if self.health[0] != "A":
            return "a request has failed on the original: check that disk"
        if self.health[1] != "A":
            return "a request has failed on the new copy"
        if self.events > (self.synced == self.regions):
            # The kernel resets the letters when the copy ends, even if a write has just failed.
            return "a write has failed on the original or on the new copy"
        if not self.holds_failures:
            return "an older release began the copy, and its mirror can hide failures"
        return None

    @property
    def original_lacks_writes(self) -> bool:
        """Whether the guest was told that a write had succeeded which failed on the original."""
        return not self.holds_failures and self.health[0] in "DF"


def run(*arguments: str, feed: str = "") -> str:
    return commands.run("dmsetup", *arguments, timeout=None, package="dmsetup", feed=feed)


def name_of(group: str, volume: str) -> str:
    return f"{group.replace('-', '--')}-{volume.replace('-', '--')}"


def devices() -> dict[str, str]:
    """Return the kernel's name, such as dm-3, for the name of each mapping."""
    names = (entry for entry in kernel_files.entries(BLOCK) if entry.startswith("dm-"))
    return {
        name: entry
        for entry in names
        if (name := kernel_files.read_optional(f"{BLOCK}/{entry}/dm/name"))
    }


def of_group(group: str) -> list[str]:
    """Return the group's active mappings, each one before the mappings that it uses."""
    prefix = name_of(group, "")
    found = [n for n in devices() if n.startswith(prefix) and not n.startswith(f"{prefix}-")]
    return sorted(found, key=lambda name: (name.startswith(name_of(group, "pvmove")), name))


def is_suspended(name: str) -> bool:
    return kernel_files.read_optional(f"{_folder(name)}/dm/suspended") == "1"


def beneath(name: str) -> list[str]:
    """Return the kernel's names of the devices that the mapping uses."""
    return kernel_files.entries(f"{_folder(name)}/slaves")


def number_of(device: str) -> str:
    """Return the major:minor of a device's path."""
    found = os.stat(kernel_files.path(device)).st_rdev
    return f"{os.major(found)}:{os.minor(found)}"


def number(name: str) -> str:
    """Return the major:minor of a mapping."""
    return kernel_files.read(f"{_folder(name)}/dev")


def sectors(name: str) -> int:
    return int(kernel_files.read(f"{_folder(name)}/size"))


def mirror(group: str) -> Mirror | None:
    """Return the status of the group's mirror, or None if no copy is in progress."""
    name = name_of(group, MIRROR)
    output = run("status", "--verbose", "--noflush", "--", name) if name in devices() else ""
    status = re.search(r"^0 \d+ mirror 2 \S+ \S+ (\d+)/(\d+) 1 (\w\w) ", output, re.MULTILINE)
    if not status:
        return None
    (events,) = re.findall(r"^Event number: +(\d+)$", output, re.MULTILINE)
    is_ours = f"\nUUID: {UUID_PREFIX}" in output
    return Mirror(int(status[1]), int(status[2]), status[3], is_ours, int(events))


def events(name: str) -> int | None:
    """Return the mapping's count of events, or None. This is far cheaper than running dmsetup."""
    request = DM_IOCTL.pack(4, 0, 0, DM_IOCTL.size, 0, name.encode())
    try:
        with open(kernel_files.path(CONTROL), "rb", buffering=0) as control:
            return int(DM_IOCTL.unpack(fcntl.ioctl(control, DM_DEV_STATUS, request))[4])
    except OSError:
        return None


def create_hidden(name: str, table: str) -> str:
    """Create a device that LVM does not scan, and return its major:minor. It needs no node."""
    uuid = f"{UUID_PREFIX}{os.urandom(8).hex()}"
    run("create", "--noudevsync", f"--uuid={uuid}", "--", name, feed=table)
    return number(name)


def load(name: str, table: str, writable: bool) -> None:
    """Load a table, which takes effect at the next `resume`."""
    run("load", *(() if writable else ("--readonly",)), "--", name, feed=table)


def suspend(names: list[str], requeue: bool = False) -> None:
    """Wait for the requests in progress, and block new ones.

    With `requeue`, the requests that a mirror holds after a failure wait for the next table.
    """
    run("suspend", "--nolockfs", *(("--noflush",) if requeue else ()), "--", *names)


def resume(names: list[str]) -> None:
    # Do not wait for udev. Its probe of one device may need another that is still suspended.
    run("resume", "--nolockfs", "--noudevsync", "--", *names)


def remove(names: list[str]) -> None:
    for name in names:
        if is_suspended(name):
            run("clear", "--", name)
            resume([name])
    if names:
        run("remove", "--retry", "--", *names)


def kernel_name(device: str) -> str:
    return os.path.basename(os.path.realpath(kernel_files.path(device)))


def _folder(name: str) -> str:
    """Return the mapping's folder in sysfs. A search of every device would add to the downtime."""
    folder = f"{BLOCK}/{_known.get(name)}"
    if kernel_files.read_optional(f"{folder}/dm/name") == name:
        return folder
    _known.update(found := devices())
    return f"{BLOCK}/{found.get(name)}"
