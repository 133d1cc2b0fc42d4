"""The base class of the rate limits on fast and on slow disks, and the latency target."""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.governor.rate.competition import Competition
from vm_iopolicy.governor.rate.disk_meter import DiskSample

# The usual limit, as a fraction of what the disk can deliver.
USUAL_PART = 0.97
# A new limit must bring the latency down to this fraction of what it was.
LIMIT_GAIN = 0.7
# The usual seconds between probes. A probe raises the limit to see whether it is still needed.
# Each change of a limit stops the disk's I/O for a moment, so probes are not frequent.
PROBE_INTERVAL = 15
# A disk has a queue when QUEUE_DEPTH requests are in it on average. A guest is waiting when
# WAITING_DEPTH of them are its own.
QUEUE_DEPTH, WAITING_DEPTH = 2, 0.25
# Without a configured target, requests are slow above this latency and queue depth.
SLOW_LATENCY, SLOW_DEPTH = 0.0125, 3


class LatencyTarget(NamedTuple):
    latency: float | None = None  # In seconds, for nine requests in ten.

    def is_missed(self, sample: DiskSample) -> bool:
        """Return whether requests are slow. Their mean must be within half a configured target."""
        if self.latency:
            return sample.latency > self.latency / 2
        return sample.latency > SLOW_LATENCY and sample.depth > SLOW_DEPTH

    def is_missed_for_somebody(self, sample: DiskSample, competition: Competition) -> bool:
        return is_somebody_waiting(sample, competition) and self.is_missed(sample)


class RateLimit:
    """One limit on a disk, from its first trial until it is dropped."""

    def __init__(self, unlimited: DiskSample) -> None:
        self.unlimited = unlimited  # The sample that shows the queue that the limit should prevent.
        self.capacity = unlimited.speed
        self.rate = USUAL_PART * self.capacity
        self.is_effective = False  # Whether the limit has shortened the wait.
        self.was_useful = False  # If true, the next limit may follow without a pause.

    def observe(self, sample: DiskSample, competition: Competition) -> bool:
        """Adjust the rate. Return False if the limit should be dropped."""
        raise NotImplementedError


def is_somebody_waiting(sample: DiskSample, competition: Competition) -> bool:
    """Return whether a guest with less than its share has requests in the disk's queue."""
    return competition.behind * sample.latency >= WAITING_DEPTH
