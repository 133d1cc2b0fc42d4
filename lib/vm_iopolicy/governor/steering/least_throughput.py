"""Remembers what a datastore delivers with a long queue, so that caps do not waste it.

A consumer with few requests in flight gains a little from each cut of the others, but cannot take
up what they lose. The budget would follow the lower throughput down, and lead to the next cut.
"""

from __future__ import annotations

from vm_iopolicy.governor.steering.period import Period
from vm_iopolicy.governor.steering.shares import Shares

# Caps leave this much of the full throughput, which is what a long queue gives.
KEPT = 0.97
# The queue is long at LONG times the latency that it has without caps, or when the consumers that
# are not held have easily kept the storage busy for LASTING periods. Means are of MEMORY periods.
LONG, LASTING, MEMORY = 0.85, 4, 4
# The rate to divide is corrected by this much of what was delivered too little or too much. It
# stays between LOWEST times the full throughput and all of it.
CORRECTION, LOWEST = 0.5, 0.88
# The storage may have become faster. When the rate has decided the caps for TRUST seconds without a
# long queue, it grows by GROWTH in each period until there is one.
TRUST, GROWTH = 60.0, 1.15
# The consumers that have no cap keep the storage busy when they have this many requests there.
KEEPS_BUSY = 5.0


class LeastThroughput:
    def __init__(self) -> None:
        self._rate = self._full = self._recent = self._long_latency = self._trusted_for = 0.0
        self._periods = self._kept_busy = self._shallow = 0

    def level(self, period: Period, demands: dict[str, float], short: set[str]) -> float:
        """Return the lowest level that keeps the storage busy.

        The `short` consumers have no cap, and would be allowed more than they use.
        """
        self._follow(period)
        # A minimum is worth a loss of throughput.
        taken = {name: period.used[name] for name in short if not _has_minimum(period, name)}
        is_shallow = period.latency and taken and sum(map(period.depth, short)) < KEEPS_BUSY
        self._shallow = self._shallow + 1 if is_shallow else 0
        # A single such period may be noise in the counts.
        if self._shallow < 2:
            return 0
        self._trusted_for += period.seconds
        return Shares(period, demands | taken, 0).level_for(self._rate)

    def _follow(self, period: Period) -> None:
        latency, delivered = period.latency or 0, period.delivered
        unheld = sum(used for name, used in period.used.items() if name not in period.held)
        is_kept_busy = not period.held or unheld * latency >= 2 * KEEPS_BUSY
        self._kept_busy = self._kept_busy + 1 if is_kept_busy else 0
        self._periods = min(MEMORY, self._periods + 1)
        self._recent += (delivered - self._recent) / self._periods
        if latency >= LONG * self._long_latency or self._kept_busy >= LASTING:
            self._full += (delivered - self._full) / self._periods
            self._trusted_for = 0
            if not period.held:
                self._long_latency += (latency - self._long_latency) / self._periods
        self._full = max(self._full, self._recent)
        if self._trusted_for > TRUST:
            self._rate = min(GROWTH * self._rate, 2 * self._full)
        else:
            corrected = self._rate + CORRECTION * (KEPT * self._full - delivered)
            self._rate = min(self._full, max(LOWEST * self._full, corrected))


def _has_minimum(period: Period, name: str) -> bool:
    consumer = period.consumers[name]
    return any(consumer.minimum) or bool(consumer.tenant and any(consumer.tenant.minimum))
