"""A disk behind iocost as a fluid, in a closed loop with a Pacer. Rates are requests a second."""

import random
from typing import NamedTuple

from vm_iopolicy.governor import gauges
from vm_iopolicy.governor.pacer import Pacer, Sample

ROUND, TICKS = 2, 10
TICK = ROUND / TICKS


class Round(NamedTuple):
    rate: float  # The pacer's, after this round.
    served: float  # To the guests.
    backlog: float  # The mean number that wait in the disk.


class Disk:
    def __init__(self, model=96, speed=100, service=0.01, target=0.104, in_flight=40, seed=0):
        self.model, self.speed, self.service, self.target = model, speed, service, target
        self.in_flight = in_flight
        self.demand = float("inf")
        self.unseen = 0  # Requests in flight that iocost knows nothing of.
        self.size = 4096
        self.is_random = True  # Otherwise the disk's own counters cannot correct iocost's.
        self.pacer = Pacer(target, 0.1)
        self._chance = random.Random(seed)
        self._now, self._vrate, self._backlog = 0, 1.0, 0.0
        self._stalled = []  # For each of the next ticks.

    def stall(self, after, seconds):
        self._stalled = [False] * round(after / TICK) + [True] * round(seconds / TICK)

    def run(self, seconds):
        return [self._round() for _ in range(seconds // ROUND)]

    def _round(self):
        ticks = [self._tick() for _ in range(TICKS)]
        served, done, depth, backlog = (sum(each) / TICKS for each in zip(*ticks, strict=True))
        self._now += ROUND
        # iocost adds up its charges once a period.
        blur = 2 * self.target / ROUND
        charged = served / self.model * self._chance.uniform(1 - blur, 1 + blur)
        most = done / self.model * (1 if self.is_random else 3)
        delivered = gauges.delivered(charged, most / 100, most)
        latency = done and depth / done * self._chance.uniform(0.97, 1.03)
        self.pacer.observe(Sample(self._now, delivered, charged, most, depth, latency, self.size))
        return Round(self.pacer.rate, served, backlog)

    def _tick(self):
        offered = min(self.demand, self._vrate * self.model, self.in_flight / self.service)
        if self.unseen:
            served = min(offered, self.speed * self.in_flight / (self.in_flight + self.unseen))
            done, depth = self.speed, self.unseen * self.speed / (self.speed - served)
        else:
            speed = 0 if self._stalled and self._stalled.pop(0) else self.speed
            served = done = min(speed, offered + self._backlog / TICK)
            room = max(0, self.in_flight - served * self.service)
            self._backlog = min(room, max(0, self._backlog + (offered - served) * TICK))
            depth = self._backlog + served * self.service
        self._steer(is_late=depth > self.target * done)
        return served, done, depth, self._backlog

    def _steer(self, is_late):
        periods, high = TICK / (2 * self.target), self.pacer.rate
        low = 0.9 * high
        if self._vrate > high:
            self._vrate = max(high, self._vrate * 0.96**periods)
        elif self._vrate < low:
            self._vrate = min(low, self._vrate * 1.04**periods)
        else:
            self._vrate = min(high, max(low, self._vrate * (0.98 if is_late else 1.01) ** periods))


def ssd(speed, in_flight, seed):
    return Disk(200_000, speed, 100e-6, 0.025, in_flight, seed)


def served(history):
    return sum(each.served for each in history) / len(history)


def queue_free(history):
    """The part of the time."""
    return sum(each.backlog < 2 for each in history) / len(history)
