"""Where other threads leave the keys of the domains to which something has happened."""

from __future__ import annotations

import os
import queue


class Inbox:
    def __init__(self) -> None:
        self._keys: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def fileno(self) -> int:
        return self._bell

    def ring(self) -> None:
        os.eventfd_write(self._bell, 1)

    def put(self, key: str) -> None:
        self._keys.put(key)
        self.ring()

    def take(self) -> set[str]:
        self.ring()  # So that there is something to read.
        os.eventfd_read(self._bell)
        return {self._keys.get() for _ in range(self._keys.qsize())}
