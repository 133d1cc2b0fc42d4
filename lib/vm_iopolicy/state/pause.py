"""Records a pause, during which nothing is repaired and no start is refused for its policy.

Hooks import this module.
"""

from __future__ import annotations

import os
import time

from vm_iopolicy.state import disk_full_fallback
from vm_iopolicy.util import times
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

VERSION = 1
FOLDER = "paused"


class Pause:
    def __init__(self, since: float, until: float | None, reason: str | None) -> None:
        self.since = float(since)
        self.until = None if until is None else float(until)
        self.reason = None if reason is None else str(reason)

    def report(self) -> dict[str, str | None]:
        until = None if self.until is None else times.timestamp(self.until)
        return {"since": times.timestamp(self.since), "until": until, "reason": self.reason}


def current(paths: Paths) -> Pause | None:
    """Return the pause that is in force, if any. This never fails.

    A record that exists but cannot be read counts as a pause without an end. That is the safer
    guess: ending a pause by mistake could refuse a start, or undo an administrator's manual change.
    """
    try:
        written = os.path.getmtime(disk_full_fallback.locate(_path(paths)))
    except OSError:
        return None
    try:
        record = disk_full_fallback.read_record(_path(paths), VERSION)
        if record is None:
            return None
        from vm_iopolicy.state import clock_steps

        until = record["until"] and record["until"] + clock_steps.since(record.get("clock"))
        found = Pause(record["since"], until, record["reason"])
    except (Refused, OSError, LookupError, TypeError, ValueError):
        return Pause(written, None, f"{_path(paths)} cannot be read")
    return found if found.until is None or time.time() < found.until else None


def begin(paths: Paths, seconds: int | None, reason: str | None) -> Pause:
    """Start a pause. An existing pause gets the new end, and keeps its reason if none is given."""
    from vm_iopolicy.state import clock_steps

    now = time.time()
    earlier = current(paths) or Pause(now, None, None)
    begun = Pause(earlier.since, now + seconds if seconds else None, reason or earlier.reason)
    disk_full_fallback.write_record(
        _path(paths), VERSION, vars(begun) | {"clock": clock_steps.stamp()}
    )
    return begun


def end(paths: Paths) -> None:
    disk_full_fallback.remove(_path(paths))


def _path(paths: Paths) -> str:
    return paths.in_state(FOLDER, "host.json")
