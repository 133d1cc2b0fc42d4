"""Records the history, in a thread of the service. No failure here reaches the rest of it."""

from __future__ import annotations

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from vm_iopolicy.history import database, figures, writer
from vm_iopolicy.history.database import MINUTE, Figures
from vm_iopolicy.history.writer import Event, Series, Writer
from vm_iopolicy.host import event_spool, log
from vm_iopolicy.hypervisors import detect
from vm_iopolicy.monitor import activity_report, held_back, top_reports
from vm_iopolicy.monitor.sample import GUEST, Consumer, Sample
from vm_iopolicy.monitor.sampler import Sampler
from vm_iopolicy.policy import store
from vm_iopolicy.util.errors import Error, Unreachable, cause
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.units import MIB

# The seconds between two readings, for up to so many guests. A reading costs the same for each.
INTERVALS = {15: 25, 30: 50, 60: float("inf")}
# The history leaves this much of its filesystem to guests' images and to the state directory.
LEAST_FREE = 256 * MIB
MOST_WAITING_EVENTS = 1000


class Recorder:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._sampler: Sampler | None = None
        self._writer: Writer | None = None
        self._before: Sample | None = None
        self._minute = 0
        self._readings: dict[Series, list[Figures]] = defaultdict(list)
        self._events: list[Event] = []
        self._held: dict[str, dict[str, float]] = {}  # By the guest's instance.
        self._missing: set[str] = set()  # The instances that missed their minimum last time.
        self._failure: str | None = None

    def run(self, stop: threading.Event) -> None:
        """Read at whole multiples of the interval, so that each reading lies within one minute."""
        while not stop.is_set():
            self.step()
            count = len(self._before.consumers) if self._before else 0
            interval = next(seconds for seconds, most in INTERVALS.items() if count <= most)
            stop.wait(interval - time.time() % interval)
        self._write_or_report()
        self._close()

    def step(self) -> None:
        try:
            if store.last_loaded(self._paths).host.get("history", True):
                self._record()
            else:
                self._before = None
                event_spool.close()
        except Exception as error:
            self._fail(error)

    def _record(self) -> None:
        now = time.time()
        self._events += [
            Event(at, kind, text, domain or None, group or None)
            for at, (kind, domain, group, text) in event_spool.take()
        ]
        del self._events[:-MOST_WAITING_EVENTS]
        before, self._before = self._before, None
        with suppress(Unreachable):  # The service reports a libvirtd that is not running.
            detect.refuse_to_start_libvirtd()
            self._sampler = self._sampler or Sampler(self._paths)
            self._before = self._sampler.take()
        # A reading belongs to the minute that has its middle.
        middle = now - (self._before.at - before.at) / 2 if before and self._before else now
        if (minute := int(middle) // MINUTE * MINUTE) != self._minute:
            self._write_or_report()  # After a failure, the metrics still need this reading.
            self._minute = minute
        if before and self._before:
            self._note(before, self._before, now)
        if now >= minute + MINUTE or self._events:
            self._write()

    def _note(self, before: Sample, after: Sample, now: float) -> None:
        report = activity_report.between(before, after, top_reports.timers_between(before, after))
        found = figures.of_report(report, after)
        for series, each in found.items():
            self._readings[series].append(each)
        earlier, guests = _guests(before), _guests(after)
        if not (before.failures or after.failures):
            self._events += _changes(earlier, guests, now)
        published, missing = {}, set()
        self._held = {instance: self._held.get(instance, defaultdict(float)) for instance in guests}
        for instance, guest in guests.items():
            series, held, got = figures.series_of(guest), self._held[instance], None
            if one := found.get(series):
                for why in held_back.CAUSES:
                    held[why] += getattr(one, f"by_{why}")
                held["missed"] += one.missed
                got = one.requests / one.seconds if one.missed else None
            if got is not None:
                missing.add(instance)
                if instance not in self._missing:
                    text = f"it got {got:.0f} IOPS, and its minimum is {guest.minimum}"
                    self._events.append(Event(now, "missed", text, series))
            seconds = {key: round(held[key], 1) for key in (*held_back.CAUSES, "missed")}
            published[guest.name] = held_back.HeldBack(seconds=seconds, missed_with=got)
        self._missing = missing
        held_back.publish(published)

    def _write_or_report(self) -> None:
        try:
            self._write()
        except Exception as error:
            self._fail(error)

    def _write(self) -> None:
        """Readings that cannot be stored are dropped. Events wait for the next attempt."""
        readings, self._readings = self._readings, defaultdict(list)
        if not (readings or self._events):
            return
        room = os.statvfs(self._paths.state)
        if room.f_bavail * room.f_frsize < LEAST_FREE:
            raise Error(f"less than {LEAST_FREE // MIB} MiB is free in {self._paths.state}")
        self._writer = self._writer or Writer(self._paths)
        self._writer.add(self._minute, readings, self._events)
        self._events, self._failure = [], None
        # An administrator may have deleted the file, or moved it away.
        if not os.path.exists(database.path(self._paths)):
            self._close()

    def _fail(self, error: Exception) -> None:
        self._close()
        message = cause(error) if isinstance(error, Error | OSError) else repr(error)
        if writer.is_damage(error):
            with suppress(OSError):
                message = f"it was damaged, and begins again; see {writer.set_aside(self._paths)}"
        if message != self._failure:
            log.emit("failed", f"cannot record the history: {message}", log.WARNING)
        self._failure = message

    def _close(self) -> None:
        if self._writer:
            with suppress(Exception):
                self._writer.close()
        self._writer = None


def _guests(sample: Sample) -> dict[str, Consumer]:
    return {each.instance: each for each in sample.consumers if each.kind == GUEST}


def _changes(
    before: dict[str, Consumer], after: dict[str, Consumer], now: float
) -> Iterator[Event]:
    for instance in before.keys() - after.keys():
        yield Event(
            now, "stopped", "it has stopped, or left this host", figures.series_of(before[instance])
        )
    for instance, guest in after.items():
        old = before.get(instance)
        if not old:
            yield Event(now, "started", "it has started, or arrived", figures.series_of(guest))
        if guest.trouble or (old and old.trouble):
            continue
        had, has = ({job.kind for job in each.jobs} if each else set() for each in (old, guest))
        for kind in had ^ has:
            text = f"a {kind} has {'begun' if kind in has else 'ended'}"
            yield Event(now, "job", text, figures.series_of(guest))
