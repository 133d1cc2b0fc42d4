"""Controls the rate limit on a fast disk that is saturated.

On such a disk, waiting does little harm, and a limit that no longer fits the load costs much
throughput. One sample has enough requests to be exact. So this limit lasts only while the load
stays the same.
"""

from __future__ import annotations

from vm_iopolicy.governor.rate.base_limit import LIMIT_GAIN, PROBE_INTERVAL, RateLimit
from vm_iopolicy.governor.rate.competition import Competition
from vm_iopolicy.governor.rate.disk_meter import DiskSample

# The limit, as a fraction of the capacity.
PART = 0.98
# Two loads are different if a figure differs by the factor LOAD_CHANGE. A probe raises the rate by
# the factor PROBE_STEP.
LOAD_CHANGE, PROBE_STEP = 1.15, 1.06
# A probe has saturated the disk when the latency has risen by this factor.
PROBE_RISE = 2
# A fast disk is saturated when its latency is this many times its lowest latency.
FULL_LATENCY = 3


class FastLimit(RateLimit):
    def __init__(self, unlimited: DiskSample, lowest_latency: float) -> None:
        super().__init__(unlimited)
        self.rate = PART * self.capacity
        self._lowest_latency = lowest_latency
        self._baseline: DiskSample | None = None  # The first sample at the present rate.
        self._is_probing = False
        # A limit changes the mix of requests, and so the capacity. Therefore probe at once.
        self._probe_at = unlimited.at

    def observe(self, sample: DiskSample, competition: Competition) -> bool:
        if not sample.speed:
            return False
        if not self._baseline:
            self._baseline = sample
            self.is_effective = sample.latency <= LIMIT_GAIN * self.unlimited.latency
            if not self.is_effective:
                return False
        elif self._is_probing:
            return self._end_probe(self._baseline, sample)
        elif differ(sample, self._baseline):
            return False
        if sample.at >= self._probe_at:
            self.was_useful = sample.at >= self.unlimited.at + PROBE_INTERVAL
            self._is_probing, self.rate = True, PROBE_STEP * self.rate
        return True

    def _end_probe(self, before: DiskSample, sample: DiskSample) -> bool:
        """End or continue a probe. Return False if the limit should be dropped."""
        has_gained = sample.speed >= before.speed * (1 + PROBE_STEP) / 2
        if sample.latency >= before.latency * (PROBE_RISE if has_gained else LOAD_CHANGE):
            self._is_probing, self._probe_at = False, sample.at + PROBE_INTERVAL
            self.rate /= PROBE_STEP
            return not self._leaves_disk_idle(before)
        self._baseline, self.capacity = sample, self.rate / PART
        self.rate *= PROBE_STEP
        is_near = self.capacity < LOAD_CHANGE * self.unlimited.speed
        return has_gained and is_near and sample.latency >= before.latency

    def _leaves_disk_idle(self, sample: DiskSample) -> bool:
        """Return whether the weights favour requests that the model prices too high."""
        before, now = (each.requests / each.speed for each in (self.unlimited, sample))
        is_other_mix = max(before, now) > LOAD_CHANGE * min(before, now)
        return is_other_mix and sample.latency < FULL_LATENCY * self._lowest_latency


def differ(sample: DiskSample, other: DiskSample) -> bool:
    """Return whether two samples show different loads."""
    pairs = zip(sample[1:], other[1:], strict=True)
    return any(max(pair) > LOAD_CHANGE * min(pair) for pair in pairs)
