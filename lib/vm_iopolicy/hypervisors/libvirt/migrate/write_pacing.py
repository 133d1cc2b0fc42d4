"""Decides how many writes a second a guest may make, so that QEMU's mirror catches up with it.

QEMU moves a guest's memory only once it has seen a moment with nothing left to copy. A guest that
writes steadily may never give it one, even if the link is faster than the guest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

INTERVAL = 2.0  # Seconds between two decisions.
# QEMU copies the disks, and then what the guest has written meanwhile, before any limit is set.
FREE_PASSES = 2
# Once the mirror has caught up, it may be this many seconds behind. The guest is stopped for those.
MOST_BEHIND = 1.0
# Writes a second. A guest's requests must not time out, so it gets the lower figure only for the
# moment that QEMU needs when it has almost nothing left to copy.
LOWEST_LIMIT, LOWEST_WHEN_CLOSE, HIGHEST_LIMIT = 16, 2, 1_000_000


class Progress(NamedTuple):
    at: float  # Seconds.
    done: int  # The bytes that QEMU has copied.
    total: int  # Those, and the bytes that it has yet to copy.
    writes: dict[str, float]  # The guest's write requests so far, by disk.

    @property
    def left(self) -> int:
        return self.total - self.done


class Pacing:
    """`has_caught_up` tells whether QEMU has seen that moment on every disk."""

    def __init__(self, has_caught_up: Callable[[], bool]) -> None:
        self._has_caught_up = has_caught_up
        self._last: Progress | None = None
        self._passes = self._end_of_pass = 0
        self.limit: int | None = None

    @property
    def is_first_pass(self) -> bool:
        return self._passes <= 1

    def observe(self, now: Progress) -> None:
        """Call this every `INTERVAL`. It updates `limit`."""
        last, self._last = self._last, now
        if self._passes <= FREE_PASSES:
            if now.total and now.done >= self._end_of_pass:
                self._passes, self._end_of_pass = self._passes + 1, now.total
            return
        assert last
        seconds, copied, added = now.at - last.at, now.done - last.done, now.total - last.total
        close = MOST_BEHIND * copied / seconds
        is_close = now.left <= close
        if not (is_close or self.limit) and last.left <= close:
            return  # One burst of writes is no reason to slow a guest.
        has_room = (not added or self._has_caught_up()) if is_close else added <= copied / 4
        limit = self.limit
        if has_room:
            limit = limit and 2 * limit
        elif copied and added > copied / 2:  # Slowing the guest would not help a stalled link.
            rate = max(now.writes[disk] - last.writes[disk] for disk in now.writes) / seconds
            limit = max(1, int(min(rate, limit or rate) / 2))
        lowest = LOWEST_WHEN_CLOSE if is_close else LOWEST_LIMIT
        self.limit = limit and min(max(limit, lowest), HIGHEST_LIMIT)
