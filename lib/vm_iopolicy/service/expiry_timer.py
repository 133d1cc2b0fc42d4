"""Tells the service when the next override or the pause ends, even if the clock is set."""

from __future__ import annotations

import time
from contextlib import suppress

from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import pause
from vm_iopolicy.util.paths import Paths


class ExpiryTimer:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._at: float | None = None

    def set(self) -> None:
        """Find the next end. The caller must then handle whatever has ended by now."""
        paused = pause.current(self._paths)
        ends = [paused.until] if paused and paused.until else []
        with suppress(OSError):
            for folder in (records.FOLDER, records.GROUPS):
                for recorded in records.read_all(self._paths, folder)[0].values():
                    ends += [override.until for override in records.in_force(recorded)]
        self._at = _uptime() + min(ends) - time.time() if ends else None

    def seconds_left(self) -> float | None:
        return None if self._at is None else self._at - _uptime()

    def has_expired(self) -> bool:
        return self._at is not None and _uptime() >= self._at


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
