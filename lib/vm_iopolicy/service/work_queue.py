"""A queue in which other threads put the keys of domains that need to be reconciled."""

from __future__ import annotations

import os
import queue


class WorkQueue:
    """The main loop can wait for this queue with `select`."""

    def __init__(self) -> None:
        self._keys: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._event = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def fileno(self) -> int:
        return self._event

    def wake(self) -> None:
        os.eventfd_write(self._event, 1)

    def put(self, key: str) -> None:
        self._keys.put(key)
        self.wake()

    def take(self) -> set[str]:
        self.wake()  # The read would fail if the counter were zero.
        os.eventfd_read(self._event)
        return {self._keys.get() for _ in range(self._keys.qsize())}
