"""Learns above which latency a datastore is congested."""

from __future__ import annotations

import math

# The storage is quiet while it has fewer than this many requests on average.
QUIET_DEPTH = 1.5
# It is congested at this multiple of its quiet latency.
CONGESTED = 1.5
# The quiet latency follows a lower figure at once, and a higher one by this factor a period.
QUIET_RISE = 1.05
# Two latencies count as the same within this factor.
SAME = 1.1


class Threshold:
    def __init__(self) -> None:
        self._quiet = 0.0
        self._harmless = 0.0
        self._harmless_until = 0.0

    def at(self, now: float) -> float | None:
        """Return None if nothing is known yet, in which case any latency may be congestion."""
        harmless = self._harmless if now < self._harmless_until else 0
        return CONGESTED * max(self._quiet, harmless) or None

    def observe(self, latency: float | None, iops: float) -> None:
        if latency and latency * iops < QUIET_DEPTH:
            self._quiet = min(latency, QUIET_RISE * (self._quiet or math.inf))

    def is_harmless(self, before: float | None, after: float | None, until: float) -> bool:
        """Judge the latencies before and after a cut. One that stays the same is not a queue."""
        if not before or not after or not 1 / SAME < after / before < SAME:
            return False
        self._harmless, self._harmless_until = before, until
        return True
