"""A fake time of day and uptime, which a test can advance."""

import time

import pytest


@pytest.fixture
def later(monkeypatch):
    real, read, moved = time.time, time.clock_gettime, []
    monkeypatch.setattr(time, "clock_gettime", lambda clock: read(clock) + sum(moved))
    monkeypatch.setattr(time, "time", lambda: real() + sum(moved))
    return moved.append
