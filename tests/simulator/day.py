"""Simulates 200 bursty guests on an NVMe disk, as flows of requests, with and without a limit.

The disk's latency rises smoothly with its load, so that it always delivers a little more with a
longer queue. That is the hard case for a limit.
"""

import heapq
import math
import random
from typing import NamedTuple

from tests.devices.models import KIB, MIB
from tests.simulator.kernel import Kernel, price
from tests.simulator.requests import model_of

GUESTS = 200
WEIGHTS = (50, 100, 100, 200, 400)
HOUR, DAY = 3600, 86400
IDLE_LATENCY, GUEST_OVERHEAD = 80e-6, 30e-6
# The model is somewhat wrong: sustained writes and large requests are slower than it says.
TRUTH = model_of(500_000, 120_000, 3000 * MIB)
MODEL = model_of(480_000, 180_000, 3400 * MIB)
# A change of the limit stops all I/O for this many seconds.
FREEZE = 0.04
REQUESTS = [("read", 4 * KIB)] * 5 + [("write", 4 * KIB)] * 2 + [("read", 64 * KIB)]
BACKUP = ("read", MIB)


class Burst(NamedTuple):
    guest: int
    kind: str
    size: int
    depth: int
    most: float  # The requests a second that the guest makes if nothing slows it.
    work: float  # The disk's time for one request.

    def rate(self, latency):
        return min(self.most, self.depth / (latency + self.work + GUEST_OVERHEAD))


class Minute(NamedTuple):
    """The disk's work in one minute, as fractions of what it can do when healthy."""

    unmanaged: float
    managed: float
    limited: float  # The fraction of the time during which there was a limit.

    @property
    def kept(self):
        return 100 * self.managed / self.unmanaged if self.unmanaged else 100


class Day:
    def __init__(self, seed, start=0):
        self._random = random.Random(seed)
        self._weights = {str(n): self._random.choice(WEIGHTS) for n in range(GUESTS)}
        self.kernel = Kernel(MODEL, self._weights)
        self._now = start
        self._bursts = {}
        self._speed, self._latency = 1.0, IDLE_LATENCY
        # An event starts or ends the burst of the guest with that number, or for -1 a slow period.
        self._events = [(start + self._pause(), guest) for guest in range(GUESTS)]
        self._events.append((start + self._random.expovariate(1 / 900), -1))
        heapq.heapify(self._events)
        self._solve()

    def hold_steady(self, weights, depth):
        """Replace the day's load by guests that read without a pause. `weights` are by guest."""
        self._events = [(math.inf, -1)]
        for guest, weight in weights.items():
            self._weights[str(guest)] = weight
            request = REQUESTS[0]
            self._bursts[guest] = Burst(guest, *request, depth, math.inf, price(TRUTH, *request))
        self._solve()

    def shares(self):
        return [rate / sum(self._rates.values()) for rate in self._rates.values()]

    def minute(self):
        totals = [0.0, 0.0, 0.0]
        for _ in range(60):
            end, is_frozen = self._now + 1, self.kernel.control(self._now)
            if is_frozen:
                self._solve()
            while self._now < end:
                seconds = min(end, self._events[0][0]) - self._now
                totals[0] += seconds * self._unmanaged_work
                # The service leaves the freeze out of its sample.
                totals[1] += self._deliver(seconds) * (1 - FREEZE * is_frozen)
                totals[2] += seconds * bool(self.kernel.limit)
                self._now = min(end, self._events[0][0])
                if self._now < end:
                    self._handle(heapq.heappop(self._events)[1])
            self.kernel.end_period()
        return Minute(*(total / 60 for total in totals))

    def _deliver(self, seconds):
        for burst, rate in self._rates.items():
            count = rate * seconds
            self.kernel.charge(str(burst.guest), count, count * price(MODEL, *burst[1:3]))
            waited = count * (self._latency + burst.work)
            self.kernel.complete(burst.kind, count, count * burst.size, waited)
        return seconds * _work(self._rates)

    def _handle(self, guest):
        if guest < 0:
            self._speed = 1.0 if self._speed < 1 else self._random.uniform(0.2, 0.7)
            lasts = self._random.expovariate(1 / (20 if self._speed < 1 else 900))
        elif self._bursts.pop(guest, None):
            lasts = self._pause()
        else:
            self._bursts[guest], lasts = self._burst(guest)
        heapq.heappush(self._events, (self._now + lasts, guest))
        self._solve()

    def _pause(self):
        """Guests rest ten times as long at midnight as at noon."""
        night = (1 + math.cos(2 * math.pi * self._now / DAY)) / 2
        return self._random.expovariate(1 / (200 + 1800 * night))

    def _burst(self, guest):
        draw = self._random
        if HOUR < self._now % DAY < 3 * HOUR and draw.random() < 0.1:
            return Burst(guest, *BACKUP, 4, math.inf, price(TRUTH, *BACKUP)), draw.uniform(60, 300)
        request = draw.choice(REQUESTS)
        most = draw.choice((math.inf, draw.uniform(500, 50_000)))
        burst = Burst(guest, *request, draw.choice((1, 4, 32, 128)), most, price(TRUTH, *request))
        return burst, draw.lognormvariate(math.log(5), 1.2)

    def _solve(self):
        """Find each guest's rate, with and without the limit, and the disk's latency."""
        bursts = list(self._bursts.values())

        def free(latency):
            return {burst: burst.rate(latency) for burst in bursts}

        def limited(latency):
            return self._limited(free(latency)) if self.kernel.limit else free(latency)

        self._unmanaged_work = _work(free(self._balance(free)))
        self._latency = self._balance(limited)
        self._rates = limited(self._latency)

    def _balance(self, rates_at):
        """Return the latency at which the disk delivers what the guests ask for.

        Under a limit there can be two. A queue grows or shrinks until it meets the nearest.
        """
        idle = IDLE_LATENCY / self._speed

        def grows(latency):
            delivers = self._speed * math.sqrt(max(0, 1 - (idle / latency) ** 2))
            return latency <= idle or _work(rates_at(latency)) > delivers

        low = high = self._latency
        while grows(high):
            low, high = high, 1.3 * high
        while not grows(low):
            low, high = low / 1.3, low
        for _ in range(10):
            middle = (low + high) / 2
            low, high = (middle, high) if grows(middle) else (low, middle)
        return high

    def _limited(self, wanted):
        """Divide the limit by weight. What one guest leaves unused goes to the others."""
        prices = {burst: price(MODEL, *burst[1:3]) for burst in wanted}
        weights = {burst: self._weights[str(burst.guest)] for burst in wanted}
        left, weight, rates = self.kernel.limit, sum(weights.values()), {}
        for burst in sorted(wanted, key=lambda b: wanted[b] * prices[b] / weights[b]):
            rates[burst] = min(wanted[burst], left * weights[burst] / weight / prices[burst])
            left -= rates[burst] * prices[burst]
            weight -= weights[burst]
        return rates


def _work(rates):
    return sum(rate * burst.work for burst, rate in rates.items())
