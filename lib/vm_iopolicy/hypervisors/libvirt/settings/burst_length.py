"""Converts between the duration of a burst and the burst length that QEMU takes.

QEMU's bucket holds the burst's rate times the length, and it drains at the limit's rate during the
burst too. So a burst lasts for length * burst / (burst - limit) seconds.
"""

from __future__ import annotations

from collections.abc import Iterable

from vm_iopolicy.util.light_typing import NamedTuple

# With a length of 1, QEMU does not limit the guest to the burst's rate at all.
MIN_LIMITED_LENGTH = 2


class QemuBurst(NamedTuple):
    """One rate's burst as QEMU has it. `limit` is the rate outside the burst."""

    limit: int
    rate: int
    length: int

    @classmethod
    def lasting(cls, limit: int, rate: int, seconds: int) -> QemuBurst:
        """Return the burst whose duration is nearest to `seconds`."""
        if seconds < MIN_LIMITED_LENGTH or rate <= limit:
            return cls(limit, rate, seconds)
        return cls(
            limit, rate, max(MIN_LIMITED_LENGTH, _divide_rounded(seconds * (rate - limit), rate))
        )

    @property
    def seconds(self) -> int:
        """How long the burst really lasts."""
        if self.length < MIN_LIMITED_LENGTH or self.rate <= self.limit:
            return self.length
        return _divide_rounded(self.length * self.rate, self.rate - self.limit)


def common_seconds(bursts: Iterable[QemuBurst]) -> int | None:
    """Return one duration that gives each of these bursts its present length, if there is one."""
    listed = list(bursts)
    # Lengths are rounded, so such a duration may lie at the very start of one burst's range.
    starts = [
        -(-(2 * burst.length - 1) * burst.rate // (2 * (burst.rate - burst.limit)))
        for burst in listed
        if burst.rate > burst.limit
    ]
    for seconds in [*(burst.seconds for burst in listed), *starts]:
        if all(QemuBurst.lasting(burst.limit, burst.rate, seconds) == burst for burst in listed):
            return seconds
    return None


def _divide_rounded(numerator: int, denominator: int) -> int:
    return (2 * numerator + denominator) // (2 * denominator)
