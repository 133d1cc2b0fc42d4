"""Turns the observations of one datastore into caps. docs/steering.md explains the method.

What the datastore delivered, and a little more, is divided by weight. Only consumers that would
exceed their part are capped. The others keep the storage busy, and take up whatever is left.
"""

from __future__ import annotations

import math

from vm_iopolicy.governor.steering.budget import Budget
from vm_iopolicy.governor.steering.cap_choice import CapChoice
from vm_iopolicy.governor.steering.congestion_threshold import Threshold
from vm_iopolicy.governor.steering.controller_types import Decision, Observation, Rate, Report
from vm_iopolicy.governor.steering.demand import Demand, Sample
from vm_iopolicy.governor.steering.latency_level import WAITING_PER_WEIGHT, LatencyLevel
from vm_iopolicy.governor.steering.least_throughput import LeastThroughput
from vm_iopolicy.governor.steering.period import FILLED, REQUEST_BYTES, Period, cost
from vm_iopolicy.governor.steering.shares import Shares
from vm_iopolicy.governor.steering.shortfalls import Shortfalls

# Caps are decided when this many seconds have been observed: after two cycles of about one second.
PERIOD = 1.6
# They are decided at once if the throughput drops below this much, because they may be wasting it.
DROPPED = 0.75
# A consumer waits for congested storage when it has this many requests there on average.
WAITING = 0.75
# A consumer is the only busy one when it has this much of the host's use, and no other wants more.
LONE = 0.9
# A minimum counts as missed when it is missed by more than this fraction.
TOLERANCE = 0.05
# A stated latency counts as missed when the host's consumers have kept TOO_MANY times as many
# requests waiting beyond it as their weights allow, for TOO_LONG seconds.
TOO_MANY, TOO_LONG = 2.0, 30.0
# Storage can pause for a second or two, for example to commit writes. So the caps outlast
# SHORT_PAUSE seconds without observations, and the level that the hosts agreed on LONGEST_PAUSE.
SHORT_PAUSE, LONGEST_PAUSE = 2.5, 10.0


class Controller:
    def __init__(self) -> None:
        self._now = self._seen_at = self._decided_at = 0.0
        self._latency_level = LatencyLevel()
        self._cycles: list[Observation] = []
        self._threshold = Threshold()
        self._shortfalls = Shortfalls()
        self._report = Report()
        self._lapse()

    def step(self, seen: Observation) -> Decision:
        self._now += seen.seconds
        active = [consumer for consumer in seen.consumers.values() if consumer.used.iops]
        if not active or (seen.latency is None and all(c.latency is None for c in active)):
            if self._caps and self._now - self._seen_at < SHORT_PAUSE:
                self._cycles.append(seen)
            else:
                self._lapse()
        else:
            self._seen_at = self._now
            self._cycles.append(seen)
            has_dropped = sum(consumer.used.iops for consumer in active) < self._least_iops
            if has_dropped:
                self._cycles = [seen]
            if has_dropped or sum(cycle.seconds for cycle in self._cycles) >= PERIOD:
                period, self._cycles = Period(self._cycles, self._caps), []
                self._decide(period)
        caps = {
            name: Rate(min(cap, consumer.limit.iops), min(cap * REQUEST_BYTES, consumer.limit.bps))
            for name, cap in self._caps.items()
            if (consumer := seen.consumers.get(name))
        }
        return Decision(caps, self._report)

    @property
    def _caps(self) -> dict[str, float]:
        return self._choice.caps

    def _lapse(self) -> None:
        self._cycles = []
        self._choice = CapChoice()
        self._demands: dict[str, Demand] = {}
        if self._now - self._decided_at > LONGEST_PAUSE:
            self._latency_level = LatencyLevel()
        self._budget = Budget()
        self._least_throughput = LeastThroughput()
        self._least_iops = self._too_slow_for = 0.0
        self._report = Report(threshold=self._report.threshold, capacity=self._report.capacity)

    def _decide(self, period: Period) -> None:
        self._decided_at = self._now
        self._threshold.observe(self._now, period, bool(self._caps))
        regained = self._judge_room(period)
        threshold = period.stated_latency or self._threshold.at(self._now)
        is_slow = (period.latency or 0) > (threshold or 0)
        demands = {name: self._demand(period, name, is_slow) for name in period.used}
        wanting = {name for name, used in period.used.items() if used < FILLED * demands[name]}
        waiting = wanting - period.held
        busiest = max(period.used, key=period.used.__getitem__)
        is_lone = wanting <= {busiest} and period.used[busiest] >= LONE * period.delivered

        self._shortfalls.follow(period, wanting)
        shares = Shares(period, demands, self._shortfalls)
        budget = max(regained, self._budget.follow(period, waiting))
        busy = self._least_throughput.level(self._now, period, demands, budget, self._budget.noise)
        fair = math.inf if is_lone else max(busy, shares.level_for(budget))
        for_latency = self._level_for_latency(period, shares, is_lone)
        allowed = shares.at(min(fair, for_latency))
        # The noise is that of the budget, and does not affect the level for the latency.
        noise = self._budget.noise if fair < for_latency else 0
        keeps_queue_short = self._least_throughput.keeps_queue_short
        self._choice.choose(period, allowed, noise, is_strict=keeps_queue_short)
        if for_latency < math.inf:
            self._choice.make_sum_exact()
        elif not keeps_queue_short:
            self._choice.leave_one_uncapped(wanting - self._least_throughput.shallow)
        dropped = DROPPED - 2 * noise
        self._least_iops = dropped * period.total.iops if self._caps and fair < for_latency else 0
        for name in waiting if self._caps else ():
            before = _sample(period, name)._replace(delivered=min(period.delivered, budget))
            self._demands[name].expect_gain(self._now, before, allowed[name])

        is_congested = bool(self._caps) or (is_slow and threshold is not None)
        is_too_slow = not is_lone and _keeps_too_many_waiting(period)
        self._too_slow_for = self._too_slow_for + period.seconds if is_too_slow else 0
        self._report = Report(
            is_congested,
            period.latency,
            threshold,
            period.total if is_congested else self._report.capacity,
            frozenset(name for name in waiting if _misses_minimum(period, name)),
            self._too_slow_for >= TOO_LONG,
        )

    def _judge_room(self, period: Period) -> float:
        """Return the throughput to go back to if room was made in vain, and otherwise zero."""
        self._demands = {name: self._demands.get(name) or Demand() for name in period.used}
        regained = 0.0
        for name, demand in self._demands.items():
            if vain := demand.judge(self._now, _sample(period, name), self._budget.noise):
                regained = max(regained, vain.delivered_before)
                if self._threshold.is_harmless(self._now, vain.latency, vain.loss):
                    # The storage has no queue, so there is nothing to divide.
                    regained = math.inf
        return regained

    def _demand(self, period: Period, name: str, is_slow: bool) -> float:
        used, limit = period.used[name], period.limits[name]
        if name in period.held:
            return max(used, limit)
        if not is_slow or period.depth(name) < WAITING:
            return used
        # The assumption that it wants more may be wrong, so it gets room a step at a time.
        step = max(used, period.delivered / len(period.used))
        return min(limit, used + step, max(used, self._demands[name].found))

    def _level_for_latency(self, period: Period, shares: Shares, is_lone: bool) -> float:
        if not period.stated_latency:
            self._latency_level = LatencyLevel()
            return math.inf
        present = shares.level_for(FILLED * period.delivered)
        return self._latency_level.follow(period, present, is_lone)


def _sample(period: Period, name: str) -> Sample:
    return Sample(period.used[name], period.delivered, period.latency, bool(period.held))


def _keeps_too_many_waiting(period: Period) -> bool:
    consumers = period.consumers.values()
    weight = sum(max(each.weight, each.tenant.weight if each.tenant else 0) for each in consumers)
    return period.delay * period.delivered > TOO_MANY * WAITING_PER_WEIGHT * weight


def _misses_minimum(period: Period, name: str) -> bool:
    return period.used[name] < (1 - TOLERANCE) * cost(period.consumers[name].minimum)
