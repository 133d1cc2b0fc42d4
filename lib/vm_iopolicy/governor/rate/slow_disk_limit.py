"""Controls the rate limit on a disk where requests wait for long enough to harm a guest.

The limit follows the disk through changes of load and speed. It begins with a drain: a lower rate
that empties the disk's queue. Then it stays at one of LEVELS. A cut lowers it by one level while a
guest is still harmed. A probe raises it for a moment, to see whether the queue returns. Such a disk
often completes few requests in a sample, so most decisions rest on two samples.
"""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from vm_iopolicy.governor.rate.base_limit import LIMIT_GAIN, PROBE_INTERVAL, USUAL_PART, RateLimit
from vm_iopolicy.governor.rate.competition import Competition
from vm_iopolicy.governor.rate.congestion import QUEUE_DEPTH, LatencyTarget
from vm_iopolicy.governor.rate.disk_meter import DiskSample, mean

# The possible rates, as fractions of the capacity. Levels above the usual one are used only in
# probes. Levels below it are for a guest that still gets less than its share while requests are
# slow.
LEVELS = (1.22, 1.04, USUAL_PART, 0.93, 0.88, 0.77, 0.66, 0.56, 0.47)
HIGHEST, USUAL, LOWEST = 0, LEVELS.index(USUAL_PART), len(LEVELS) - 1
# The levels down to this one make up for a capacity that was measured a little too high.
LAST_SMALL_CUT = USUAL + 2

# Further cuts must lower the latency to LEVEL_GAIN of what it was, at the latest when they have
# lowered the rate to LONGEST_DESCENT of what it was.
LEVEL_GAIN, LONGEST_DESCENT = 0.9, 0.8
# A queue is nearly empty, has room, or is long at these fractions of its depth without a limit.
NEARLY_EMPTY, SOME_ROOM, LONG_QUEUE = 0.08, 0.28, 0.6
# A disk with fewer requests than this in it is idle for much of the time.
IDLE_DEPTH = 1.2
# Guests are held back by a limit when they use this fraction of it.
LIMIT_REACHED = 0.9
# A limit is not lowered while guests use less than this fraction of it.
LIMIT_USED = 0.75
# The seconds until the first probe on a disk without a queue, between probes when the queue is
# nearly empty, and between probes where they do harm.
FIRST_INTERVAL, SHORT_INTERVAL, LONG_INTERVAL = 2, 8, 22
# A limit at this fraction of a disk's best speed costs little, and is seldom probed.
FULL_SPEED, INTERVAL_AT_FULL_SPEED = 0.9, 60
# Burst credit can absorb a short excess, so a probe on a disk without a queue lasts this long.
CREDIT_SECONDS = 3.9
# A drain aims to empty the queue in DRAIN_SECONDS, and lowers the rate by at most DEEPEST_DRAIN.
DRAIN_SECONDS, DEEPEST_DRAIN = 1.0, 0.25
SAMPLES = 2
# One sample with this many requests is enough for a decision.
MANY_REQUESTS = 500


class Drain(NamedTuple):
    """A lower rate until the queue is short. If it does not get short, the limit is dropped."""

    deadline: float
    is_deepest: bool


class Descent(NamedTuple):
    """In a series of cuts, the last level that lowered the latency."""

    level: int
    latency: float


class SlowLimit(RateLimit):
    def __init__(self, unlimited: DiskSample, target: LatencyTarget, best_speed: float) -> None:
        """`best_speed` is the model's, or the highest capacity that the disk has shown."""
        super().__init__(unlimited)
        self._best_speed = max(best_speed, self.capacity)
        self._is_probed = False  # Whether a probe has confirmed the present capacity.
        self._target = target
        self._level = USUAL
        self._samples: deque[DiskSample] = deque(maxlen=SAMPLES)  # Since the rate last changed.
        self._baseline: DiskSample | None = (
            None  # The mean of the first samples at the present rate.
        )
        self._first: DiskSample | None = (
            None  # The mean of the first samples at the present capacity.
        )
        self._before_probe = unlimited
        self._drain: Drain | None = None
        self._descent: Descent | None = None
        self._next_cut_at = self._next_probe_at = unlimited.at
        self._ran_empty = False  # Whether the disk has kept up with the usual rate without a queue.
        self._has_credit = False  # Whether a probe has saturated the disk although it had no queue.
        # The first probe waits, because the disk may recover by itself. It need not wait if there
        # are many requests, because a probe then takes only a moment.
        self._probed_at = unlimited.at if unlimited.requests < MANY_REQUESTS else -math.inf
        self._begin_drain(USUAL, unlimited)

    def observe(self, sample: DiskSample, competition: Competition) -> bool:
        self._samples += [sample] * (SAMPLES if sample.requests >= MANY_REQUESTS else 1)
        if self._drain:
            return self._follow_drain(self._drain, sample)
        if self._level <= USUAL + 1 and sample.speed >= LIMIT_REACHED * self.rate:
            self._ran_empty |= sample.depth < QUEUE_DEPTH
        if self._level < USUAL:
            return self._follow_probe(sample)
        return len(self._samples) < SAMPLES or self._review(mean(self._samples), competition)

    def _begin_drain(self, level: int, seen: DiskSample) -> None:
        part = min(DEEPEST_DRAIN, seen.latency / DRAIN_SECONDS)
        self._drain = Drain(seen.at + 1 + seen.latency / part, part == DEEPEST_DRAIN)
        self._set_level(level, 1 - part)

    def _follow_drain(self, drain: Drain, sample: DiskSample) -> bool:
        if sample.latency <= LIMIT_GAIN * self.unlimited.latency and self._is_short(sample):
            self._drain, self.was_useful = None, True
            self._set_level(self._level)
        elif sample.speed < LIMIT_REACHED * self.rate and self._is_short(sample):
            return False  # The load has ended.
        elif 0 < sample.speed < LIMIT_REACHED * self.rate:
            self._measure(sample)
        elif sample.at >= drain.deadline:
            if drain.is_deepest or not self._target.is_missed(sample):
                self.was_useful = False
                return False
            # Many disks deliver less with a shorter queue, so that a small cut leaves it as it is.
            self._drain = Drain(sample.at + SAMPLES + sample.latency / DEEPEST_DRAIN, True)
            self._set_level(min(LOWEST, self._level + 1), 1 - DEEPEST_DRAIN)
        return True

    def _measure(self, seen: DiskSample) -> None:
        """Take a new capacity from a sample in which the disk is saturated below the limit."""
        self.capacity, self.unlimited = seen.speed, seen._replace(depth=self.unlimited.depth)
        self._first, self._is_probed = None, False
        self._begin_drain(USUAL, seen)

    def _review(self, seen: DiskSample, competition: Competition) -> bool:
        """Choose the next step between drains and probes. Return False to drop the limit."""
        self._baseline, self._first = self._baseline or seen, self._first or seen
        before = self._first if self._level == USUAL else self._baseline
        if self._level > USUAL:
            # In a short queue, the guest that the disk serves last waits longer than the mean.
            competition = competition._replace(behind=2 * competition.behind)
        is_harmful = self._target.is_missed_for_somebody(seen, competition)
        if not self._is_short(seen) and 0 < seen.speed < LIMIT_REACHED * self.rate:
            self._measure(self._samples[-1] if self._samples[-1].speed else seen)
        elif _is_other_load(seen, self._first) or _has_eased(seen, before):
            return False
        elif self._is_filling():
            self._measure(self._samples[-1])
        elif is_harmful and self._may_cut(seen, competition):
            self._cut(seen)
        elif self._level > LAST_SMALL_CUT and seen.depth < IDLE_DEPTH and not is_harmful:
            self._descent, self._is_probed, self._probed_at = None, False, -math.inf
            self._set_level(USUAL)
        elif self._is_probe_due(seen, competition):
            self._before_probe, self._descent = seen, None
            self._probed_at = seen.at
            self._is_probed = self._level <= USUAL + 1
            self._set_level(HIGHEST if self._may_have_recovered(seen) else self._level - 1)
        return True

    def _is_probe_due(self, seen: DiskSample, competition: Competition) -> bool:
        if seen.at < self._next_probe_at and not self._is_nearly_empty(seen):
            return False
        interval: float
        if self._level > LAST_SMALL_CUT:
            interval = LONG_INTERVAL if competition.behind else 0
        elif self._level == LAST_SMALL_CUT and not competition.behind:
            interval = SHORT_INTERVAL
        else:
            interval = self._usual_interval(seen)
        return seen.at >= self._probed_at + interval

    def _usual_interval(self, seen: DiskSample) -> float:
        """A queue shows that the disk is saturated. Without a queue, only a probe can show that."""
        if self._is_probed and self._is_at_full_speed:
            return INTERVAL_AT_FULL_SPEED
        if self._may_have_recovered(seen):
            return PROBE_INTERVAL if self._has_credit else FIRST_INTERVAL
        if self._is_nearly_empty(seen):
            return SHORT_INTERVAL
        return PROBE_INTERVAL if self._has_room(seen) else LONG_INTERVAL

    def _may_have_recovered(self, seen: DiskSample) -> bool:
        """Return whether a slow disk has no queue. It may also just be spending burst credit."""
        return self._level == USUAL and seen.depth < QUEUE_DEPTH and not self._is_at_full_speed

    @property
    def _is_at_full_speed(self) -> bool:
        return USUAL_PART * self.capacity >= FULL_SPEED * self._best_speed

    def _is_filling(self) -> bool:
        """Return whether a queue grows in a disk that had none, as when its burst credit ends."""
        earlier, last = self._samples
        has_grown = QUEUE_DEPTH < earlier.depth < last.depth - 1
        return self._ran_empty and has_grown and 0 < last.speed < self.rate

    def _may_cut(self, seen: DiskSample, competition: Competition) -> bool:
        if self._level == LOWEST or (seen.at < self._next_cut_at and self._is_short(seen)):
            return False
        if self._samples[-1].speed < LIMIT_USED * self.rate:
            return False
        if self._target.latency or (self._level < LAST_SMALL_CUT and not self._has_room(seen)):
            return True
        return LEVELS[self._level + 1] >= 1 - competition.idle_part

    def _cut(self, seen: DiskSample) -> None:
        best = self._descent
        if not self._has_room(seen):
            # A guest whose requests are all in the disk has none waiting in iocost, which then
            # lends its share to the others. That keeps the queue long, even after a small cut.
            self._descent = None
            if seen.at < self._probed_at + SHORT_INTERVAL:
                # The rate was raised a moment ago, and that was too much.
                self._next_probe_at = seen.at + LONG_INTERVAL
            self._begin_drain(self._level + 1, seen)
        elif not best or seen.latency <= LEVEL_GAIN * best.latency:
            self._descent = Descent(self._level, seen.latency)
            self._set_level(self._level + 1)
        elif LEVELS[self._level] > LONGEST_DESCENT * LEVELS[best.level]:
            self._set_level(self._level + 1)
        else:
            self._descent = None
            self._probed_at, self._next_cut_at = seen.at, seen.at + PROBE_INTERVAL
            self._set_level(best.level)

    def _follow_probe(self, sample: DiskSample) -> bool:
        before, seen = self._before_probe, mean(self._samples)
        self._baseline = self._baseline or sample
        # Latency rises a little with any load, so it must double in a disk that has room.
        has_room = self._has_room(sample)
        gain = 0.5 if has_room else LEVEL_GAIN
        if sample.depth >= QUEUE_DEPTH and before.latency <= gain * sample.latency:
            self._end_probe(self._level + 1, sample)
        elif sample.at < self._baseline.at + self._probe_seconds(sample):
            pass
        elif seen.speed < LIMIT_REACHED * self.rate:
            return False
        elif not self._is_nearly_empty(seen) and seen.latency > before.latency:
            self._end_probe(self._level if has_room else self._level + 1, seen)
        elif self._level != HIGHEST:
            self._before_probe = seen
            self._set_level(self._level - 1)
        else:
            return False
        return True

    def _probe_seconds(self, sample: DiskSample) -> float:
        """Return how long one level of a probe continues after its first sample."""
        if sample.requests >= MANY_REQUESTS:
            return 0
        return CREDIT_SECONDS if sample.depth < QUEUE_DEPTH or self._level == HIGHEST else 0.5

    def _end_probe(self, kept_up_with: int, seen: DiskSample) -> None:
        """Return to the usual level, with a capacity from the level that the disk kept up with.

        A disk that is now slower than that level has kept up only on burst credit.
        """
        self._has_credit |= self._before_probe.depth < QUEUE_DEPTH
        raised = self.capacity * LEVELS[kept_up_with] / USUAL_PART
        self.capacity = max(self.capacity, min(raised, seen.speed))
        self._probed_at, self._is_probed = seen.at, kept_up_with == USUAL
        # A drain changes the limit once more. If the queue is short, that is worthwhile only to
        # meet a latency target.
        if self._is_short(seen) and not (self._ran_empty and self._target.latency):
            self._set_level(USUAL)
        else:
            self._begin_drain(USUAL, seen)

    def _is_nearly_empty(self, sample: DiskSample) -> bool:
        return sample.depth < max(QUEUE_DEPTH, NEARLY_EMPTY * self.unlimited.depth)

    def _has_room(self, sample: DiskSample) -> bool:
        return sample.depth < SOME_ROOM * self.unlimited.depth

    def _is_short(self, sample: DiskSample) -> bool:
        return sample.depth < LONG_QUEUE * self.unlimited.depth

    def _set_level(self, level: int, part: float = 1) -> None:
        self._level, self._baseline = level, None
        self.rate = part * LEVELS[level] * self.capacity
        self.is_effective = not self._drain
        self._samples.clear()


def _has_eased(seen: DiskSample, baseline: DiskSample) -> bool:
    """Return whether the disk may be able to do much more than when the rate was set."""
    is_emptier = seen.requests >= MANY_REQUESTS and seen.depth < baseline.depth / 2
    return is_emptier or not baseline.requests / 2 <= seen.requests <= baseline.requests * 2


def _is_other_load(seen: DiskSample, first: DiskSample) -> bool:
    """Return whether the cost of a request has changed since the capacity was measured."""
    now, then = seen.speed * first.requests, first.speed * seen.requests
    return max(now, then) > 2 * min(now, then)
