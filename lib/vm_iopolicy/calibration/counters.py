"""Reads the kernel's I/O counters of a disk."""

from __future__ import annotations

import time
from typing import NamedTuple

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import blockstat
from vm_iopolicy.host.block.disks import BLOCK, Disk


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
    stat = blockstat.parse(kernel_files.read(f"{BLOCK}/{disk.name}/stat"))
    return Counters(
        seconds=time.monotonic(),
        reads=stat.reads,
        read_bytes=stat.read_bytes,
        writes=stat.writes,
        written_bytes=stat.write_bytes,
        queued_seconds=stat.queued_time / 1000,
    )
