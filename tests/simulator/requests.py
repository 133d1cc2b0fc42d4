"""Simulates single requests, from jobs through iocost to one of the lab's modelled devices.

iocost is simplified to a fair queue that runs at the limit.
"""

import math
import random
from collections import deque
from typing import NamedTuple

from tests.devices.clock import Clock, Request
from tests.devices.models import KIB, MIB, MODELS
from tests.simulator.kernel import Kernel, price

PERIOD = 0.104
# The lab's emulator keeps this many requests in a device, and the rest wait in order.
DEVICE_DEPTH = 16
# The time that a request spends in the emulated host.
OVERHEAD = 0.001
# While iocost lends one job's share to the others, it lets more through than its rate.
LENDING_EXCESS = 1.04
SEQUENTIAL_SEEK = 16 * MIB


def model_of(read, write, bandwidth, sequential=None):
    rates = {"rrandiops": read, "wrandiops": write, "rbps": bandwidth, "wbps": bandwidth}
    return rates | {"rseqiops": sequential or read, "wseqiops": sequential or write}


# These are about the rates that `calibrate` measures in the lab.
CALIBRATED = {
    "spindle": model_of(141, 141, 150 * MIB, 1800),
    "ssd": model_of(343, 185, 60 * MIB),
    "raid": model_of(234, 234, 1500 * MIB, 4500),
    "cloud": model_of(115, 115, 115 * MIB, 346),
}


class Result(NamedTuple):
    speeds: list[float]  # The speed of each job, in blocks of 4 KiB a second.
    p99: list[float]

    @property
    def total(self):
        return sum(self.speeds)

    def error(self, weights):
        """Return the largest difference between a share and the ideal one, in percentage points."""
        pairs = zip(self.speeds, weights, strict=True)
        return 100 * max(abs(s / self.total - w / sum(weights)) for s, w in pairs)


class Job:
    def __init__(self, name, weight, start):
        self.name, self.weight, self.start = name, weight, start
        self.workload, self.depth = "random", 0
        self.outstanding = 0
        self.waiting = deque()
        self.position, self.cursor, self.virtual_time = start, 0, 0.0
        self.moved, self.latencies = 0, []


class Host:
    def __init__(self, device, weights, managed=True, model_error=1.0, seed=0, **kernel):
        self.clock = Clock()
        self.device = MODELS[device](self.clock)
        self._part = self.device.size // len(weights) // MIB * MIB
        self.jobs = [Job(f"job{n}", weight, n * self._part) for n, weight in enumerate(weights)]
        model = {key: rate * model_error for key, rate in CALIBRATED[device].items()}
        self.kernel = Kernel(model, {job.name: job.weight for job in self.jobs}, **kernel)
        self._random = random.Random(seed)
        self._scheduler, self._in_device = deque(), 0
        self._next_issue, self._virtual_time, self._is_timer_set = 0.0, 0.0, False
        self._is_frozen = False
        self._every(PERIOD, self.kernel.end_period)
        if managed:
            self._every(1, self._control)

    def work(self, workloads, depths):
        """Each argument has a value for each job, or one for all. A depth of 0 stops a job."""
        for number, job in enumerate(self.jobs):
            job.workload = workloads if isinstance(workloads, str) else workloads[number]
            job.depth = depths if isinstance(depths, int) else depths[number]
            self._refill(job)

    def run(self, seconds):
        for job in self.jobs:
            job.moved, job.latencies = 0, []
        self.clock.run_until(self.clock.now + seconds)
        p99 = [sorted(j.latencies or [0])[len(j.latencies) * 99 // 100] for j in self.jobs]
        return Result([job.moved / (4 * KIB) / seconds for job in self.jobs], p99)

    def _every(self, seconds, action):
        self.clock.after(seconds, lambda: (action(), self._every(seconds, action)))

    def _control(self):
        # A write to io.cost.model holds new requests until the disk's queue is empty.
        if self.kernel.control(self.clock.now):
            self._is_frozen = self.kernel.in_flight > 0

    def _refill(self, job):
        while job.outstanding < job.depth:
            job.outstanding += 1
            if not job.waiting:
                job.virtual_time = max(job.virtual_time, self._virtual_time)
            job.waiting.append((self.clock.now, *self._next_request(job)))
        self._issue()

    def _next_request(self, job):
        if job.workload == "stream":
            job.position += MIB
            return "read", job.position, MIB
        kinds = {"random": ["read"], "mixed": ["read", "write"], "flush": ["write", "flush"]}
        offset = job.start + self._random.randrange(0, self._part, 4 * KIB)
        return self._random.choice(kinds.get(job.workload, [job.workload])), offset, 4 * KIB

    def _issue(self):
        while not self._is_frozen and (ready := [job for job in self.jobs if job.waiting]):
            free = [job for job in ready if job.waiting[0][1] in ("flush", "discard")]
            if self.kernel.limit and not free and self._next_issue > self.clock.now:
                if not self._is_timer_set:
                    self._is_timer_set = True
                    self.clock.after(self._next_issue - self.clock.now + 1e-9, self._on_timer)
                return
            self._admit(min(free or ready, key=lambda job: job.virtual_time))

    def _on_timer(self):
        self._is_timer_set = False
        self._issue()

    def _admit(self, job):
        born, kind, offset, size = job.waiting.popleft()
        cost = price(self.kernel.model, kind, size, abs(offset - job.cursor) < SEQUENTIAL_SEEK)
        if cost:
            job.cursor = offset + size
            self._virtual_time = job.virtual_time
            job.virtual_time += cost / job.weight
            # Budget that goes unused is kept for about a period.
            self._next_issue = max(self._next_issue, self.clock.now - PERIOD)
            is_lending = any(each.depth and not each.waiting for each in self.jobs if each != job)
            rate = (self.kernel.limit or math.inf) * (LENDING_EXCESS if is_lending else 1)
            self._next_issue += cost / rate
            self.kernel.charge(job.name, 1, cost)
        self.kernel.in_flight += 1
        issued = self.clock.now

        def complete():
            self.kernel.in_flight -= 1
            self._is_frozen &= self.kernel.in_flight > 0
            self.kernel.complete(kind, 1, size, self.clock.now - issued)
            job.outstanding -= 1
            job.moved += size if cost else 0
            job.latencies.append(self.clock.now - born)
            self._refill(job)

        def leave_device():
            self._in_device -= 1
            self._dispatch()
            self.clock.after(OVERHEAD, complete)

        self._scheduler.append(Request(kind, offset, size, leave_device))
        self._dispatch()

    def _dispatch(self):
        while self._scheduler and self._in_device < DEVICE_DEPTH:
            self._in_device += 1
            self.device.submit(self._scheduler.popleft())
