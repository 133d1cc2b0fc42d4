"""A block device's `stat` file."""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.units import SECTOR


class Stat(NamedTuple):
    """Times are in milliseconds."""

    reads: int
    read_bytes: int
    read_time: int
    writes: int
    write_bytes: int
    write_time: int
    busy_time: int  # With at least one request.
    queued_time: int  # Of all requests together.


def parse(text: str) -> Stat:
    fields = [int(each) for each in text.split()]
    reads, _, read, read_time, writes, _, written, write_time, _, busy, queued = fields[:11]
    return Stat(reads, read * SECTOR, read_time, writes, written * SECTOR, write_time, busy, queued)
