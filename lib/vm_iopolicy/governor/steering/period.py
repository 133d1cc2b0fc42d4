"""Measures a period of a few cycles, because one cycle's counts are too noisy to act on.

Rates are costs: a request counts as one, or by its size if it is larger than REQUEST_BYTES.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from vm_iopolicy.governor.steering.controller_types import Consumer, Observation, Rate

# So many bytes cost as much as one request.
REQUEST_BYTES = 128 * 1024
# A consumer is held by a cap or a limit when it uses this much of it.
FILLED = 0.95
# An uneven load gets less than its limit. From NEAR of the limit it has all that it can get if its
# requests take THROTTLED times as long as in the kernel, because they then wait in QEMU.
NEAR, THROTTLED = 0.5, 2.0


class Period:
    """What the consumers that completed requests did, under these caps."""

    def __init__(self, cycles: list[Observation], caps: dict[str, float]) -> None:
        last = cycles[-1]
        self.seconds = sum(cycle.seconds for cycle in cycles)
        self.stated_latency = last.stated_latency
        self.consumers = {
            name: mean for name in last.consumers if (mean := _mean(name, cycles)).used.iops
        }
        self.total = Rate(
            sum(each.used.iops for each in self.consumers.values()),
            sum(each.used.bps for each in self.consumers.values()),
        )
        in_all = sum(cycle.kernel_iops * cycle.seconds for cycle in cycles) / self.seconds
        # All the requests that are known to be behind the latency, and whose they may be.
        self.load, self.members = max(self.total.iops, in_all), set(last.consumers)
        self.used = {name: cost(each.used) for name, each in self.consumers.items()}
        self.delivered = sum(self.used.values())
        self.limits = {name: self.used[name] * _room(c) for name, c in self.consumers.items()}
        in_kernel = _mean_latency((cycle.latency, cycle.seconds) for cycle in cycles)
        for name, used in self.used.items():
            is_near = name not in caps and used >= NEAR * self.limits[name]
            if is_near and _is_throttled(self.consumers[name], in_kernel):
                self.limits[name] = used
        self.uncapped = self.used.keys() - caps.keys()
        self.held = {
            name
            for name, used in self.used.items()
            if used >= FILLED * min(caps.get(name, math.inf), self.limits[name])
        }
        self._latencies = {
            name: each.latency
            for name, each in self.consumers.items()
            if not (each.latency_includes_cap and name in self.held)
        }
        # The storage's own latency. It is None if only held consumers could tell it.
        self.latency = in_kernel or _mean_latency(
            (latency, self.consumers[name].used.iops) for name, latency in self._latencies.items()
        )
        # How far it was above the stated latency.
        self.delay = max(0, (self.latency or 0) - (self.stated_latency or math.inf))

    def depth(self, name: str) -> float:
        """Return how many requests the consumer had in the storage on average, by Little's law."""
        return self.consumers[name].used.iops * (self._latencies.get(name) or self.latency or 0)


def cost(rate: Rate) -> float:
    return max(rate.iops, rate.bps / REQUEST_BYTES)


def _is_throttled(consumer: Consumer, in_kernel: float | None) -> bool:
    slowest = THROTTLED * (in_kernel or math.inf)
    return consumer.latency_includes_cap and (consumer.latency or 0) > slowest


def _room(consumer: Consumer) -> float:
    """Return how many times its present use the consumer's limit allows."""
    used, limit = consumer.used, consumer.limit
    return min(limit.iops / used.iops, limit.bps / used.bps if used.bps else math.inf)


def _mean(name: str, cycles: list[Observation]) -> Consumer:
    """Return the consumer with its last settings, and its mean use and latency."""
    requests = size = seconds = 0.0
    latencies = []
    for cycle in cycles:
        if seen := cycle.consumers.get(name):
            requests += seen.used.iops * cycle.seconds
            size += seen.used.bps * cycle.seconds
            seconds += cycle.seconds
            latencies.append((seen.latency, seen.used.iops * cycle.seconds))
    used = Rate(requests / seconds, size / seconds)
    return cycles[-1].consumers[name]._replace(used=used, latency=_mean_latency(latencies))


def _mean_latency(samples: Iterable[tuple[float | None, float]]) -> float | None:
    """Return the weighted mean of the latencies that are known."""
    total = weights = 0.0
    for latency, weight in samples:
        if latency is not None:
            total += latency * weight
            weights += weight
    return total / weights if weights else None
