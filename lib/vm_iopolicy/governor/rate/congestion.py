"""Says when a disk is congested: its requests are slow, or a guest waits in its queue."""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.governor.rate.competition import Competition
from vm_iopolicy.governor.rate.disk_meter import DiskSample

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


def is_somebody_waiting(sample: DiskSample, competition: Competition) -> bool:
    """Return whether a guest with less than its share has requests in the disk's queue."""
    return competition.behind * sample.latency >= WAITING_DEPTH
