"""Turns the cgroups' I/O counters into rates since the governor's last cycle."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import NamedTuple

from vm_iopolicy.host.block import io_counters
from vm_iopolicy.host.cgroup import adjustments, hierarchy, io_weight

# A cgroup still counts as using a disk for this many seconds after its last request.
IDLE_AFTER = 10
# Weights seldom change, and are read again after this many seconds.
WEIGHT_LIFETIME = 4

Lines = dict[str, str]  # The lines of a cgroup's io.stat, by device.


class Use(NamedTuple):
    """One cgroup's use of the disk, per second."""

    requests: float
    cost: float


class CounterRates:
    """Reads each cgroup at most once a cycle, and forgets one that a cycle did not ask for."""

    def __init__(self) -> None:
        self._now: dict[str, tuple[float, Lines]] = {}
        self._before: dict[str, tuple[float, Lines]] = {}
        self._last_used: dict[tuple[str, str], float] = {}
        self._competitors: list[str] = []
        self._weights: dict[str, dict[str, str]] = {}
        self._weights_expire_at = 0.0

    def next_cycle(self) -> None:
        self._before, self._now, self._competitors = self._now, {}, []
        if time.monotonic() >= self._weights_expire_at:
            self._weights, self._weights_expire_at = {}, time.monotonic() + WEIGHT_LIFETIME
        recent = time.monotonic() - IDLE_AFTER
        self._last_used = {key: at for key, at in self._last_used.items() if at > recent}

    def used(self, cgroup: str, device: str, field: str) -> float:
        """Return the cgroup's rate on the device. `field` is a field of io.max, such as `riops`."""
        return self._of_cgroup(cgroup, device).get(
            io_counters.AMOUNTS[io_counters.IO_MAX[field]], 0
        )

    def is_using(self, cgroup: str, disk: str) -> bool:
        if self.used(cgroup, disk, "riops") or self.used(cgroup, disk, "wiops"):
            self._last_used[cgroup, disk] = time.monotonic()
        return (cgroup, disk) in self._last_used

    def uses(self, disk: str) -> dict[str, Use]:
        """Return the use of each guest, host job and top-level cgroup that iocost just charged."""
        self._competitors = self._competitors or list(_competitors(""))
        rates = {cgroup: self._of_cgroup(cgroup, disk) for cgroup in self._competitors}
        return {
            cgroup: Use(found.get("rios", 0) + found.get("wios", 0), found["cost.usage"])
            for cgroup, found in rates.items()
            if found.get("cost.usage")
        }

    def weight(self, cgroup: str, disk: str) -> int:
        """Return the weight in force, which the governor raises for a guest with a minimum."""
        if cgroup not in self._weights:
            self._weights[cgroup] = adjustments.lines(f"{hierarchy.TOP}{cgroup}/io.weight")
        found = self._weights[cgroup]
        return int(found.get(disk) or found.get("default") or io_weight.DEFAULT)

    def _of_cgroup(self, cgroup: str, device: str) -> dict[str, float]:
        if cgroup not in self._now:
            self._now[cgroup] = time.monotonic(), hierarchy.counter_lines(cgroup)
        return self._rates(cgroup, device)

    def _rates(self, cgroup: str, device: str) -> dict[str, float]:
        if cgroup not in self._before:
            return {}
        (then, before), (now, after) = self._before[cgroup], self._now[cgroup]
        if before.get(device) == after.get(device):
            return {}
        earlier = hierarchy.counters_in(before.get(device, ""))
        return {
            name: max(0, count - earlier.get(name, 0)) / (now - then)
            for name, count in hierarchy.counters_in(after.get(device, "")).items()
        }


def _competitors(parent: str) -> Iterator[str]:
    for cgroup in hierarchy.children(parent):
        if cgroup.startswith(hierarchy.MACHINES) and cgroup.endswith(".slice"):
            yield from _competitors(cgroup)
        else:
            yield cgroup
