"""Finds the level that a stated latency allows, which is the same on every host.

A weight of 100 may keep one request waiting beyond the stated latency. By Little's law its rate is
then one divided by the delay beyond that latency. Hosts that share storage see the same delay, so
they arrive at the same level without talking. FAST TCP and PARDA share in the same way.
"""

from __future__ import annotations

import math

WAITING_PER_WEIGHT = 1 / 100
# The gain is the fraction by which the level rises in a second without delay. A cap is a rate, so
# an error in it adds up in the storage's queue, and a high gain makes that queue swing. The gain is
# high only at first, while the hosts' levels still differ.
FIRST_GAIN, LAST_GAIN, GAIN_DECAY = 0.09, 0.006, 0.95
# It is high again when twice the allowed requests have waited for so many periods: load has come.
OVERLOADED = 3
# The level falls at most this many times as fast as it rises.
FASTEST_FALL = 8.0
# After CALM periods without delay, room has become free, and the gain grows by HASTE in each
# further one. All hosts see that at the same time, so it favours none of them.
CALM, HASTE, HIGHEST_GAIN = 4, 0.02, 0.15
# Against swings, the level is also lowered by this fraction for each second of the present delay.
DAMPING, LONGEST_DAMPED = 0.25, 0.5
# A lone consumer's rate counts as the same within SAME_RATE, and as its best from BEST of that.
SAME_RATE, BEST = 0.12, 0.96
# Other hosts need this many seconds to take up the room that it leaves.
SHORTEST_SEARCH = 20.0


class _Search:
    def __init__(self, level: float) -> None:
        self.level = self._undamped = level
        self.age = 0.0
        self._gain = FIRST_GAIN
        self._overloaded = self._calm = 0

    def follow(self, delay: float, seconds: float) -> None:
        self.age += seconds
        excess = min(FASTEST_FALL, self.level * delay / WAITING_PER_WEIGHT - 1)
        self._overloaded = self._overloaded + 1 if excess > 1 else 0
        self._calm = 0 if delay else self._calm + 1
        self._gain = max(LAST_GAIN, GAIN_DECAY * self._gain)
        if self._overloaded > OVERLOADED:
            self._gain = FIRST_GAIN
        gain = min(HIGHEST_GAIN, self._gain + HASTE * max(0, self._calm - CALM))
        self._undamped /= 1 + gain * min(seconds, 2) * excess
        self.level = self._undamped / (1 + DAMPING * min(delay, LONGEST_DAMPED))


class LatencyLevel:
    """Leaves a host's only busy consumer alone, until there is a sign of other hosts.

    The sign is that its rate changes while the storage is congested. The consumer is left alone
    again when the delay returns only at its best rate, because then the queue is its own.
    """

    def __init__(self) -> None:
        self._search: _Search | None = None
        self._rate = 0.0  # The host's best during a search, and otherwise its steady rate.
        self._had_delay = False

    def follow(
        self, delay: float, seconds: float, delivered: float, present: float, is_lone: bool
    ) -> float:
        """Return the level. `present` is the level at which the host would keep what it gets."""
        is_new, self._had_delay = not self._had_delay, delay > 0
        if search := self._search:
            search.follow(delay, seconds)
            self._rate = max(self._rate, delivered)
            is_own_queue = delay and is_new and delivered >= BEST * self._rate
            is_needless = not delay and search.level > 2 * present
            if is_needless or (is_lone and is_own_queue and search.age >= SHORTEST_SEARCH):
                self._search = None
        elif delay and not is_lone:
            self._search, self._rate = _Search(present), delivered
        elif not delay or is_new:
            # The first period with a delay does not count, because the load began during it.
            self._rate = 0
        elif not self._rate:
            self._rate = delivered
        elif abs(delivered / self._rate - 1) > SAME_RATE:
            self._search, self._rate = _Search(present), delivered
        return self._search.level if self._search else math.inf
