"""From how long a burst is to last to the length that QEMU takes, and back.

QEMU's bucket holds the burst's rate times the length, and drains at the limit's rate during the
burst too. So a burst lasts for length * burst / (burst - limit) seconds.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

# With a length of 1, QEMU does not hold the guest to the burst's rate at all.
SHORTEST_PACED = 2


class QemuBurst(NamedTuple):
    limit: int
    rate: int
    length: int

    @classmethod
    def lasting(cls, limit: int, rate: int, seconds: int) -> QemuBurst:
        if seconds < SHORTEST_PACED or rate <= limit:
            return cls(limit, rate, seconds)
        return cls(limit, rate, max(SHORTEST_PACED, _nearest(seconds * (rate - limit), rate)))

    @property
    def seconds(self) -> int:
        if self.length < SHORTEST_PACED or self.rate <= self.limit:
            return self.length
        return _nearest(self.length * self.rate, self.rate - self.limit)


def common_seconds(bursts: Iterable[QemuBurst]) -> int | None:
    """A duration that gives each of these bursts its present length, if there is one."""
    listed = list(bursts)
    # Lengths are rounded, so such a duration may lie at the very start of one burst's range.
    starts = [
        -(-(2 * each.length - 1) * each.rate // (2 * (each.rate - each.limit)))
        for each in listed
        if each.rate > each.limit
    ]
    for seconds in [*(each.seconds for each in listed), *starts]:
        if all(QemuBurst.lasting(each.limit, each.rate, seconds) == each for each in listed):
            return seconds
    return None


def _nearest(numerator: int, denominator: int) -> int:
    return (2 * numerator + denominator) // (2 * denominator)
