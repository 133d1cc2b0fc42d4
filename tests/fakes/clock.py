"""A fake time of day that a test can advance."""

import time

import pytest


@pytest.fixture
def later(monkeypatch):
    real, moved = time.time, []
    monkeypatch.setattr(time, "time", lambda: real() + sum(moved))
    return moved.append
