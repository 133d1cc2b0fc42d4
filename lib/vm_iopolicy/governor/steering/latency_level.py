"""Finds the level that a stated latency allows, which is the same on every host.

A weight of 100 may keep one request waiting beyond the stated latency. By Little's law its rate is
then one divided by the delay beyond that latency. Each host divides by its moving average of that
delay. Hosts that share storage average the same delay, so they arrive at the same level without
talking. FAST TCP and PARDA have the same balance.

They set a number of requests in flight, however, and a cap is a rate. An error in a rate adds up in
the storage's queue, which swings unless the average moves slowly. But hosts whose averages differ
agree only as fast as it moves. So it moves fast after a change of load, and slowly from then on.
"""

from __future__ import annotations

import math
from collections import deque
from statistics import fmean, median

from vm_iopolicy.governor.steering.period import Period

WAITING_PER_WEIGHT = 1 / 100
# The level is also lowered by this fraction for each second of the present latency, up to one
# second. That damps the queue. Much more would overshoot, because caps take a period to follow.
DAMPING = 0.5
# The gain is the fraction of its distance from the delay that the average moves in a second. It may
# stay higher for a longer average, which the same swing changes by less. It is steady at this
# factor times the square of the average, up to half of the first gain.
STEADY_GAIN_FACTOR = 1.5
# The gain begins high, so that the hosts agree, and then falls until it is steady.
FIRST_GAIN, FIRST_GAIN_SECONDS = 0.08, 25.0
# A lone consumer joins later and is further from the others' level, so its gain falls slowly.
GAIN_HALF_LIFE, LONE_GAIN_HALF_LIFE = 9.0, 30.0
# The load has changed if the delay stays this many times above or below the average for more
# seconds than it does in a swing. The gain then grows in each further second.
CHANGED_DELAY_RATIO, LONGEST_SWING = 1.5, 20.0
GAIN_GROWTH, HIGHEST_GAIN = 0.04, 0.16
# On fast storage the average is short, and a delay that a small cut would end is many times longer.
# The level then falls in a second by at most these fractions, for each second of the delay and of
# its duration. A lone consumer that has just joined has further to fall, and may do so by LONE_CUT.
SHORT_DELAY = 0.015
CUT_FOR_DELAY, CUT_FOR_DURATION, LONE_CUT = 0.4, 0.005, 0.2
# A host whose consumers compete waits for so many seconds of delay, and then begins at this much
# of its level. A lone consumer on another host has by then a known rate, which rises noticeably.
DELAYED_BEFORE_START, FIRST_LEVEL_FRACTION = 7.0, 0.75
# A level can fall fast but rises slowly, so a host that began lower than this would stay behind.
LOWEST_FIRST_LEVEL = 0.1
# A lone consumer's rate has changed if its recent periods differ from the earlier ones by one of
# these ratios.
RECENT_PERIODS, REMEMBERED_PERIODS = 4, 30
RISEN_RATIO, FALLEN_RATIO = 1.18, 0.75
# A rate counts as the consumer's best from this much of its highest.
BEST_RATE_FRACTION = 0.96


class _Search:
    def __init__(self, level: float, is_lone: bool) -> None:
        self.level = max(level, LOWEST_FIRST_LEVEL)
        self.age = self._above_for = self._below_for = 0.0
        self._average = WAITING_PER_WEIGHT / self.level
        self._gain, self._began_lone = FIRST_GAIN, is_lone

    def follow(self, period: Period, delayed_for: float) -> None:
        """`delayed_for` is how long the delay had lasted before this period."""
        seconds, delay = period.seconds, period.delay
        self.age += seconds
        self._above_for = (
            self._above_for + seconds if delay > CHANGED_DELAY_RATIO * self._average else 0
        )
        self._below_for = (
            self._below_for + seconds if delay < self._average / CHANGED_DELAY_RATIO else 0
        )
        if self.age > FIRST_GAIN_SECONDS:
            self._gain *= 0.5 ** (
                seconds / (LONE_GAIN_HALF_LIFE if self._began_lone else GAIN_HALF_LIFE)
            )
        after_change = GAIN_GROWTH * (max(self._above_for, self._below_for) - LONGEST_SWING)
        self._gain = max(self._gain, min(HIGHEST_GAIN, after_change))
        gain = max(self._gain, min(FIRST_GAIN / 2, STEADY_GAIN_FACTOR * self._average**2))
        step = min(0.5, gain * seconds) * (delay - self._average)
        if self._average < SHORT_DELAY:
            cut = CUT_FOR_DELAY * delay + CUT_FOR_DURATION * min(delayed_for, self.age - seconds)
            if self._began_lone and self.age < 2 * FIRST_GAIN_SECONDS:
                cut = max(cut, LONE_CUT)
            step = min(step, cut * seconds * self._average)
        self._average += step
        damping = 1 + DAMPING * min(1, period.latency or 0)
        self.level = WAITING_PER_WEIGHT / self._average / damping


class LatencyLevel:
    """Leaves a host's only busy consumer alone, until there is a sign of other hosts.

    The sign is that its rate changes while the storage is congested. The consumer is left alone
    again when the delay returns only at its best rate, because then the queue is its own.
    """

    def __init__(self) -> None:
        self._search: _Search | None = None
        self._delayed_for = self._best = 0.0
        self._rates: deque[float] = deque(maxlen=REMEMBERED_PERIODS)

    def follow(self, period: Period, present: float, is_lone: bool) -> float:
        """Return the level. `present` is the level at which the host would keep what it gets."""
        before = self._delayed_for if period.delay else 0
        self._delayed_for = before + period.seconds if period.delay else 0
        self._rates.append(period.delivered)
        rates = list(self._rates)
        earlier, recent = rates[:-RECENT_PERIODS], fmean(rates[-RECENT_PERIODS:])
        if search := self._search:
            # After a pause of the storage, a period can have more than the level allows.
            rate = period.delivered * (search.level / present if search.level < present else 1)
            self._best = max(self._best, recent)
            is_own_queue = period.delay and not before and rate >= BEST_RATE_FRACTION * self._best
            search.follow(period, before)
            # A period in which the storage paused has a low rate, and may have no delay yet.
            needed = present * max(rates[-RECENT_PERIODS:]) / period.delivered
            is_needless = not period.delay and search.level > 2 * needed
            if is_needless or (is_lone and is_own_queue and search.age >= FIRST_GAIN_SECONDS):
                self._search = None
                self._rates.clear()
        elif not before:
            # The first period with a delay does not count, because the load began during it.
            self._rates.clear()
        elif not is_lone and self._delayed_for >= DELAYED_BEFORE_START:
            self._search, self._best = _Search(FIRST_LEVEL_FRACTION * present, is_lone), recent
        elif (
            is_lone
            and len(earlier) > 1
            and not FALLEN_RATIO < recent / median(earlier) < RISEN_RATIO
        ):
            self._search, self._best = _Search(present, is_lone), recent
        return self._search.level if self._search else math.inf
