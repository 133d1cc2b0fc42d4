"""Device-mapper, which answers without reading any disk, and so also while a link is dead."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from vm_iopolicy.host import commands, kernel
from vm_iopolicy.host.block.disks import BLOCK

# LVM's udev rules do not look into a device of this name, and 0.4.0 knows how to remove it.
MIRROR = "pvmove0"
# LVM does not scan a device whose UUID has its own prefix.
UUID_PREFIX = "LVM-vm-iopolicy-"


class Mirror(NamedTuple):
    synced: int
    regions: int
    health: str  # A letter for the original, and one for the copy. A is alive.
    holds_failures: bool = True  # False for the mirror that 0.4.0 had pvmove make.
    events: int = 0  # The kernel raises one for a failure, and one when the copy is complete.

    @property
    def fault(self) -> str | None:
        """Why the copy must not be committed."""
        if self.health[0] != "A":
            return "a request has failed on the original: check that disk"
        if self.health[1] != "A":
            return "a request has failed on the new copy"
        if self.events and self.synced < self.regions:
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
    """The kernel's name of each mapping."""
    names = (each for each in kernel.entries(BLOCK) if each.startswith("dm-"))
    return {
        name: each for each in names if (name := kernel.read_optional(f"{BLOCK}/{each}/dm/name"))
    }


def of_group(group: str) -> list[str]:
    """Its active volumes, each before those that it rests on."""
    prefix = name_of(group, "")
    found = [n for n in devices() if n.startswith(prefix) and not n.startswith(f"{prefix}-")]
    return sorted(found, key=lambda name: (name.startswith(name_of(group, "pvmove")), name))


def is_suspended(name: str) -> bool:
    return kernel.read_optional(f"{BLOCK}/{devices().get(name)}/dm/suspended") == "1"


def beneath(name: str) -> list[str]:
    return kernel.entries(f"{BLOCK}/{devices().get(name)}/slaves")


def number_of(device: str) -> str:
    found = os.stat(kernel.path(device)).st_rdev
    return f"{os.major(found)}:{os.minor(found)}"


def number(name: str) -> str:
    return kernel.read(f"{BLOCK}/{devices().get(name)}/dev")


def sectors(name: str) -> int:
    return int(kernel.read(f"{BLOCK}/{devices().get(name)}/size"))


def mirror(group: str) -> Mirror | None:
    """The mirror of the group's copy, if one is under way."""
    name = name_of(group, MIRROR)
    said = run("status", "--verbose", "--noflush", "--", name) if name in devices() else ""
    status = re.search(r"^0 \d+ mirror 2 \S+ \S+ (\d+)/(\d+) 1 (\w\w) ", said, re.MULTILINE)
    if not status:
        return None
    (events,) = re.findall(r"^Event number: +(\d+)$", said, re.MULTILINE)
    is_ours = f"\nUUID: {UUID_PREFIX}" in said
    return Mirror(int(status[1]), int(status[2]), status[3], is_ours, int(events))


def create_hidden(name: str, table: str) -> str:
    """Creates a device that LVM does not scan, and returns its major:minor."""
    run("create", f"--uuid={UUID_PREFIX}{os.urandom(8).hex()}", "--", name, feed=table)
    return number(name)


def load(name: str, table: str, writable: bool) -> None:
    """It takes effect at the next `resume`."""
    run("load", *(() if writable else ("--readonly",)), "--", name, feed=table)


def suspend(names: list[str], requeue: bool = False) -> None:
    """Waits for the requests under way, and holds back new ones.

    With `requeue`, those that a mirror holds after a failure wait for the next table.
    """
    run("suspend", "--nolockfs", *(("--noflush",) if requeue else ()), "--", *names)


def resume(names: list[str]) -> None:
    # Without waiting for udev, whose probe of one device may need the next.
    run("resume", "--nolockfs", "--noudevsync", "--", *names)


def remove(names: list[str]) -> None:
    for name in names:
        if is_suspended(name):
            run("clear", "--", name)
            resume([name])
    if names:
        run("remove", "--retry", "--", *names)


def kernel_name(device: str) -> str:
    return os.path.basename(os.path.realpath(kernel.path(device)))
