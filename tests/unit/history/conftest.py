"""A fake host whose history is recorded, on a clock that moves only when a test lets time pass."""

import time

import pytest

from tests.unit.monitor.monitor_bench import kvm, watched  # noqa: F401
from vm_iopolicy.history import recorder
from vm_iopolicy.host import commands, log

REAL_EMIT, REAL_RUN = log.emit, commands.run

START = 1_798_761_600  # 2027-01-01 00:00 UTC.


class Recorded:
    def __init__(self, traffic):
        self.traffic, self.site = traffic, traffic.site
        self._start()

    def restart(self):
        self.recorder._close()
        self._start()

    def _start(self):
        self.recorder = recorder.Recorder(self.site.paths)
        self.recorder.step()

    def spend(self, minutes, **loads):
        """Each load is a guest's IOPS, and the milliseconds of a request."""
        for _ in range(minutes):
            self.traffic.now += 60
            for name, (iops, milliseconds) in loads.items():
                self.traffic.read(name, 60 * iops)
                self.traffic.reads[name, "vda"]["times"] += 60 * iops * (milliseconds - 8) * 10**6
            self.recorder.step()

    def history(self, *words):
        return self.site.report("history", *words)


@pytest.fixture
def recorded(watched, monkeypatch):  # noqa: F811
    monkeypatch.setattr(time, "time", lambda: START + watched.now)
    monkeypatch.setattr(
        time, "time_ns", lambda: (START + watched.now) * 10**9 + time.monotonic_ns() % 10**9
    )
    monkeypatch.setattr(time, "clock_gettime", lambda _: watched.now)
    monkeypatch.setattr(recorder, "LEAST_FREE", 0)
    monkeypatch.setattr(log, "emit", REAL_EMIT)
    fake_run = commands.run

    def run(program, *words, **options):
        return (REAL_RUN if program == "systemd-analyze" else fake_run)(program, *words, **options)

    monkeypatch.setattr(commands, "run", run)
    for name in ("db1", "web1"):
        watched.boot(name)
        watched.read(name, 0)
    return Recorded(watched)
