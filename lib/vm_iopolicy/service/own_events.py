"""Tells the events that steering's own caps cause from those of other changes to a domain.

Otherwise each cap would make the service reconcile the domain.
"""

from __future__ import annotations

import queue
from collections import defaultdict, deque
from typing import Any

# An event can be lost, so only this many calls are remembered for each domain.
MOST_EXPECTED = 32


class OwnEvents:
    """Any thread may use this."""

    def __init__(self) -> None:
        self.is_steering = False
        self._expected: dict[str, deque[dict[str, Any]]] = defaultdict(
            lambda: deque(maxlen=MOST_EXPECTED)
        )
        self._changed: queue.SimpleQueue[str] = queue.SimpleQueue()

    def expect(self, uuid: str, disk: str, parameters: dict[str, Any]) -> None:
        """Note a call of virDomainSetBlockIoTune. Its event repeats the disk and the parameters."""
        fields = {"disk": disk, **parameters}
        self._expected[uuid].append({f"blkdeviotune.{key}": v for key, v in fields.items()})

    def is_own(self, uuid: str, detail: object) -> bool:
        """Return whether steering caused this event. If not, steering is told of the change."""
        expected = self._expected.get(uuid)
        if expected and isinstance(detail, dict) and detail in list(expected):
            expected.remove(detail)
            return True
        self._expected.pop(uuid, None)
        if self.is_steering:
            self._changed.put(uuid)
        return False

    def take_changed(self) -> set[str]:
        """Return the UUIDs of the domains that others have changed since the last call."""
        return {self._changed.get() for _ in range(self._changed.qsize())}
