"""Keeps iocost's rate a little under a disk's real speed, as that changes. Pure.

Weights hold only while requests queue in iocost. While they queue in the disk, what it delivers is
its speed, so that is when it is measured. Every cut is a trial: one that does not shorten the
requests' wait is taken back, since then the disk is simply slow, or busy with I/O that iocost does
not see. Rates are fractions of the model's.
"""

from __future__ import annotations

from typing import NamedTuple

MARGIN = 0.96
SATURATED = 0.88
HIGHEST = 16.0
# The fewest requests in the disk that can be a queue, and as many as suggest one on a fast disk.
QUEUE, LONG_QUEUE = 2, 16
DRAIN_SECONDS, DEEPEST_DRAIN = 3, 0.3
FIRST_STEP = 0.1
# In seconds.
CONFIRM, TRIAL, STEP, LAPSE, TOLERANCE = 3, 15, 5, 30, 600
# Between tries at more: under the model's rate, and at or above it.
PATIENCE_UNDER, PATIENCE_ABOVE = (8, 60), (60, 900)


class Sample(NamedTuple):
    at: float
    delivered: float
    charged: float  # What iocost has let through. It leaves out the root cgroup, and is coarse.
    depth: float  # The mean number of requests in the disk.
    latency: float  # Their mean time there, in seconds.
    size: float  # Their mean size.


class Cut(NamedTuple):
    at: float
    speed: float
    latency: float  # Before it.
    goal: float
    rate: float  # Before it.


class Probe(NamedTuple):
    at: float
    step: float
    rate: float  # Before the first step.


class Pacer:
    def __init__(self, target: float, lowest: float) -> None:
        """`target` is what nine in ten requests may take, so their mean is held to half of it."""
        self.rate = 1.0
        self.missed: float | None = None  # The latency that no cut has helped.
        self._bound, self._lowest = target / 2, lowest
        self._cut: Cut | None = None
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
            self._step_up(seen, FIRST_STEP, self.rate)
        elif state == "calm" and self.rate != 1 and held >= (LAPSE if self.rate < 1 else CONFIRM):
            self._set(max(1, min(self.rate, MARGIN * seen.delivered)), seen)

    @property
    def _patience(self) -> float:
        first, longest = PATIENCE_UNDER if self.rate < 1 else PATIENCE_ABOVE
        return min(longest, first * 4.0 ** min(self._failed_probes, 4))

    def _classify(self, seen: Sample) -> str:
        is_saturated = seen.charged >= SATURATED * self.rate
        is_slow = seen.depth >= QUEUE and seen.latency > self._bound
        is_deep = seen.depth >= LONG_QUEUE and not is_saturated
        if (is_slow or is_deep) and seen.latency > self._tolerated:
            return "queued"
        return "saturated" if is_saturated else "calm"

    def _set(self, rate: float, seen: Sample) -> None:
        self.rate = round(min(HIGHEST, max(self._lowest, rate)), 4)
        self._since = seen.at

    def _begin_cut(self, seen: Sample, before: float) -> None:
        speed = min(seen.delivered, self.rate)
        goal = self._bound if seen.latency > self._bound else seen.latency / 2
        self._cut = Cut(seen.at, speed, seen.latency, max(goal, self._tolerated), before)
        self._size = seen.size
        self._set(speed * (MARGIN - min(DEEPEST_DRAIN, seen.latency / DRAIN_SECONDS)), seen)

    def _follow_cut(self, cut: Cut, seen: Sample) -> None:
        if seen.latency <= cut.goal:
            self._cut = None
            self._set(MARGIN * cut.speed, seen)
        elif seen.delivered < SATURATED * self.rate and self.rate > self._lowest:
            self._begin_cut(seen, cut.rate)
        elif seen.at - cut.at >= TRIAL:
            self._cut = None
            if seen.latency < SATURATED * cut.latency:
                self._begin_cut(seen._replace(delivered=cut.speed * MARGIN), cut.rate)
                return
            self._tolerated, self._tolerated_until = 1.5 * cut.latency, seen.at + TOLERANCE
            self.missed = seen.latency if seen.latency > 2 * self._bound else None
            self._set(cut.rate, seen)

    def _step_up(self, seen: Sample, step: float, start: float) -> None:
        self._probe = Probe(seen.at, step, start)
        higher = self.rate * (1 + step)
        self._set(min(1, higher) if self.rate < 1 else higher, seen)

    def _follow_probe(self, probe: Probe, seen: Sample) -> None:
        if self._state == "queued" and seen.latency > self._bound:
            self._probe, self._failed_probes = None, self._failed_probes + 1
            self._begin_cut(seen, probe.rate)
        elif seen.at - probe.at < STEP:
            return
        elif seen.delivered < (1 + MARGIN) / 2 * self.rate or self._state != "saturated":
            self._probe, self._failed_probes = None, self._failed_probes + 1
            self._set(max(probe.rate, min(self.rate, MARGIN * seen.delivered)), seen)
        elif self.rate in (1, HIGHEST):
            self._probe, self._failed_probes, self._since = None, 0, seen.at
        else:
            self._step_up(seen, min(1, 2 * probe.step), probe.rate)
