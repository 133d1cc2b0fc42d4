"""When the next override or the pause ends. Those are times of day, which outlast a reboot."""

from __future__ import annotations

import time
from contextlib import suppress

from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import pause
from vm_iopolicy.util.paths import Paths


class Alarm:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._at: float | None = None

    def set(self) -> None:
        """For a caller that is about to deal with whatever has ended by now."""
        paused = pause.current(self._paths)
        ends = [paused.until] if paused and paused.until else []
        with suppress(OSError):
            for recorded in records.everything(self._paths)[0].values():
                ends += [each.until for each in records.in_force(recorded)]
        self._at = min(ends, default=None)

    def left(self) -> float | None:
        return None if self._at is None else self._at - time.time()

    def has_rung(self) -> bool:
        return self._at is not None and time.time() >= self._at
