"""Learns above which latency a datastore is congested."""

from __future__ import annotations

import math
from collections import deque

from vm_iopolicy.governor.steering.period import Period

# The storage is quiet while it has fewer than this many requests on average.
QUIET_DEPTH = 1.5
# It is congested at this multiple of its quiet latency.
CONGESTED = 1.5
# The quiet latency follows a lower figure at once, and a higher one by this factor a period.
QUIET_RISE = 1.05
# Two latencies count as the same within this factor.
SAME = 1.25
# A latency that was not a queue counts as quiet for this many seconds, and twice as long each
# further time.
FIRST_TRUST, LONGEST_TRUST = 120.0, 960.0
# A latency is not a queue if it stayed the same while the load varied by this factor, because full
# storage cannot deliver more. At most REMEMBERED periods in a row are compared.
VARIED, REMEMBERED = 1.7, 12
# The high and the low load must each last so many periods, because the storage may have paused.
LASTING = 2


class Threshold:
    def __init__(self) -> None:
        self._quiet = 0.0
        self._last_if_quiet: float | None = None
        self._without_caps: float | None = None
        self._harmless = 0.0
        self._harmless_until = 0.0
        self._trust = FIRST_TRUST
        self._alike: deque[tuple[float, float]] = deque(maxlen=REMEMBERED)  # Latency and IOPS.
        self._members: set[str] = set()

    def at(self, now: float) -> float | None:
        """Return None if nothing is known yet, in which case any latency may be congestion."""
        harmless = self._harmless if now < self._harmless_until else 0
        return CONGESTED * max(self._quiet, harmless) or None

    def observe(self, now: float, period: Period, has_caps: bool) -> None:
        latency, iops = period.latency, period.load
        if not has_caps:
            self._without_caps = latency
        last = self._last_if_quiet
        self._last_if_quiet = latency if latency and latency * iops < QUIET_DEPTH else None
        # One such period is not enough, because a heavy load may have begun or ended in it.
        if last and self._last_if_quiet:
            self._quiet = min(last, self._last_if_quiet, QUIET_RISE * (self._quiet or math.inf))
        if period.members != self._members:
            # A guest that has just joined was busy before, so the load has not really varied.
            self._members = period.members
            self._alike.clear()
        elif latency and self._is_unaffected_by_load(latency, iops):
            self._harmless = latency
            self._harmless_until = max(self._harmless_until, now + FIRST_TRUST)

    def is_harmless(self, now: float, after: float, loss: float) -> bool:
        """Judge the latency after a cut. The storage has no queue if the cut cost `loss` of the
        throughput, and the latency is about the same as without caps."""
        before = self._without_caps
        if not before or not max(1 / SAME, 1 - loss / 2) < after / before < SAME:
            return False
        self._harmless, self._harmless_until = before, now + self._trust
        self._trust = min(LONGEST_TRUST, 2 * self._trust)
        return True

    def _is_unaffected_by_load(self, latency: float, iops: float) -> bool:
        self._alike.append((latency, iops))
        while max(self._alike)[0] > SAME * min(self._alike)[0]:
            self._alike.popleft()
        loads = [load for _, load in self._alike]
        spans = [loads[end - LASTING : end] for end in range(LASTING, len(loads) + 1)]
        return bool(spans) and max(map(min, spans)) > VARIED * min(map(max, spans))
