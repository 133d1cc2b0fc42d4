"""Estimates how much a datastore can deliver, from counts that may be noisy."""

from __future__ import annotations

import math

from vm_iopolicy.governor.steering.period import Period

# More is divided than was delivered, so that the storage stays busy: MARGIN of the use of the
# waiting consumers. While none waits it is GROWTH of the total, doubled in each further period.
MARGIN, GROWTH, FASTEST_GROWTH = 0.01, 0.03, 0.5
# The estimate is the mean of the periods since the last real change, or of about the last MEMORY.
# Noise of NOISY doubles that number.
MEMORY, NOISY = 3.0, 0.1
# A change is real if two periods in a row differ from the estimate by more than REAL_CHANGE, and by
# more than NOISES times the noise. A single one may be a pause of the host or of the storage.
REAL_CHANGE, NOISES = 0.12, 2.5
NOISE_SMOOTHING = 0.15


class Budget:
    def __init__(self) -> None:
        self.noise = 0.0  # By what fraction a period's throughput usually differs from the mean.
        self._estimate = 0.0
        self._periods = 0.0
        self._last_change = 0.0
        self._growth = GROWTH

    def follow(self, period: Period, waiting: set[str]) -> float:
        """Return the rate to divide."""
        if not self._estimate:
            # Until the noise has been measured, it is assumed to be that of random arrivals.
            self.noise = min(NOISY, 1 / math.sqrt(period.total.iops * period.seconds))
            # The first period counts half, because the load may have begun during it.
            self._estimate, self._periods = period.delivered, 0.5
        elif waiting or (self._growth == GROWTH and period.delivered > self._estimate):
            self._average(period.delivered)
        else:
            # If less was delivered, less was asked for, and the rest is free for the others.
            self._estimate = max(self._estimate, period.delivered)
        if waiting:
            self._growth = GROWTH
            return self._estimate + MARGIN * sum(period.used[name] for name in waiting)
        extra = self._growth * period.delivered
        self._growth = min(FASTEST_GROWTH, 2 * self._growth)
        return self._estimate + extra

    def _average(self, delivered: float) -> None:
        change, real = delivered / self._estimate - 1, max(REAL_CHANGE, NOISES * self.noise)
        if abs(change) > real and change * self._last_change > 0:
            self._estimate, self._periods, self._last_change = delivered, 1, 0
            return
        self._last_change = change if abs(change) > real else 0
        self._periods += 1
        self._estimate *= 1 + change / min(self._periods, MEMORY * (1 + self.noise / NOISY))
        self.noise += NOISE_SMOOTHING * (min(abs(change), real) - self.noise)
