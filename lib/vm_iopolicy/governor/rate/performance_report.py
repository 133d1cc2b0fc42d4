"""Reports how a disk compares with its model and whether shares are being met."""

from __future__ import annotations

import math
from collections import deque
from statistics import median
from typing import Any

from vm_iopolicy.governor.rate.base_limit import USUAL_PART
from vm_iopolicy.governor.rate.competition import Competition
from vm_iopolicy.governor.rate.controller import RateController
from vm_iopolicy.governor.rate.disk_meter import DiskSample

# With this many slow requests in it, a disk is taken to be working at its full speed.
FULL_DEPTH = 12
# A model is wrong when most of the recent measurements differ from it by this factor.
WRONG_FACTOR, MEASUREMENTS = 5, 20
# For how many seconds the last measured speed counts, and a wrong model is reported.
SPEED_LIFETIME, WRONG_MODEL_LIFETIME = 60, 3600
# A guest's share is unmet if, in UNMET_PART of the last UNMET_SAMPLES samples, the guest waited and
# no limit helped it.
UNMET_SAMPLES, UNMET_PART = 20, 0.75


class PerformanceReport:
    def __init__(self, controller: RateController, is_adaptive: bool) -> None:
        self._controller, self._is_adaptive = controller, is_adaptive
        self._speeds: deque[float] = deque(maxlen=MEASUREMENTS)
        self._measured_at = -math.inf
        self._behind: deque[frozenset[str]] = deque(maxlen=UNMET_SAMPLES)
        self._latency = 0.0

    def observe(self, sample: DiskSample, competition: Competition) -> None:
        target, limit = self._controller.target, self._controller.limit
        is_effective = limit is not None and limit.is_effective
        is_full = sample.depth >= FULL_DEPTH and target.is_missed(sample)
        if limit and is_effective:
            self._note_speed(limit.capacity, sample.at)
        elif is_full or sample.speed > 1:
            # A disk can show that it is faster than its model without being saturated.
            self._note_speed(sample.speed, sample.at)
        is_unmet = target.is_missed_for_somebody(sample, competition) and not is_effective
        self._behind.append(competition.cgroups_behind if is_unmet else frozenset())
        self._latency = sample.latency if is_unmet else self._latency

    def report(self, now: float) -> dict[str, Any]:
        """Return the disk's entry in the governor's report.

        rate: what guests can count on, in percent of the model's speed.
        wrong_model: the disk's speed as a multiple of the model's, if the two are far apart.
        behind: the cgroups whose shares are unmet.
        latency: the mean latency in microseconds, if a configured target is unmet.
        """
        age = now - self._measured_at
        speed = median(list(self._speeds)[-3:]) * USUAL_PART if age < SPEED_LIFETIME else 1
        behind = [
            cgroup
            for cgroup in sorted(frozenset().union(*self._behind))
            if sum(cgroup in each for each in self._behind) >= UNMET_PART * UNMET_SAMPLES
        ]
        is_missed = behind and self._latency > (self._controller.target.latency or math.inf)
        return {
            "rate": max(1, round(100 * (speed if self._is_adaptive else min(1, speed)))),
            "wrong_model": self._wrong_speed() if age < WRONG_MODEL_LIFETIME else None,
            "behind": behind,
            "latency": round(self._latency * 1e6) if is_missed else None,
        }

    def _note_speed(self, speed: float, at: float) -> None:
        if speed:
            self._speeds.append(speed)
            self._measured_at = at

    def _wrong_speed(self) -> float | None:
        if len(self._speeds) < MEASUREMENTS:
            return None
        speed = median(self._speeds)
        return None if 1 / WRONG_FACTOR < speed < WRONG_FACTOR else float(f"{speed:.2g}")
