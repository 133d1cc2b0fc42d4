"""Low caps in io.max are rounded to the kernel's steps, and are right on average."""

import math
import random
from collections import Counter

import pytest

from vm_iopolicy.governor.steering.controller_types import Rate
from vm_iopolicy.host.cgroup import io_max
from vm_iopolicy.service.steering.io_max_throttles import IoMaxThrottles

PLACE = ("/machine.slice/guest", "253:1")
DEPTH = 16


class CappedGuest:
    """A guest that reads and writes at random, under a kernel that counts in slices.

    Each write of io.max starts a new slice. Under a cap of less than one request a slice, the next
    request then waits for its whole time again.
    """

    def __init__(self, monkeypatch, step=10, read_part=0.5, seed=1):
        monkeypatch.setattr(io_max, "iops_step", lambda device: step)
        self.throttles, self.pace = IoMaxThrottles(), math.inf
        self._step, self._read_part, self._random = step, read_part, random.Random(seed)
        self._waiting, self._counts = Counter(), {"reads": 100, "writes": 100}

    def run(self, cap, seconds):
        """Return the requests that it got in each second, and those that steering was shown."""
        got, shown = [], []
        for _ in range(seconds):
            flows = self.throttles.flows({PLACE: self._counts})
            shown.append(total := sum(rate.iops for rate in flows.values()))
            part = max(rate.iops for rate in flows.values()) / total if total else 1
            self.throttles.set_caps(dict.fromkeys(flows, Rate(part * cap, 1e9)))
            self._counts = self._second(self.throttles.cap_in_force(PLACE))
            got.append(sum(self._counts.values()))
        return got[:-1], shown[1:]

    def _second(self, caps):
        done = Counter()
        for tick in range(self._step):
            room = {f"{way}s": self._room(caps[f"{way}_iops"], tick) for way in ("read", "write")}
            while True:
                while self._waiting.total() < DEPTH:
                    is_read = self._random.random() < self._read_part
                    self._waiting["reads" if is_read else "writes"] += 1
                way = next((way for way in room if room[way] and self._waiting[way]), None)
                if not way or done.total() >= self.pace:
                    break
                room[way] -= 1
                self._waiting[way] -= 1
                done[way] += 1
        return dict(done)

    def _room(self, cap, tick):
        return cap // self._step or int(tick and not tick % math.ceil(self._step / cap))


@pytest.mark.parametrize("step", [10, 50])
@pytest.mark.parametrize("read_part", [0.5, 0.7, 1])
@pytest.mark.parametrize("cap", [5, 8.6, 17.1, 33, 143])
def test_a_busy_guest_gets_its_cap_and_is_seen_to_fill_it(monkeypatch, cap, read_part, step):
    guest = CappedGuest(monkeypatch, step, read_part)
    guest.run(cap, 5)
    got, shown = guest.run(cap, 120)
    assert sum(got) / len(got) == pytest.approx(cap, rel=0.025)
    assert sum(rate >= 0.95 * cap for rate in shown) >= 0.9 * len(shown)


@pytest.mark.parametrize(("cap", "pace"), [(17.1, 15), (143, 126), (143, 20)])
def test_a_guest_that_wants_less_than_its_cap_is_seen_as_it_is(monkeypatch, cap, pace):
    guest = CappedGuest(monkeypatch, read_part=1)
    guest.pace = pace
    guest.run(cap, 15)
    got, shown = guest.run(cap, 10)
    assert shown == pytest.approx(got)
    guest.pace = math.inf
    # It has saved up no more than two steps and a fifth of a second's requests.
    assert 0 <= sum(guest.run(cap, 21)[0]) - 20 * cap <= 20 + cap / 5


def test_a_guest_that_stops_is_seen_to_at_once(monkeypatch):
    guest = CappedGuest(monkeypatch)
    guest.run(5, 10)
    guest.pace = 0
    assert guest.run(5, 3)[1] == [0, 0]


def test_a_place_on_two_datastores_is_counted_once(monkeypatch):
    throttles = CappedGuest(monkeypatch).throttles
    throttles.set_caps(dict.fromkeys(throttles.flows({PLACE: {"reads": 99}}), Rate(17, 1e9)))
    assert throttles.flows({PLACE: {"reads": 19}}) == throttles.flows({PLACE: {"reads": 19}})
