"""Checks that a disk is idle, as far as the kernel's counters can show it."""

from __future__ import annotations

from collections.abc import Sequence

from vm_iopolicy.calibration import counters, signals
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block.disks import BLOCK, Disk
from vm_iopolicy.util.errors import Refused

# A disk is idle if its mean number of requests in flight is no higher than this.
IDLE_DEPTH = 0.05
IDLE_SECONDS = 1.5
IDLE_TRIES = 4
BUSY_HINT = "add --online, pause or stop whatever uses it, or copy an identical disk's model"


def require_counted(disks: Sequence[Disk]) -> None:
    for disk in disks:
        switch = f"{BLOCK}/{disk.name}/queue/iostats"
        if kernel_files.read_optional(switch) == "0":
            raise Refused(f"the kernel does not count {disk.name}'s I/O", f"write 1 to {switch}")


def require_idle(disks: Sequence[Disk]) -> None:
    """Raise Refused if a disk is busy. It tries several times, to allow for a short log flush."""
    require_counted(disks)
    for _ in range(IDLE_TRIES):
        before = {disk: counters.read(disk) for disk in disks}
        signals.pause(IDLE_SECONDS)
        used = {disk: counters.read(disk).since(before[disk]) for disk in disks}
        disk, busiest = max(used.items(), key=lambda item: item[1].depth)
        if busiest.depth <= IDLE_DEPTH:
            return
    rate = (busiest.reads + busiest.writes) / busiest.seconds
    raise Refused(
        f"{disk.name} is busy with other I/O ({rate:.0f} requests a second), "
        "which would make its model too low",
        BUSY_HINT,
    )
