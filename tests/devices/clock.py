"""The event queue that drives the device models, and the requests that they serve."""

import heapq
import itertools
from collections.abc import Callable
from typing import Literal, NamedTuple


class Request(NamedTuple):
    kind: Literal["read", "write", "flush", "discard"]
    offset: int
    size: int
    done: Callable[[], None]


class Clock:
    """While an event runs, `now` is its planned time, so a late caller does not slow a device."""

    def __init__(self):
        self.now = 0.0
        self._events = []
        self._order = itertools.count()

    def after(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def next_event(self):
        return self._events[0][0] if self._events else None

    def run_until(self, time):
        while self._events and self._events[0][0] <= time:
            self.now, _, action = heapq.heappop(self._events)
            action()
        self.now = time


def after_all(count, action):
    """Return a function that runs the action when it has been called `count` times."""
    calls = itertools.count(1)
    return lambda: next(calls) == count and action()
