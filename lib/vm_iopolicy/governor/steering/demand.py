"""Estimates how much a consumer would use if the others left it room.

No counter shows that. A consumer whose requests wait in the storage is assumed to want more. If
making room for it then costs throughput and gains it nothing, it wants only what it has.
"""

from __future__ import annotations

import math
from statistics import fmean
from typing import NamedTuple

# A consumer is short of its share below this much of it.
SHORT = 0.88
# Room was made in vain if the datastore lost more than LOST of its throughput, and the consumer
# gained less than GAINED of that, each as a fraction of what it had, on average over PERIODS.
LOST, GAINED, PERIODS = 0.1, 0.5, 3
# The loss must be larger by this many times the noise of the counts.
NOISES = 1.5
# One period is enough if the consumer's use and the latency both stayed the same within STEADY.
# Below a use of COUNTABLE, two counts are too often the same by chance.
STEADY, COUNTABLE = 0.03, 50
# It is also enough if the consumer's use stayed about the same while the latency fell to this much.
EASED = 0.4
# What happens more than this many seconds later has another cause.
PATIENCE = 20.0
# A use that differs by this factor belongs to another load.
CHANGED = 1.3
# A demand that was found is trusted for this many seconds, and twice as long each further time.
FIRST_TRUST, LONGEST_TRUST = 30.0, 480.0


class Sample(NamedTuple):
    used: float  # By the consumer.
    delivered: float  # By the datastore, to all consumers.
    latency: float | None
    has_held: bool  # Whether any consumer was held. If none was, no room was made.


class InVain(NamedTuple):
    delivered_before: float
    loss: float  # The fraction of that which was lost.
    latency: float  # While room was made.


class Demand:
    def __init__(self) -> None:
        self.found = math.inf
        self._found_until = 0.0
        self._trust = FIRST_TRUST
        self._before: Sample | None = None
        self._expected_until = 0.0
        self._since: list[Sample] = []

    def expect_gain(self, now: float, sample: Sample, allowed: float) -> None:
        """Note what the consumer has, if room is about to be made for it."""
        if sample.used >= SHORT * allowed or self.found < math.inf:
            self._before = None
        elif not self._before:
            self._before, self._expected_until = sample, now + PATIENCE
            self._since = []

    def judge(self, now: float, sample: Sample, noise: float) -> InVain | None:
        """Say whether the room that was made for the consumer has turned out to be in vain."""
        if sample.used > CHANGED * self.found + 1:
            self.found, self._trust = math.inf, FIRST_TRUST
        elif now >= self._found_until:
            self.found = math.inf
        before = self._before
        if not before:
            return None
        if now > self._expected_until or not 1 / CHANGED < sample.used / before.used < CHANGED:
            self._before = None
        elif sample.has_held:
            self._since.append(sample)
            if found := _in_vain(before, self._since, noise):
                self.found, self._found_until = max(sample.used, before.used), now + self._trust
                self._before, self._trust = None, min(LONGEST_TRUST, 2 * self._trust)
                return found
        return None


def _in_vain(before: Sample, since: list[Sample], noise: float) -> InVain | None:
    last = since[-1]
    ratio = last.latency / before.latency if last.latency and before.latency else math.inf
    is_steady = max(abs(ratio - 1), abs(last.used / before.used - 1)) < STEADY
    needed = 1 if ratio < EASED or (is_steady and last.used >= COUNTABLE) else PERIODS
    recent = since[-needed:]
    gain = fmean(each.used for each in recent) / before.used - 1
    loss = 1 - fmean(each.delivered for each in recent) / before.delivered
    is_lost = len(since) >= needed and loss > LOST + NOISES * noise and gain < GAINED * loss
    if ratio < EASED or is_lost:
        return InVain(before.delivered, loss, fmean(each.latency or 0 for each in recent))
    return None
