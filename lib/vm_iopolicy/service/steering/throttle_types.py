"""What steering needs from a way to count and cap disks: io.max, or QEMU's throttle."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from vm_iopolicy.governor.steering.controller_types import Rate
from vm_iopolicy.host.block.io_counters import Counts, Reading

# Where a disk is counted: a cgroup and a device's number, or a domain's UUID and a disk's name.
Place = tuple[str, str]
# Rates by the policy's keys, such as `iops` and `read_bandwidth`.
Cap = dict[str, float]


class Flow(NamedTuple):
    """The part of a consumer's I/O that one throttle holds."""

    owner: str  # The first half of its places.
    names: tuple[str, ...]  # The second half of each of them.
    direction: str = ""  # "read" or "write", if the throttle holds only one.

    @property
    def places(self) -> list[Place]:
        return [(self.owner, name) for name in self.names]


class InQemu(NamedTuple):
    """The disks of one domain that QEMU's throttle steers, and the ids of their datastores."""

    disks: frozenset[str] = frozenset()
    datastores: frozenset[str] = frozenset()


class Throttles(Protocol):
    """None of these methods waits for a guest or for its storage."""

    def reading(self, place: Place) -> Reading | None:
        """Return the latest counters."""

    def trouble(self, place: Place) -> str | None:
        """Return why the place cannot be counted or capped at present."""

    def flows(self, used: dict[Place, Counts]) -> dict[Flow, Rate]:
        """Divide what one consumer has used among the throttles that hold it."""

    def limit(self, flow: Flow) -> Rate:
        """Return the administrator's limit without its burst, as far as it is known."""

    def cap_in_force(self, place: Place) -> dict[str, int]:
        """Return the service's cap, by the policy's keys."""
