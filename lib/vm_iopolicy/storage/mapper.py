"""Device-mapper, which answers without reading any disk, and so also while a link is dead."""

from __future__ import annotations

import os
from typing import NamedTuple

from vm_iopolicy.host import commands, kernel
from vm_iopolicy.host.disks import BLOCK

MIRROR = "pvmove0"


class Mirror(NamedTuple):
    synced: int
    regions: int
    health: str  # A letter a leg, the old one first. A is alive.

    @property
    def is_healthy(self) -> bool:
        return self.health == "AA"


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


def mirror(group: str) -> Mirror | None:
    """pvmove's, if there is one."""
    name = name_of(group, MIRROR)
    words = run("status", "--noflush", "--", name).split() if name in devices() else []
    if words[2:4] != ["mirror", "2"]:
        return None
    synced, regions = map(int, words[6].split("/"))
    return Mirror(synced, regions, words[8])


def load(name: str, table: str, writable: bool) -> None:
    """It takes effect at the next `resume`."""
    run("load", *(() if writable else ("--readonly",)), "--", name, feed=table)


def suspend(names: list[str]) -> None:
    """Waits for the requests under way, and holds back new ones."""
    run("suspend", "--nolockfs", "--", *names)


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
