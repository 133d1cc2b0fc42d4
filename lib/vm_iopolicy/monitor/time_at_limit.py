"""How long guests run at their limits. Neither QEMU nor the kernel counts that time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from vm_iopolicy.host.block.io_counters import Cap

# How far from its limit a rate can be counted over a second, and be held by it all the same.
TOLERANCE = 0.1


class Stopwatch:
    """Judges the time between one look and the next, for one user."""

    def __init__(self) -> None:
        self._last: Mapping[tuple[str, str], Cap] = {}
        self._watched: Counter[str] = Counter()
        self._held: Counter[str] = Counter()

    def look(self, caps: Mapping[tuple[str, str], Cap], drives: list[str]) -> None:
        pairs = [
            (key[0], self._last[key], cap)
            for key, cap in caps.items()
            if key in self._last and cap.at > self._last[key].at
            if cap.used >= self._last[key].used
        ]
        self._last = caps
        for drive in drives:
            if own := [(before, after) for name, before, after in pairs if name in (drive, "")]:
                milliseconds = round(1000 * max(after.at - before.at for before, after in own))
                self._watched[drive] += milliseconds
                self._held[drive] += milliseconds * any(_is_held(*pair) for pair in own)

    def percent(self, drive: str) -> float | None:
        return 100 * self._held[drive] / self._watched[drive] if self._watched[drive] else None


def _is_held(before: Cap, after: Cap) -> bool:
    seconds, count = after.at - before.at, after.used - before.used
    # The governor may have moved the limit in between. Any count can be off by one request.
    lowest, highest = sorted((before.rate, after.rate))
    if not count or count + 1 < (1 - TOLERANCE) * lowest * seconds:
        return False
    if not after.burst or count - 1 <= (1 + TOLERANCE) * highest * seconds:
        return True
    return count + 1 >= (1 - TOLERANCE) * after.burst * seconds
