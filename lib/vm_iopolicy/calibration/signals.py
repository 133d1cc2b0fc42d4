"""Interruptions, taken only at points from which cleaning up is safe."""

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
    """Signals wait for `pause`. Children inherit that, so Ctrl-C cannot cut lvremove short."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _heeded())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def pause(seconds: float) -> None:
    if received := signal.sigtimedwait(_heeded(), seconds):
        raise Interrupted(received.si_signo)


def _heeded() -> set[signal.Signals]:
    """A blocked signal is queued even if ignored, which would defeat nohup."""
    return {number for number in STOPPING if signal.getsignal(number) != signal.SIG_IGN}
