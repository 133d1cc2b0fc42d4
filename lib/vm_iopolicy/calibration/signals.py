"""Defers SIGINT, SIGTERM and SIGHUP to the points at which cleaning up is safe."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from vm_iopolicy.util.errors import Error

STOPPING = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}


class Interrupted(Error):
    def __init__(self, number: int, outcome: str = "no model was saved") -> None:
        super().__init__(f"interrupted by {signal.Signals(number).name}; {outcome}")
        self.number = number
        self.status = 128 + number


@contextmanager
def deferred() -> Iterator[None]:
    """Block the signals until the next `pause`.

    Child processes inherit the block, so Ctrl-C cannot interrupt lvremove.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _not_ignored())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def pause(seconds: float) -> None:
    """Sleep, and raise Interrupted if a signal has arrived or arrives meanwhile."""
    if received := signal.sigtimedwait(_not_ignored(), seconds):
        raise Interrupted(received.si_signo)


def _not_ignored() -> set[signal.Signals]:
    """Leave out ignored signals. Blocking one would queue it, which would defeat nohup."""
    return {number for number in STOPPING if signal.getsignal(number) != signal.SIG_IGN}
