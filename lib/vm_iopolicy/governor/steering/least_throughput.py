"""Keeps caps from wasting storage beside consumers that have few requests in flight.

Such a consumer gains a little from each cut of the others, but cannot take up what they lose. The
budget would follow the lower throughput down, and lead to the next cut. So it is taken to want only
what it has, and a consumer with a longer queue stays without a cap.

It still gains much from a short queue, which costs nothing on even storage. So from time to time
all the others are capped just below the full throughput, for as long as that is delivered.
"""

from __future__ import annotations

import math

from vm_iopolicy.governor.steering.period import Period
from vm_iopolicy.governor.steering.shares import Shares

# The consumers that have no cap keep the storage busy when they have this many requests there.
KEEPS_BUSY = 5.0
# One period with fewer may be noise. It counts if there was another within so many seconds.
CONFIRMED_WITHIN = 9.0
# The full throughput is the mean of at least FEWEST_PERIODS with a long queue, and of about the
# last MOST_PERIODS.
FEWEST_PERIODS, MOST_PERIODS = 4, 8
# It is measured afresh after a period with this many times as much.
FASTER = 1.12
# With more noise than this, a short queue runs empty too often, and the loss is hard to see.
UNEVEN = 0.09
# A short queue is to deliver this much of it. The rate to divide is corrected by CORRECTION of what
# was delivered too little or too much, and stays between LOWEST of the full throughput and all.
KEPT, CORRECTION, LOWEST = 0.97, 0.5, 0.88
# The queue is kept short for this many seconds. Then the full throughput is measured again.
SHORT_FOR = 60.0
# It is given up when what was delivered below ACCEPTED of the full throughput adds up to so many
# seconds of it. The next try is after FIRST_WAIT seconds, and twice as long each further time.
ACCEPTED, MOST_LOST = 0.95, 0.5
FIRST_WAIT, LONGEST_WAIT = 60.0, 960.0


class LeastThroughput:
    def __init__(self) -> None:
        # The consumers that are below their share, but cannot keep the storage busy.
        self.shallow: set[str] = set()
        self._shallow_at = -math.inf
        self._full = self._rate = self._lost = 0.0
        self._periods = 0
        self._short_until = self._next_try = 0.0
        self._wait = FIRST_WAIT

    @property
    def keeps_queue_short(self) -> bool:
        return bool(self._rate)

    def level(
        self, now: float, period: Period, demands: dict[str, float], budget: float, noise: float
    ) -> float:
        """Return the lowest level that keeps the storage busy."""
        taken = _shallow_use(period, demands, budget)
        is_confirmed = now - self._shallow_at < CONFIRMED_WITHIN
        self.shallow = set(taken) if is_confirmed else set()
        if taken:
            self._shallow_at = now
        if not is_confirmed or period.delivered > (FASTER + noise) * self._full:
            self._rate = self._periods = 0
        if sum(map(period.depth, period.uncapped)) >= KEEPS_BUSY:
            self._periods = min(MOST_PERIODS, self._periods + 1)
            self._full += (period.delivered - self._full) / self._periods
        is_measured = self._periods >= FEWEST_PERIODS and noise < UNEVEN
        if self._rate:
            self._correct(now, period, noise)
        elif self.shallow and is_measured and now >= self._next_try:
            self._rate, self._lost, self._short_until = KEPT * self._full, 0, now + SHORT_FOR
        if not self.shallow:
            return 0
        return Shares(period, demands | taken).level_for(self._rate or budget)

    def _correct(self, now: float, period: Period, noise: float) -> None:
        corrected = self._rate + CORRECTION * (KEPT * self._full - period.delivered)
        self._rate = min(self._full, max(LOWEST * self._full, corrected))
        # On uneven storage the full throughput may have been measured too low.
        missing = ACCEPTED + noise / 2 - period.delivered / self._full
        self._lost = max(0, self._lost + missing * period.seconds)
        if self._lost > MOST_LOST:
            self._next_try, self._wait = now + self._wait, min(LONGEST_WAIT, 2 * self._wait)
        elif now >= self._short_until:
            self._wait = FIRST_WAIT
        else:
            return
        self._rate = self._periods = 0


def _shallow_use(period: Period, demands: dict[str, float], budget: float) -> dict[str, float]:
    """Return what the consumers use that are furthest below their share, while they are too few."""
    taken: dict[str, float] = {}
    while period.latency:
        shares = Shares(period, demands | taken)
        parts = shares.at(shares.level_for(budget))
        short = {name for name in period.uncapped if period.used[name] < parts[name]}
        # A minimum is worth a loss of throughput.
        more = {
            name: period.used[name]
            for name in short - taken.keys()
            if period.used[name] < demands[name] and not _has_minimum(period, name)
        }
        if not more or sum(map(period.depth, short)) >= KEEPS_BUSY:
            break
        taken |= more
    return taken


def _has_minimum(period: Period, name: str) -> bool:
    consumer = period.consumers[name]
    return any(consumer.minimum) or bool(consumer.tenant and any(consumer.tenant.minimum))
