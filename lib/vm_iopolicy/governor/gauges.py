"""The kernel's counters, as rates since the last round."""

from __future__ import annotations

import time

from vm_iopolicy.governor.pacer import Sample
from vm_iopolicy.host import blockstat, cgroups, kernel, traffic
from vm_iopolicy.host.models import PAGE

# A cgroup still counts as using a disk for this many seconds after its last request.
LINGER = 10
# How far iocost's sum of charges can be off in one round.
COARSE = 0.15

Counters = dict[str, dict[str, float]]


class Gauges:
    """Each source is read once a round, and forgotten after a round in which nobody asked."""

    def __init__(self) -> None:
        self._now: dict[str, tuple[float, Counters]] = {}
        self._before: dict[str, tuple[float, Counters]] = {}
        self._last_used: dict[tuple[str, str], float] = {}

    def next_round(self) -> None:
        self._before, self._now = self._now, {}
        recent = time.monotonic() - LINGER
        self._last_used = {key: at for key, at in self._last_used.items() if at > recent}

    def used(self, cgroup: str, device: str, field: str) -> float:
        """`field` is one of io.max's."""
        return self._of_cgroup(cgroup, device).get(traffic.AMOUNTS[traffic.IO_MAX[field]], 0)

    def is_using(self, cgroup: str, disk: str) -> bool:
        if self.used(cgroup, disk, "riops") or self.used(cgroup, disk, "wiops"):
            self._last_used[cgroup, disk] = time.monotonic()
        return (cgroup, disk) in self._last_used

    def sample(self, disk: str, model: dict[str, int]) -> Sample | None:
        """None in the first round, and once the disk has gone."""
        if disk not in self._now:
            text = kernel.read_optional(f"/sys/dev/block/{disk}/stat")
            counts = blockstat.parse(text)._asdict() if text else {}
            self._now[disk] = time.monotonic(), {disk: counts}
        charged = self._of_cgroup("", disk).get("cost.usage", 0) / 1e6
        if not (rates := self._rates(disk, disk)):
            return None
        requests = rates["reads"] + rates["writes"] or 1
        least, most = (_cost(rates, model, pattern) for pattern in ("seq", "rand"))
        return Sample(
            at=self._now[disk][0],
            delivered=delivered(charged, least, most),
            charged=charged,
            load=most,
            depth=rates["queued_time"] / 1000,
            latency=(rates["read_time"] + rates["write_time"]) / 1000 / requests,
            size=(rates["read_bytes"] + rates["write_bytes"]) / requests,
        )

    def _of_cgroup(self, cgroup: str, device: str) -> dict[str, float]:
        if cgroup not in self._now:
            self._now[cgroup] = time.monotonic(), cgroups.counters(cgroup)
        return self._rates(cgroup, device)

    def _rates(self, source: str, device: str) -> dict[str, float]:
        if source not in self._before:
            return {}
        (then, before), (now, after) = self._before[source], self._now[source]
        earlier = before.get(device, {})
        return {
            name: max(0, count - earlier.get(name, 0)) / (now - then)
            for name, count in after.get(device, {}).items()
        }


def delivered(charged: float, least: float, most: float) -> float:
    """iocost's own figure is coarse, but only it knows which requests were sequential."""
    if charged >= (1 - COARSE) * most:
        return most
    return least if charged <= (1 + COARSE) * least else charged


def _cost(rates: dict[str, float], model: dict[str, int], pattern: str) -> float:
    """As iocost would charge them."""
    total = 0.0
    for way, name in (("r", "read"), ("w", "write")):
        page = PAGE / model[f"{way}bps"]
        total += rates[f"{name}s"] * max(1 / model[f"{way}{pattern}iops"] - page, 0)
        total += rates[f"{name}_bytes"] / PAGE * page
    return total
