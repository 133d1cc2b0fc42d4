"""Keeps iocost's rate a little under a disk's real speed, as that changes. Pure.

Weights hold only while requests queue in iocost. While they queue in the disk, what it delivers is
its speed, so that is when it is measured. Every cut is a trial: one that does not shorten the
requests' wait is taken back, since then the disk is simply slow, or busy with I/O that iocost does
not see. Rates are fractions of the model's.
"""

from __future__ import annotations

import math
from typing import NamedTuple

MARGIN = 0.96
# Of the rate: all of it, enough to call the guests held back, and clearly less.
REACHED, SATURATED, SHORT = 0.98, 0.88, 0.8
# The kernel moves this far towards a new rate in each period, and yields this much to latency.
SLEW, YIELD = 0.04, 0.9
# Factors between latencies: no real change, and what a cut has to bring.
ALIKE, GAIN = 1.2, 1.4
HIGHEST = 16.0
# The fewest requests in the disk that can be a queue, and as many as suggest one on a fast disk.
QUEUE, LONG_QUEUE = 2, 16
DRAIN_SECONDS, DEEPEST_DRAIN = 3, 0.3
FIRST_STEP = 0.1
# In seconds.
CONFIRM, TRIAL, SETTLE, LAPSE, TOLERANCE = 3, 15, 5, 30, 600
STEADY_PERIOD = 0.25
# Between tries at more: under the model's rate, and at or above it. At each change of rate the
# kernel first lets through all that waits, whatever its weight.
PATIENCE_UNDER, PATIENCE_ABOVE = (20, 40), (60, 900)


class Sample(NamedTuple):
    at: float
    delivered: float
    charged: float  # What iocost has let through. It leaves out the root cgroup, and is coarse.
    load: float  # All that the disk has done, for anyone, as if it were random.
    depth: float  # The mean number of requests in the disk.
    latency: float  # Their mean time there, in seconds.
    size: float  # Their mean size.


class Cut(NamedTuple):
    seen: Sample  # What led to it.
    speed: float
    goal: float
    rate: float  # Before it.


class Probe(NamedTuple):
    step: float
    rate: float  # Before the first step.


class Pacer:
    def __init__(self, target: float, lowest: float) -> None:
        """`target` is what nine in ten requests may take, so their mean is held to half of it."""
        self.rate = 1.0
        self.missed: float | None = None  # The latency that no cut has helped.
        self._bound, self._lowest = target / 2, lowest
        self._period = 2 * target
        self._in_force = 0.0  # When the kernel will have reached the rate.
        self._charged = 0.0
        self._cut: Cut | None = None
        self._cut_at = -math.inf
        self._probe: Probe | None = None
        self._state, self._since = "", 0.0
        self._tolerated, self._tolerated_until = 0.0, 0.0
        self._failed_probes = 0
        self._size = 0.0  # Of the requests that the disk was last measured with.

    def observe(self, seen: Sample) -> None:
        if seen.at >= self._tolerated_until:
            self._tolerated = 0
        if not self._tolerated or seen.latency <= 2 * self._bound:
            self.missed = None
        # iocost sums its charges once a period, so with a long one a single round says little.
        self._charged += min(1, STEADY_PERIOD / self._period) * (seen.charged - self._charged)
        if self._charged >= SATURATED * seen.load:
            seen = seen._replace(delivered=seen.load)
        state = self._classify(seen)
        if state != self._state:
            self._state, self._since = state, seen.at
        held = seen.at - self._since
        if self._cut:
            self._follow_cut(self._cut, seen)
        elif self._probe:
            self._follow_probe(self._probe, seen)
        elif state == "queued":
            if held >= CONFIRM / 2:
                self._failed_probes = 0
                self._begin_cut(seen, self.rate)
        elif self.rate < 1 and 0 < seen.size < self._size / 2:
            self._set(1, seen)
        elif state == "saturated" and held >= self._patience:
            if self.rate < 1 or seen.latency <= self._bound:
                self._step_up(seen, FIRST_STEP, self.rate)
        elif state == "calm" and self.rate != 1 and held >= (LAPSE if self.rate < 1 else CONFIRM):
            self._set(max(1, min(self.rate, MARGIN * seen.delivered)), seen)

    @property
    def _patience(self) -> float:
        first, longest = PATIENCE_UNDER if self.rate < 1 else PATIENCE_ABOVE
        return min(longest, first * 4.0 ** min(self._failed_probes, 4))

    def _reaches(self, seen: Sample, part: float) -> bool:
        return seen.delivered >= part * self.rate * (YIELD if seen.latency > self._bound else 1)

    def _classify(self, seen: Sample) -> str:
        is_slow = seen.depth >= QUEUE and seen.latency > self._bound
        is_deep = seen.depth >= LONG_QUEUE and not self._reaches(seen, REACHED)
        if (is_slow or is_deep) and seen.latency > self._tolerated:
            return "queued"
        is_saturated = self._reaches(seen, SATURATED) and self._charged >= SHORT * YIELD * self.rate
        return "saturated" if is_saturated else "calm"

    def _set(self, rate: float, seen: Sample) -> None:
        rate = 1 if abs(rate - 1) < 1 - REACHED else round(min(HIGHEST, max(self._lowest, rate)), 4)
        lag = abs(math.log(rate / self.rate)) / SLEW * self._period
        self._in_force = max(self._in_force, seen.at) + lag
        self.rate, self._since = rate, seen.at

    def _begin_cut(self, seen: Sample, before: float) -> None:
        # One queue may be from before iocost was on. Another soon after is the rate's fault.
        is_first = self.rate == 1 and seen.at - self._cut_at > LAPSE
        speed = min(seen.delivered, self.rate / MARGIN if is_first else self.rate)
        self._cut_at = seen.at
        goal = self._bound if seen.latency > self._bound else seen.latency / 2
        self._cut = Cut(seen, speed, max(goal, self._tolerated), before)
        self._size = seen.size
        self._set(speed * (MARGIN - min(DEEPEST_DRAIN, seen.latency / DRAIN_SECONDS)), seen)

    def _follow_cut(self, cut: Cut, seen: Sample) -> None:
        due = max(
            cut.seen.at + TRIAL, self._in_force + max(SETTLE, cut.seen.latency / DEEPEST_DRAIN)
        )
        if SHORT * min(seen.delivered, cut.rate) > cut.speed:
            self._end_cut(cut.rate, seen)  # It was a stall.
        elif seen.latency <= cut.goal:
            self._end_cut(MARGIN * cut.speed, seen)
        elif seen.latency > ALIKE * cut.seen.latency and not self._reaches(seen, SHORT):
            self._begin_cut(seen, cut.rate)
        elif seen.at >= due:
            self._judge(cut, seen)

    def _judge(self, cut: Cut, seen: Sample) -> None:
        """The goal is missed. If the disk is as busy as before, others took what was given up."""
        is_relieved = seen.latency <= self._bound or seen.load < MARGIN * cut.seen.load
        has_helped = is_relieved and GAIN * seen.latency < cut.seen.latency
        self._tolerated = 1.5 * (seen if has_helped else cut.seen).latency
        self._tolerated_until = seen.at + TOLERANCE
        self.missed = seen.latency if seen.latency > 2 * self._bound else None
        self._end_cut(MARGIN * cut.speed if has_helped else cut.rate, seen)

    def _end_cut(self, rate: float, seen: Sample) -> None:
        self._cut = None
        self._set(rate, seen)

    def _step_up(self, seen: Sample, step: float, start: float) -> None:
        self._probe = Probe(step, start)
        higher = self.rate * (1 + step)
        self._set(min(1, higher) if self.rate < 1 else higher, seen)

    def _follow_probe(self, probe: Probe, seen: Sample) -> None:
        if self._state == "queued" and seen.latency > self._bound:
            self._probe, self._failed_probes = None, self._failed_probes + 1
            self._begin_cut(seen, probe.rate)
        elif seen.at < self._in_force + CONFIRM:
            return
        elif self._state != "saturated" or (
            seen.depth >= QUEUE and not self._reaches(seen, REACHED)
        ):
            self._probe, self._failed_probes = None, self._failed_probes + 1
            self._set(max(probe.rate, min(self.rate, MARGIN * seen.delivered)), seen)
        elif self.rate in (1, HIGHEST):
            self._probe, self._failed_probes, self._since = None, 0, seen.at
        else:
            self._step_up(seen, min(1, 2 * probe.step), probe.rate)
