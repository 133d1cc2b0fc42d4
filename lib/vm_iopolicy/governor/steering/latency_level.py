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
FIRST_GAIN, LAST_GAIN, GAIN_DECAY = 0.065, 0.012, 0.95
# The level falls at most this many times as fast as it rises.
FASTEST_FALL = 8.0
# A level that has risen by more than FAR is no longer swinging: room has become free. The gain then
# grows by HASTE of the further rise.
FAR, HASTE, HIGHEST_GAIN = 0.08, 0.5, 0.15
# Against swings, the level is also lowered by this fraction for each second of the present delay.
DAMPING, LONGEST_DAMPED = 0.25, 0.5
# A lone consumer's rate counts as the same within this fraction.
SAME_RATE = 0.12
# It is tested for other hosts after so many seconds, and the test lasts at least TEST seconds.
FIRST_TEST, LATER_TESTS, TEST = 120.0, 600.0, 8.0


class _Search:
    def __init__(self, level: float) -> None:
        self.level = self._undamped = self._lowest = level
        self.age = 0.0
        self._gain = FIRST_GAIN

    def follow(self, delay: float, seconds: float) -> None:
        self.age += seconds
        excess = min(FASTEST_FALL, self.level * delay / WAITING_PER_WEIGHT - 1)
        gain = self._gain = max(LAST_GAIN, GAIN_DECAY * self._gain)
        if excess < 0:
            gain += HASTE * max(0, math.log(self._undamped / self._lowest) - FAR)
        self._undamped /= 1 + min(HIGHEST_GAIN, gain) * min(seconds, 2) * excess
        if excess >= 0:
            self._lowest = self._undamped
        self.level = self._undamped / (1 + DAMPING * min(delay, LONGEST_DAMPED))


class LatencyLevel:
    """Leaves a host's only busy consumer alone, until there is a sign of other hosts.

    The sign is that its rate changes while the storage is congested. The consumer is left alone
    again when it gets nearly its best rate without any delay, because then the queue was its own.
    """

    def __init__(self) -> None:
        self._search: _Search | None = None
        self._rate = 0.0  # The host's best during a search, and otherwise its steady rate.
        self._congested_for = 0.0
        self._test_after = FIRST_TEST

    def follow(
        self, delay: float, seconds: float, delivered: float, present: float, is_lone: bool
    ) -> float:
        """Return the level. `present` is the level at which the host would keep what it gets."""
        if search := self._search:
            self._rate = max(self._rate, delivered)
            search.follow(delay, seconds)
            is_at_best = not delay and delivered >= (1 - SAME_RATE) * self._rate
            if is_lone and is_at_best and search.age >= TEST:
                self._search, self._congested_for, self._test_after = None, seconds, LATER_TESTS
            elif not delay and search.level > 2 * present:
                self._search, self._congested_for, self._rate = None, 0, 0
        elif not delay:
            self._congested_for = self._rate = 0
        elif not is_lone or self._may_have_company(delivered):
            self._search, self._rate = _Search(present), delivered
        else:
            # The first period does not count, because the load began during it.
            self._rate = self._rate or (delivered if self._congested_for else 0)
            self._congested_for += seconds
        return self._search.level if self._search else math.inf

    def _may_have_company(self, delivered: float) -> bool:
        has_changed = self._rate > 0 and abs(delivered / self._rate - 1) > SAME_RATE
        return has_changed or self._congested_for >= self._test_after
