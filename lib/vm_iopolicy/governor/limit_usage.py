"""Says how much of some I/O counts towards a limit, such as `iops` or `read_bandwidth`."""

from __future__ import annotations

from vm_iopolicy.engine.settings import shared_limits
from vm_iopolicy.host.block import io_counters


def counted_towards(counts: io_counters.Counts, key: str) -> float:
    """Return the part of the counts that a limit with this key of the policy applies to."""
    return sum(counts.get(io_counters.IO_MAX[field], 0) for field in shared_limits.IO_MAX[key])
