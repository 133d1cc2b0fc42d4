"""The base class of the rate limits on fast and on slow disks, and their common constants."""

from __future__ import annotations

from vm_iopolicy.governor.rate.competition import Competition
from vm_iopolicy.governor.rate.disk_meter import DiskSample

# The usual limit, as a fraction of what the disk can deliver.
USUAL_PART = 0.97
# A new limit must bring the latency down to this fraction of what it was.
LIMIT_GAIN = 0.7
# The usual seconds between probes. A probe raises the limit to see whether it is still needed.
# Each change of a limit stops the disk's I/O for a moment, so probes are not frequent.
PROBE_INTERVAL = 15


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
