"""Parses a block device's `stat` file."""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.util.units import SECTOR

# The kernel prints times in 32 bits. At a queue depth of 40 they wrap in 30 hours.
TIME_RANGE = 1 << 32


class Stat(NamedTuple):
    """Times are in milliseconds."""

    reads: int
    read_bytes: int
    read_time: int
    writes: int
    write_bytes: int
    write_time: int
    busy_time: int  # The time with at least one request in flight.
    queued_time: int  # The sum over all requests, including discards and flushes.
    in_flight: int = 0

    def since(self, earlier: Stat) -> Stat:
        """Return the change in each field since an earlier reading."""
        changes = zip(self._fields, self, earlier, strict=True)
        return Stat(
            *(
                (now - then) % TIME_RANGE if name.endswith("_time") else now - then
                for name, now, then in changes
            )
        )


def parse(text: str) -> Stat:
    fields = [int(each) for each in text.split()]
    reads, _, read, read_time, writes, _, written, write_time, in_flight, busy, queued = fields[:11]
    return Stat(
        *(reads, read * SECTOR, read_time),
        *(writes, written * SECTOR, write_time),
        *(busy, queued, in_flight),
    )
