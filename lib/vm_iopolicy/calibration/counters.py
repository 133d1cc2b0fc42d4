"""Reads the kernel's I/O counters of a disk, and checks that a disk is idle."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from vm_iopolicy.calibration import signals
from vm_iopolicy.host import kernel
from vm_iopolicy.host.block import blockstat
from vm_iopolicy.host.block.disks import BLOCK, Disk
from vm_iopolicy.util.errors import Refused

# A disk is idle if its mean number of requests in flight is no higher than this.
IDLE_DEPTH = 0.05
IDLE_SECONDS = 1.5
IDLE_TRIES = 4
BUSY_HINT = "add --online, pause or stop whatever uses it, or copy an identical disk's model"


class Counters(NamedTuple):
    seconds: float
    reads: float
    read_bytes: float
    writes: float
    written_bytes: float
    queued_seconds: float

    def since(self, earlier: Counters) -> Counters:
        return Counters(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def depth(self) -> float:
        """The mean number of requests in flight."""
        return self.queued_seconds / self.seconds


def read(disk: Disk) -> Counters:
    stat = blockstat.parse(kernel.read(f"{BLOCK}/{disk.name}/stat"))
    return Counters(
        seconds=time.monotonic(),
        reads=stat.reads,
        read_bytes=stat.read_bytes,
        writes=stat.writes,
        written_bytes=stat.write_bytes,
        queued_seconds=stat.queued_time / 1000,
    )


def require_counted(disks: Sequence[Disk]) -> None:
    for disk in disks:
        switch = f"{BLOCK}/{disk.name}/queue/iostats"
        if kernel.read_optional(switch) == "0":
            raise Refused(f"the kernel does not count {disk.name}'s I/O", f"write 1 to {switch}")


def require_idle(disks: Sequence[Disk]) -> None:
    """Raise Refused if a disk is busy. It tries several times, to allow for a short log flush."""
    require_counted(disks)
    for _ in range(IDLE_TRIES):
        before = {disk: read(disk) for disk in disks}
        signals.pause(IDLE_SECONDS)
        used = {disk: read(disk).since(before[disk]) for disk in disks}
        disk, busiest = max(used.items(), key=lambda item: item[1].depth)
        if busiest.depth <= IDLE_DEPTH:
            return
    rate = (busiest.reads + busiest.writes) / busiest.seconds
    raise Refused(
        f"{disk.name} is busy with other I/O ({rate:.0f} requests a second), "
        "which would make its model too low",
        BUSY_HINT,
    )
