"""xl kills a script after 40 s, with no chance to clean up. So a script gives up before that."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import enum for every guest.
import os
import time

# Seconds from the script's start. What is left is for a rollback.
OURS = 25.0
STOCK = 35.0


def start_of_script() -> float:
    """On the monotonic clock. The stock script may have run for a while before this process."""
    try:
        with open(f"/proc/{int(os.environ['VM_IOPOLICY_SCRIPT_PID'])}/stat", "rb") as file:
            ticks = int(file.read().rpartition(b")")[2].split()[19])
    except (KeyError, ValueError, OSError):
        return time.monotonic()
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.monotonic() - age


class Passed(BaseException):
    """No Exception, so that nothing takes it for one step's failure and goes on."""

    def __str__(self) -> str:
        return "the script ran out of time"


class after:
    """Raises Passed within the block, at this time of the monotonic clock."""

    def __init__(self, when: float) -> None:
        self._when = when

    def __enter__(self) -> None:
        _signal.signal(_signal.SIGALRM, self._ring)
        _signal.setitimer(_signal.ITIMER_REAL, max(0.001, self._when - time.monotonic()))

    def __exit__(self, *_: object) -> None:
        _signal.setitimer(_signal.ITIMER_REAL, 0)

    def _ring(self, *_: object) -> None:
        raise Passed
