"""What steering is told about one datastore in each cycle, and what it answers.

Rates are per second and are means over the cycle. Times are in seconds.
"""

from __future__ import annotations

import math
from typing import NamedTuple


class Rate(NamedTuple):
    """Requests and bytes per second, of reads and writes together."""

    iops: float = 0
    bps: float = 0


UNLIMITED = Rate(math.inf, math.inf)


class Tenant(NamedTuple):
    """Consumers that compete as one party, and divide what they get by their own weights."""

    name: str
    weight: float
    minimum: Rate = Rate()


class Consumer(NamedTuple):
    """The disks of one guest that share one cap."""

    used: Rate
    weight: float = 100
    # The mean time of the requests that completed, or None if that is unknown.
    latency: float | None = None
    # QEMU's times include the wait for its own throttle. Those of a block device do not.
    latency_includes_cap: bool = True
    tenant: Tenant | None = None
    minimum: Rate = Rate()
    # The administrator's limit, or the consumer's present part of a shared one.
    limit: Rate = UNLIMITED


class Observation(NamedTuple):
    seconds: float  # The length of the cycle.
    consumers: dict[str, Consumer]
    # The mean time of the datastore's requests as the kernel counts it, without any wait for a
    # cap. It is None if the kernel does not see them, or if none completed.
    latency: float | None = None
    stated_latency: float | None = None
    # The requests that the kernel counts, which include those of the host and of other guests.
    kernel_iops: float = 0


class Report(NamedTuple):
    is_congested: bool = False
    latency: float | None = None
    threshold: float | None = None  # Above this latency the datastore counts as congested.
    capacity: Rate | None = None  # What this host's consumers got when it was last congested.
    unmet_minimums: frozenset[str] = frozenset()  # The names of consumers.
    misses_latency_target: bool = False


class Decision(NamedTuple):
    # A consumer that is not named has no cap. A cap is never above the consumer's limit, and stays
    # exactly the same from cycle to cycle until it is worth writing again.
    caps: dict[str, Rate]
    report: Report
