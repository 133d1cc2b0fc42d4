"""Adds up rates: reads with writes, and those of several disks."""

from __future__ import annotations

from vm_iopolicy.governor.steering.controller_types import Rate
from vm_iopolicy.host.block.io_counters import Counts


def total_of(counts: Counts) -> Rate:
    return Rate(
        counts.get("reads", 0) + counts.get("writes", 0),
        counts.get("read_bytes", 0) + counts.get("write_bytes", 0),
    )


def added(rates: list[Rate]) -> Rate:
    return rates[0] if len(rates) == 1 else Rate(*map(sum, zip(*rates, strict=True)))
