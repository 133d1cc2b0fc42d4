"""Estimates how much a consumer would use if the others left it room.

No counter shows that. A consumer whose requests wait in the storage is assumed to want more. If
making room for it then costs throughput and gains it nothing, it wants only what it has.
"""

from __future__ import annotations

import math
from typing import NamedTuple

# A consumer is short of its share below this much of it.
SHORT = 0.88
# Room was made in vain if the datastore lost more than LOST of its throughput, and the consumer
# gained less than GAINED of that, each as a fraction of what it had.
LOST, GAINED = 0.15, 0.5
# Counts with this much noise must show that in two periods in a row.
NOISY = 0.04
# It was also in vain if the consumer's use stayed the same, though the latency fell to this much.
EASED = 0.4
# A loss that comes more than this many seconds later has another cause.
PATIENCE = 20.0
# A use that differs by this factor belongs to another load.
CHANGED = 1.3
# A demand that was found is trusted for this many seconds, and twice as long each further time.
FIRST_TRUST, LONGEST_TRUST = 30.0, 480.0


class Sample(NamedTuple):
    used: float  # By the consumer.
    delivered: float  # By the datastore, to all consumers.
    latency: float | None
    has_held: bool  # Whether any consumer was held. If none was, a loss has another cause.


class Demand:
    def __init__(self) -> None:
        self.found = math.inf
        self._found_until = 0.0
        self._trust = FIRST_TRUST
        self._before: Sample | None = None
        self._expected_until = 0.0
        self._has_lost = False

    def expect_gain(self, now: float, sample: Sample, allowed: float) -> None:
        """Note what the consumer has, if room is about to be made for it."""
        if sample.used >= SHORT * allowed or self.found < math.inf:
            self._before = None
        elif not self._before:
            self._before, self._expected_until = sample, now + PATIENCE
            self._has_lost = False

    def judge(self, now: float, sample: Sample, noise: float) -> Sample | None:
        """Return how things were before room was made for the consumer, if that was in vain."""
        if sample.used > CHANGED * self.found + 1:
            self.found, self._trust = math.inf, FIRST_TRUST
        elif now >= self._found_until:
            self.found = math.inf
        before = self._before
        if not before:
            return None
        gain, loss = sample.used / before.used, 1 - sample.delivered / before.delivered
        if now > self._expected_until or not 1 / CHANGED < gain < CHANGED:
            self._before = None
            return None
        had_lost = self._has_lost
        self._has_lost = sample.has_held and loss > LOST + noise and gain - 1 < GAINED * loss
        has_eased = (sample.latency or math.inf) < EASED * (before.latency or 0)
        if (has_eased and sample.has_held) or (self._has_lost and (had_lost or noise < NOISY)):
            self.found, self._found_until = max(sample.used, before.used), now + self._trust
            self._before, self._trust = None, min(LONGEST_TRUST, 2 * self._trust)
            return before
        return None
