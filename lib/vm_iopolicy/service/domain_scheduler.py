"""Decides which domain the service works on next, so that none has to wait for a stuck one.

A call to a hung QEMU has no timeout, so each domain gets a thread that can be left behind.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent import futures
from typing import NamedTuple

from vm_iopolicy.util.threads import in_background

# Lower ranks go first.
OVERRIDE_ENDED, RUNNING, SHUT_OFF = range(3)
# In seconds: how long the next domain waits for this one, and when a domain counts as stuck.
HEAD_START = 2.0
STUCK_AFTER = 20.0
# libvirtd serves five calls of a connection at a time, and the main loop needs one.
MOST_AT_ONCE = 4


class _Waiting(NamedTuple):
    rank: int
    work: Callable[[], None]


class _Working(NamedTuple):
    rank: int
    began: float
    future: futures.Future[None]


class DomainScheduler:
    """Only the main thread may use this. Domains are named by their keys."""

    def __init__(self, on_done: Callable[[], None]) -> None:
        """`on_done` is called from another thread when it is time to `advance`."""
        self._on_done = on_done
        self._waiting: dict[str, _Waiting] = {}
        self._working: dict[str, _Working] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._waiting or key in self._working

    def add(self, key: str, rank: int, work: Callable[[], None]) -> None:
        """Queue the work. It replaces any work for this domain that has not begun."""
        self._waiting[key] = _Waiting(rank, work)

    def advance(self) -> None:
        """Begin the next domain's work, if its turn has come."""
        self._working = {key: job for key, job in self._working.items() if not job.future.done()}
        active, now = self._active(), time.monotonic()
        key = min(self._ready(), key=lambda key: self._waiting[key].rank, default=None)
        if key is None or len(active) >= MOST_AT_ONCE:
            return
        rank, work = self._waiting[key]
        # A shut-off domain is slow only when the whole host is, so more threads would not help.
        if any(now < job.began + HEAD_START or job.rank == rank == SHUT_OFF for job in active):
            return
        del self._waiting[key]
        self._working[key] = _Working(rank, now, in_background(work))
        self._working[key].future.add_done_callback(lambda _: self._on_done())

    def is_idle(self) -> bool:
        """Whether all work is done, except that of stuck domains."""
        return not (self._active() or self._ready())

    def deadlines(self) -> list[float]:
        """Return the times at which to `advance` even if no work has ended."""
        now = time.monotonic()
        ends = (job.began + span for job in self._active() for span in (HEAD_START, STUCK_AFTER))
        return [end for end in ends if end > now] or ([] if self.is_idle() else [now])

    def wait(self) -> None:
        """Give the work that has begun time to end."""
        futures.wait([job.future for job in self._working.values()], STUCK_AFTER)

    def _active(self) -> list[_Working]:
        stuck = time.monotonic() - STUCK_AFTER
        return [job for job in self._working.values() if job.began > stuck]

    def _ready(self) -> list[str]:
        return [key for key in self._waiting if key not in self._working]
