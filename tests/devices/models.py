"""Models how long four kinds of device need for their requests. The data is stored elsewhere.

An emulated host can submit about a thousand requests a second, so the SSD and the cloud volume
are slower than real ones, and the caches are smaller. The spindle is as fast as a real one.
"""

import math
from collections import OrderedDict, deque

from tests.devices.clock import Request, after_all

KIB, MIB, GIB, TIB = (1 << bits for bits in (10, 20, 30, 40))


class Device:
    size = TIB

    def __init__(self, clock):
        self.clock = clock
        self.slowdown = 1.0  # Everything takes this many times as long.

    def submit(self, request):
        raise NotImplementedError

    def _after(self, seconds, action):
        self.clock.after(seconds * self.slowdown, action)


class Spindle(Device):
    """A 7,200 rpm disk. It serves first the request that it can reach soonest."""

    size = 4 * TIB
    ROTATION = 60 / 7200
    TRACK = 1280 * KIB
    SETTLE, FULL_STROKE = 0.001, 0.015
    READ_AHEAD = 256 * KIB
    # A request that has waited this long is served next, wherever it is.
    OVERDUE = 0.5

    def __init__(self, clock):
        super().__init__(clock)
        self._queue = []
        self._head = 0
        self._is_busy = False

    def submit(self, request):
        self._queue.append((self.clock.now, request))
        if not self._is_busy:
            self._serve()

    def _serve(self):
        self._is_busy = bool(self._queue)
        if not self._queue:
            return
        chosen = self._queue[0]
        if self.clock.now - chosen[0] < self.OVERDUE * self.slowdown:
            chosen = min(self._queue, key=lambda each: self._time_to_reach(each[1]))
        self._queue.remove(chosen)
        request = chosen[1]
        seconds = self._time_to_reach(request)
        if request.kind in ("read", "write"):
            seconds += request.size / self.TRACK * self.ROTATION
            self._head = request.offset + request.size
        self._after(seconds, lambda: (request.done(), self._serve()))

    def _time_to_reach(self, request):
        if request.kind in ("flush", "discard"):
            return self.ROTATION
        distance = request.offset - self._head
        if 0 <= distance < self.READ_AHEAD:
            return distance / self.TRACK * self.ROTATION
        seek = self.SETTLE + self.FULL_STROKE * math.sqrt(abs(distance) / self.size)
        arrival = (self.clock.now / self.slowdown + seek) / self.ROTATION
        return seek + (request.offset / self.TRACK - arrival) % 1 * self.ROTATION


class Ssd(Device):
    """Parallel dies behind a write buffer. A die stops to collect garbage after many writes."""

    DIES, STRIPE = 4, 256 * KIB
    READ, PROGRAM, DISCARD = 0.010, 0.020, 0.030
    DIE_BANDWIDTH = 32 * MIB
    BUFFER_SLOTS, BUFFER_TIME = 256, 0.0005
    WRITES_PER_PAUSE, PAUSE = 150, 0.120

    def __init__(self, clock):
        super().__init__(clock)
        # Each die takes turns between the host's commands and writes from the buffer.
        self._queues = [(deque(), deque()) for _ in range(self.DIES)]
        self._busy = set()
        self._programmed = [0] * self.DIES
        self._free_slots = self.BUFFER_SLOTS
        self._unbuffered = deque()
        self._next_die = 0

    def submit(self, request):
        if request.kind in ("flush", "discard"):
            # A flush waits behind the buffered writes. Both occupy every die.
            done = after_all(self.DIES, request.done)
            for die in range(self.DIES):
                is_flush = request.kind == "flush"
                self._enqueue(die, is_flush, self.BUFFER_TIME if is_flush else self.DISCARD, done)
            return
        pieces = _pieces(request, self.STRIPE)
        done = after_all(len(pieces), request.done)
        for stripe, size in pieces:
            if request.kind == "read":
                seconds = self.READ + size / self.DIE_BANDWIDTH
                self._enqueue(stripe % self.DIES, False, seconds, done)
            else:
                self._unbuffered.append((size, done))
        self._fill_buffer()

    def _fill_buffer(self):
        while self._unbuffered and self._free_slots:
            size, done = self._unbuffered.popleft()
            self._free_slots -= 1
            self._after(self.BUFFER_TIME, done)
            die = self._next_die = (self._next_die + 1) % self.DIES
            self._programmed[die] += 1
            pause = 0 if self._programmed[die] % self.WRITES_PER_PAUSE else self.PAUSE
            self._enqueue(die, True, pause + self.PROGRAM + size / self.DIE_BANDWIDTH, self._free)

    def _free(self):
        self._free_slots += 1
        self._fill_buffer()

    def _enqueue(self, die, is_write, seconds, done):
        self._queues[die][is_write].append((seconds, done))
        if die not in self._busy:
            self._serve(die, is_write)

    def _serve(self, die, is_write):
        if not self._queues[die][is_write]:
            is_write = not is_write
        if not self._queues[die][is_write]:
            self._busy.discard(die)
            return
        self._busy.add(die)
        seconds, done = self._queues[die][is_write].popleft()
        self._after(seconds, lambda: (done(), self._serve(die, not is_write)))


class Raid(Device):
    """Two striped spindles behind a battery-backed cache that holds all of a small test file."""

    size = 2 * Spindle.size
    STRIPE, CACHE = MIB, 6 * GIB
    CACHE_TIME, BUS_BANDWIDTH = 0.0003, 400 * MIB
    MOST_DIRTY, WRITE_BACK_DEPTH = 512, 8

    def __init__(self, clock):
        super().__init__(clock)
        self._spindles = [Spindle(clock), Spindle(clock)]
        self._cached = OrderedDict()
        self._dirty = {}
        self._writing = 0
        self._unbuffered = deque()

    def submit(self, request):
        if request.kind in ("flush", "discard"):
            self._after(self.CACHE_TIME, request.done)
            return
        pieces = _pieces(request, self.STRIPE)
        done = after_all(len(pieces), request.done)
        offset = request.offset
        for stripe, size in pieces:
            if request.kind == "write":
                self._unbuffered.append((stripe, offset, size, done))
            elif stripe in self._cached:
                self._answer_from_cache(size, done)
            else:
                self._to_spindle(Request("read", offset, size, done))
            offset += size
        self._write_back()

    def _answer_from_cache(self, size, done):
        self._after(self.CACHE_TIME + size / self.BUS_BANDWIDTH, done)

    def _write_back(self):
        while self._unbuffered and len(self._dirty) < self.MOST_DIRTY:
            stripe, offset, size, done = self._unbuffered.popleft()
            self._dirty[stripe] = Request("write", offset, size, self._written)
            if size == self.STRIPE:
                self._cached[stripe] = None
            if len(self._cached) > self.CACHE // self.STRIPE:
                self._cached.popitem(last=False)
            self._answer_from_cache(size, done)
        while self._dirty and self._writing < self.WRITE_BACK_DEPTH:
            self._writing += 1
            self._to_spindle(self._dirty.pop(next(iter(self._dirty))))

    def _written(self):
        self._writing -= 1
        self._write_back()

    def _to_spindle(self, request):
        stripe, within = divmod(request.offset, self.STRIPE)
        row, member = divmod(stripe, len(self._spindles))
        self._spindles[member].slowdown = self.slowdown
        self._spindles[member].submit(request._replace(offset=row * self.STRIPE + within))


class Cloud(Device):
    """A network volume that runs at its burst rate until its credit is spent."""

    BASELINE, BURST, MOST_CREDIT = 120, 360, 3600
    UNIT = 256 * KIB  # A larger request counts as several.
    ROUND_TRIP = 0.002

    def __init__(self, clock):
        super().__init__(clock)
        self._credit, self._free_at = self.MOST_CREDIT, 0.0

    def submit(self, request):
        units = math.ceil(request.size / self.UNIT) if request.kind in ("read", "write") else 1
        start = max(self.clock.now, self._free_at)
        earned = (start - self._free_at) * self.BASELINE / self.slowdown
        self._credit = min(self.MOST_CREDIT, self._credit + earned)
        seconds = max(units / self.BURST, (units - self._credit) / self.BASELINE)
        self._credit += seconds * self.BASELINE - units
        self._free_at = start + seconds * self.slowdown
        self.clock.after(self._free_at - self.clock.now + self.ROUND_TRIP, request.done)


def _pieces(request, stripe):
    """Return the stripes that a request touches, each with the number of bytes in it."""
    start, end = request.offset, request.offset + request.size
    return [
        (number, min(end, (number + 1) * stripe) - max(start, number * stripe))
        for number in range(start // stripe, (end - 1) // stripe + 1)
    ]


MODELS = {"spindle": Spindle, "ssd": Ssd, "raid": Raid, "cloud": Cloud}
