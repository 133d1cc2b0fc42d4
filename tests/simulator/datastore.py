"""Guests on hosts that share one storage system, request by request, under steering."""

import math
import random
from collections import deque

from tests.devices.clock import Clock, Request
from tests.devices.models import KIB, MIB, MODELS, Device
from vm_iopolicy.governor.dither import Dither
from vm_iopolicy.governor.steering.controller import Controller
from vm_iopolicy.governor.steering.controller_types import Consumer, Observation, Rate


class TokenBucket(Device):
    """Answers at once below its rate, and queues in order of arrival above it."""

    def __init__(self, clock, iops=100, bps=math.inf, base=0.002, burst=0.1):
        super().__init__(clock)
        self._rate, self._base, self._burst, self._free_at = Rate(iops, bps), base, burst, 0.0

    def submit(self, request):
        now = self.clock.now
        wait = max(0, self._free_at - now - self._burst)
        seconds = max(1 / self._rate.iops, request.size / self._rate.bps)
        self._free_at = max(now, self._free_at) + seconds * self.slowdown
        self.clock.after(wait + self._base, request.done)


class Stalls:
    """Holds answers up now and then, as the lab's busy machine does."""

    def __init__(self, clock, chance, longest):
        self.clock, self._chance, self._longest, self._stall = clock, chance, longest, (0.0, 0.0)

    def answer(self, done):
        now = self.clock.now
        while self._stall[1] < now:
            start = self._stall[1] + self._chance.expovariate(1.5)
            self._stall = start, start + self._chance.uniform(0.05, self._longest)
        self.clock.after(self._stall[1] - now if now >= self._stall[0] else 0, done)


class StallingBucket(TokenBucket):
    def __init__(self, clock, chance):
        super().__init__(clock, iops=55, burst=0.5)
        self._stalls = Stalls(clock, chance, longest=0.6)

    def submit(self, request):
        super().submit(request._replace(done=lambda: self._stalls.answer(request.done)))


class FileServer(Device):
    """Makes every second request a stable write, which also waits for a write of the inode.

    The writes that wait at the same time share that one, so the server needs a queue for its full
    speed. It has one slow spindle, and it pauses now and then.
    """

    size = 256 * MIB

    def __init__(self, clock, chance):
        super().__init__(clock)
        self._disk, self._chance, self._waiting = MODELS["spindle"](clock), chance, []
        self._disk.slowdown = 10
        self._stalls = Stalls(clock, chance, longest=0.4)

    def submit(self, request):
        def answer():
            self._stalls.answer(request.done)

        then = answer if self._chance.random() < 0.5 else lambda: self._write_inode(answer)
        self._disk.submit(request._replace(offset=4 * request.offset, done=then))

    def _write_inode(self, done):
        self._waiting.append(done)
        if len(self._waiting) == 1:
            self._disk.submit(Request("write", 0, 4 * KIB, self._answer_waiting))

    def _answer_waiting(self):
        waiting, self._waiting = self._waiting, []
        for done in waiting:
            done()


def like_the_lab(guests, path="nfs", seed=1, device="bucket", **options):
    """Return a simulation whose counts are as noisy as those of real guests in the lab."""
    for guest in guests:
        guest.batch = 1 if guest.pace else max(1, guest.depth // 2)

    def slow_device(clock):
        if device == "bucket":
            return StallingBucket(clock, random.Random(seed))
        if device == "server":
            return FileServer(clock, random.Random(seed))
        model = MODELS[device](clock)
        model.slowdown = 3
        return model

    simulation = Simulation(guests, slow_device, path, seed, **options)
    simulation.stale = 0 if path == "block" else 0.3
    return simulation


DEVICES = MODELS | {
    "bucket": TokenBucket,
    "uncongested": lambda clock: TokenBucket(clock, iops=1e6, base=0.05),
}


class QemuThrottle:
    """A leaky bucket that holds a tenth of a second, and that each change empties."""

    def __init__(self, cap, now):
        self._cap, self._empty_at = cap._replace(iops=round(cap.iops, 0)), now

    def admit(self, size, now):
        """Count the request and return zero, or return how long it has to wait."""
        wait = self._empty_at - now - 0.1
        if wait > 1e-9:
            return wait
        self._empty_at = max(now, self._empty_at) + max(1 / self._cap.iops, size / self._cap.bps)
        return 0


class IoMax(QemuThrottle):
    """Lets requests through at the start of each tenth of a second. A change costs one request."""

    def __init__(self, cap, now):
        self._cap, self._start = cap, now
        self._spent_until = now + 1 / cap.iops

    def admit(self, size, now):
        slice_start = self._start + math.floor((now - self._start) * 10 + 1e-6) / 10
        seconds = max(1 / self._cap.iops, size / self._cap.bps)
        if max(slice_start, self._spent_until) + min(0.1, seconds) > slice_start + 0.1 + 1e-9:
            return slice_start + 0.1 - now
        self._spent_until = max(slice_start, self._spent_until) + seconds
        return 0


class Guest:
    """Keeps `depth` requests in flight, or as many of them as `pace` requests a second need."""

    def __init__(self, weight=100, depth=8, size=4 * KIB, pace=None, host=0, **policy):
        self.weight, self.depth, self.size, self.pace = weight, depth, size, pace
        self.host = host  # None is a machine that nobody manages.
        self.policy = policy
        self.batch = 1  # It sends more only when it can send this many.
        self.think = 0  # The seconds that it needs before each request.
        self.cap = self.throttle = None
        self.history = []  # Its requests in each second.
        self.in_flight = self.completed = 0
        self.time_in_storage = self.time_in_all = self.next_at = 0.0
        self.throttled, self.timer = deque(), None


class Simulation:
    """`path` says who caps and who sees latency, as on NFS, on NBD, or on a block device."""

    def __init__(self, guests, device="bucket", path="nfs", seed=1, steered=True, **stated):
        self.guests, self.path, self.steered, self.stated = guests, path, steered, stated
        self.clock, self.random = Clock(), random.Random(seed)
        self.device = DEVICES.get(device, device)(self.clock)
        self.writes, self.reports, self.latencies = 0, {}, []
        # How often a guest's counters are late, so that its last rates are repeated.
        self.stale = 0
        self.network = {}  # The seconds that a host's network adds to each request.
        self.starts = {}  # When a host begins to steer, if not at once.
        self._counted, self._consumers = {}, {}
        for host in sorted({guest.host for guest in guests} - {None}):
            self._cycle_later(host, Controller(), Dither(), 1 + self.random.random())

    def run(self, seconds):
        for _ in range(seconds):
            before = [(guest.completed, guest.time_in_storage) for guest in self.guests]
            for guest in self.guests:
                self._issue(guest)
            self.clock.run_until(self.clock.now + 1)
            time = 0
            for guest, (completed, in_storage) in zip(self.guests, before, strict=True):
                guest.history.append(guest.completed - completed)
                time += guest.time_in_storage - in_storage
            self.latencies.append(time / max(1, sum(guest.history[-1] for guest in self.guests)))
        return self

    def rates(self, seconds):
        """Run on, and return each guest's requests a second in that time."""
        self.run(seconds)
        return [sum(guest.history[-seconds:]) / seconds for guest in self.guests]

    def _issue(self, guest):
        if guest.in_flight + guest.batch > guest.depth:
            return
        while guest.in_flight < guest.depth:
            guest.in_flight += 1
            if guest.pace:
                guest.next_at = max(self.clock.now, guest.next_at + 1 / guest.pace)
                self.clock.after(guest.next_at - self.clock.now, lambda: self._arrive(guest))
            elif guest.think:
                self.clock.after(guest.think, lambda: self._arrive(guest))
            else:
                self._arrive(guest)

    def _arrive(self, guest):
        guest.throttled.append(self.clock.now)
        if not guest.timer:
            self._release(guest)

    def _release(self, guest):
        guest.timer = None
        while guest.throttled:
            if wait := guest.throttle and guest.throttle.admit(guest.size, self.clock.now):
                timer = guest.timer = object()
                self.clock.after(wait, lambda t=timer: guest.timer is t and self._release(guest))
                return
            self._submit(guest, guest.throttled.popleft())

    def _submit(self, guest, issued):
        submitted = self.clock.now

        def done():
            guest.in_flight -= 1
            guest.completed += 1
            guest.time_in_storage += self.clock.now - submitted
            guest.time_in_all += self.clock.now - issued
            self._issue(guest)

        def answer():
            self.clock.after(self.network[guest.host], done)

        offset = int(self.random.random() * self.device.size / 4) // guest.size * guest.size
        then = answer if guest.host in self.network else done
        self.device.submit(Request("read", offset, guest.size, then))

    def _cycle_later(self, host, controller, dither, seconds):
        self.clock.after(seconds, lambda: self._cycle(host, controller, dither, seconds))

    def _cycle(self, host, controller, dither, seconds):
        guests = {str(n): guest for n, guest in enumerate(self.guests) if guest.host == host}
        consumers, requests, time = {}, 0, 0.0
        for name, guest in guests.items():
            count, in_storage, _, _ = self._since_last((name, "kernel"), guest)
            requests, time = requests + count, time + in_storage
            is_late = self.stale and name in self._consumers and self.random.random() < self.stale
            if not is_late:
                count, _, in_all, elapsed = self._since_last((name, "guest"), guest)
                self._consumers[name] = Consumer(
                    Rate(count / elapsed, count * guest.size / elapsed),
                    guest.weight,
                    in_all / count if count and self.path != "block" else None,
                    **guest.policy,
                )
            consumers[name] = self._consumers[name]
        if self.clock.now < self.starts.get(host, 0):
            consumers = {}
        latency = time / requests if requests and self.path != "nbd" else None
        kernel_iops = requests / seconds if latency else 0
        caps, self.reports[host] = controller.step(
            Observation(seconds, consumers, latency, kernel_iops=kernel_iops, **self.stated)
        )
        if self.path == "block":
            for name in caps:
                if guests[name].cap:
                    dither.make_up(name, guests[name].cap.iops - consumers[name].used.iops)
            rounded = dither.round({name: cap.iops for name, cap in caps.items()}, set(caps), 10)
            caps = {name: cap._replace(iops=rounded[name]) for name, cap in caps.items()}
        for name, guest in guests.items():
            self._write(guest, (self.steered and caps.get(name)) or guest.policy.get("limit"))
        self._cycle_later(host, controller, dither, self.random.uniform(1, 1.02))

    def _since_last(self, key, guest):
        now = guest.completed, guest.time_in_storage, guest.time_in_all, self.clock.now
        before, self._counted[key] = self._counted.get(key, (0, 0, 0, 0)), now
        return [a - b for a, b in zip(now, before, strict=True)]

    def _write(self, guest, cap):
        if cap != guest.cap:
            self.writes += 1
            kind = IoMax if self.path == "block" else QemuThrottle
            guest.cap, guest.throttle = cap, cap and kind(cap, self.clock.now)
            self._release(guest)
