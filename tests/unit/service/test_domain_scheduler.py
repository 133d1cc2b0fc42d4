"""Running guests come first, and none waits for a stuck one."""

from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from vm_iopolicy.service import domain_scheduler
from vm_iopolicy.service.domain_scheduler import (
    HEAD_START,
    OVERRIDE_ENDED,
    RUNNING,
    SHUT_OFF,
    STUCK_AFTER,
)


class World:
    """Work ends at once, unless it is named in `stuck`. The clock moves only to a deadline."""

    def __init__(self, monkeypatch):
        self.now, self.began, self.stuck = 0.0, [], {}
        self.scheduler = domain_scheduler.DomainScheduler(lambda: None)
        monkeypatch.setattr(domain_scheduler, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(domain_scheduler, "in_background", self._begin)

    def add(self, rank, *keys, stuck=False):
        for key in keys:
            self.scheduler.add(key, rank, lambda key=key: key)
            if stuck:
                self.stuck[key] = Future()

    def run(self):
        self.scheduler.advance()
        while not self.scheduler.is_idle():
            if not self._has_ended:
                self.now = min(self.scheduler.deadlines())
            self._has_ended = False
            self.scheduler.advance()
        return self.began

    def _begin(self, work):
        self.began.append((work(), self.now))
        future = self.stuck.get(work(), Future())
        self._has_ended = work() not in self.stuck
        if self._has_ended:
            future.set_result(None)
        return future


@pytest.fixture
def world(monkeypatch):
    return World(monkeypatch)


def test_running_guests_overtake_a_backlog_of_shut_off_ones(world):
    world.add(SHUT_OFF, "a", "b", "c")
    world.scheduler.advance()
    world.add(RUNNING, "web")
    world.add(OVERRIDE_ENDED, "db")
    assert world.run() == [(key, 0) for key in ("a", "db", "web", "b", "c")]


def test_a_stuck_guest_costs_the_others_only_its_head_start(world):
    world.add(RUNNING, "db", stuck=True)
    world.add(RUNNING, "web")
    world.add(SHUT_OFF, "a")
    assert world.run() == [("db", 0), ("web", HEAD_START), ("a", HEAD_START)]
    assert world.now == STUCK_AFTER and not world.scheduler.deadlines()


def test_a_stuck_guests_new_work_waits_for_its_old_work_and_is_done_once(world):
    world.add(RUNNING, "db", stuck=True)
    world.run()
    world.add(RUNNING, "db", "db", "web")
    assert world.run() == [("db", 0), ("web", STUCK_AFTER)]
    world.stuck.pop("db").set_result(None)
    assert world.run()[2:] == [("db", STUCK_AFTER)]


@pytest.mark.parametrize(("rank", "at_once"), [(RUNNING, 4), (SHUT_OFF, 1)])
def test_threads_do_not_pile_up_on_a_slow_host(world, rank, at_once):
    world.add(rank, *"abcdef", stuck=True)
    assert sum(began < STUCK_AFTER for _, began in world.run()) == at_once
