"""Estimates how long a guest runs at its limits. Neither QEMU nor the kernel counts that time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from vm_iopolicy.host.block.io_counters import MaxRate

# A rate that is measured over one second counts as limited if it is this close to the limit.
TOLERANCE = 0.1


class LimitTimer:
    """Adds up, for each disk of one guest, the intervals in which it was at one of its limits."""

    def __init__(self) -> None:
        self._last: Mapping[tuple[str, str], MaxRate] = {}
        self._total_ms: Counter[str] = Counter()
        self._limited_ms: Counter[str] = Counter()

    def observe(self, max_rates: Mapping[tuple[str, str], MaxRate], drives: list[str]) -> None:
        """Account for the interval since the previous call."""
        pairs = [
            (key[0], self._last[key], max_rate)
            for key, max_rate in max_rates.items()
            if key in self._last and max_rate.at > self._last[key].at
            if max_rate.used >= self._last[key].used
        ]
        self._last = max_rates
        for drive in drives:
            if own := [(before, after) for name, before, after in pairs if name in (drive, "")]:
                milliseconds = round(1000 * max(after.at - before.at for before, after in own))
                self._total_ms[drive] += milliseconds
                self._limited_ms[drive] += milliseconds * any(_is_at_limit(*pair) for pair in own)

    def percent(self, drive: str) -> float | None:
        return (
            100 * self._limited_ms[drive] / self._total_ms[drive] if self._total_ms[drive] else None
        )


def _is_at_limit(before: MaxRate, after: MaxRate) -> bool:
    seconds, count = after.at - before.at, after.used - before.used
    # The governor may have moved the limit in between. Any count can be off by one request.
    lowest, highest = sorted((before.rate, after.rate))
    if not count or count + 1 < (1 - TOLERANCE) * lowest * seconds:
        return False
    if not after.burst or count - 1 <= (1 + TOLERANCE) * highest * seconds:
        return True
    return count + 1 >= (1 - TOLERANCE) * after.burst * seconds
