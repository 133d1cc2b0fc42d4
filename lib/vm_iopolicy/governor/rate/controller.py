"""Decides whether one disk has a limit. It reads and writes nothing itself.

Weights have an effect only while requests queue in iocost, and not in the disk. That takes a
limit a little under the disk's speed, which costs throughput. So a disk has no limit until a
guest with less than its share waits in the disk's queue. What the disk delivers at that moment
is its capacity, whatever its model says, and the limit is set from that.

A limit has to shorten the wait, or it is removed. It is then raised at short intervals, and
stays only if the wait grows again. Speeds and limits are multiples of what the model expects.
"""

from __future__ import annotations

import math
from collections import deque
from statistics import fmean, median

from vm_iopolicy.governor.rate.base_limit import RateLimit
from vm_iopolicy.governor.rate.competition import Competition
from vm_iopolicy.governor.rate.congestion import (
    QUEUE_DEPTH,
    WAITING_DEPTH,
    LatencyTarget,
    is_somebody_waiting,
)
from vm_iopolicy.governor.rate.disk_meter import DiskSample, mean
from vm_iopolicy.governor.rate.fast_disk_limit import FULL_LATENCY, FastLimit, differ
from vm_iopolicy.governor.rate.slow_disk_limit import SlowLimit

# A queue has to last for this many samples.
SAMPLES = 3
# On a fast disk, it has to last for this many seconds. A limit would cost a shorter burst much.
FAST_DELAY = 8
# A disk is not at its capacity while its queue shrinks, or its speed grows, by these factors.
ENDING, SPEEDING_UP = 0.6, 1.25
# A disk is fast if it serves this many requests a second, with less than this latency in seconds.
FAST_REQUESTS, FAST_LATENCY = 2000, 0.05
# After a limit that did not help, the next one waits. The wait doubles each time. In seconds.
SHORTEST_PAUSE, LONGEST_PAUSE = 4, 64


class RateController:
    def __init__(self, target: LatencyTarget) -> None:
        self.target = target
        self.limit: RateLimit | None = None
        self._samples: deque[DiskSample] = deque(maxlen=SAMPLES)  # Taken without a limit.
        self._lowest_latency = math.inf
        self._best_speed = 1.0
        # The sample that caused the last limit, with the time at which that limit ended.
        self._dropped = DiskSample(-math.inf, 0, 0, 0)
        self._pause = 0
        self._queued_since = math.inf

    @property
    def rate(self) -> float | None:
        return self.limit.rate if self.limit else None

    def observe(self, sample: DiskSample, competition: Competition) -> None:
        if sample.requests >= FAST_REQUESTS:
            self._lowest_latency = min(self._lowest_latency, sample.latency)
        if not self.limit:
            is_queued = sample.depth >= QUEUE_DEPTH and competition.behind
            self._queued_since = min(self._queued_since, sample.at) if is_queued else math.inf
            self._samples.append(sample)
            self.limit = self._new_limit(competition)
        elif competition.others * self.limit.unlimited.latency < WAITING_DEPTH / 2:
            self._drop(self.limit, sample)
        elif not self.limit.observe(sample, competition):
            self._drop(self.limit, sample)

    def _new_limit(self, competition: Competition) -> RateLimit | None:
        """Return a limit if the recent samples show that a guest would gain from one."""
        if len(self._samples) < SAMPLES or any(s.depth < QUEUE_DEPTH for s in self._samples):
            return None
        # The disk may have been faster a moment ago, while it had burst credit or a free cache.
        speeds = [each.speed for each in self._samples]
        seen = mean(self._samples)._replace(speed=min(median(speeds), fmean(speeds[1:])))
        is_ending = self._samples[-1].depth < ENDING * self._samples[-2].depth
        if is_ending or speeds[-1] > SPEEDING_UP * seen.speed:
            return None
        if not (seen.speed and is_somebody_waiting(seen, competition)) or self._is_paused(seen):
            return None
        target = self.target
        is_slow = target.is_missed(seen) if target.latency else seen.latency > FAST_LATENCY
        if is_slow or seen.requests < FAST_REQUESTS:
            return SlowLimit(seen, target, self._best_speed)
        is_steady = not any(differ(each, seen) for each in self._samples)
        # A disk that has been full from the start has yet to show its lowest latency.
        is_full = seen.latency >= FULL_LATENCY * self._lowest_latency or self._dropped.at < 0
        if is_steady and is_full and seen.at >= self._queued_since + FAST_DELAY:
            return FastLimit(seen, self._lowest_latency)
        return None

    def _is_paused(self, seen: DiskSample) -> bool:
        is_worse = self.target.is_missed(seen) and seen.latency > 1.5 * self._dropped.latency
        return seen.at < self._dropped.at + self._pause and not is_worse

    def _drop(self, limit: RateLimit, sample: DiskSample) -> None:
        longer = min(LONGEST_PAUSE, max(SHORTEST_PAUSE, 2 * self._pause))
        self._pause = 0 if limit.was_useful else longer
        self._dropped = limit.unlimited._replace(at=sample.at)
        self._best_speed = max(self._best_speed, limit.capacity)
        self.limit = None
        self._samples.clear()
