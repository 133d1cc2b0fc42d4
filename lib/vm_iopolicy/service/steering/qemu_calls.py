"""Makes steering's calls to libvirt in the background, for guests that are on the same storage.

A call to a QEMU whose storage is dead may never return. So each storage has its own connection and
a few threads, which cannot use up libvirtd's workers or delay the guests of other storage.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress

from vm_iopolicy.host import log
from vm_iopolicy.host.block import io_counters
from vm_iopolicy.hypervisors.libvirt import counters, daemon
from vm_iopolicy.hypervisors.libvirt.connection import MOST_OPEN, Connection, api, translated
from vm_iopolicy.service import error_text
from vm_iopolicy.service.own_events import OwnEvents
from vm_iopolicy.service.steering.qemu_guest import QemuGuest
from vm_iopolicy.util.errors import Error, Refused, Unreachable
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.threads import in_background

# The most threads that read counters, and the most that write caps.
MOST_THREADS = MOST_OPEN // 2
# In seconds. A call counts as stuck after STUCK_AFTER, and a reading gets more time for each guest.
STUCK_AFTER, TIME_PER_GUEST = 2.5, 0.01
RETRY_AFTER_FAILURE = 5.0


class QemuCalls:
    def __init__(self, paths: Paths, events: OwnEvents) -> None:
        self.guests: list[QemuGuest] = []
        self._paths = paths
        self._events = events
        self._connection: Connection | None = None
        self._connecting = threading.Lock()
        self._readers: list[Future[None]] = []
        self._writers: list[Future[None]] = []
        self._read_began = self._write_began = 0.0
        self._queue: deque[QemuGuest] = deque()

    def running(self) -> list[Future[None]]:
        """Return the calls that are under way and do not count as stuck."""
        calls = self._readers[-1:] if not self._is_reader_stuck() else []
        calls += self._writers[-1:] if not self._is_writer_stuck() else []
        return [call for call in calls if not call.done()]

    def is_idle(self) -> bool:
        return all(call.done() for call in self._readers + self._writers)

    def read_counters(self) -> None:
        """Begin to read the counters of all the guests, with one call."""
        now = time.monotonic()
        for guest in self.guests:
            guest.unanswered_since = (guest.unanswered_since or now) if guest.domain else None
        if _has_room(self._readers, self._is_reader_stuck()):
            self._read_began = now
            self._readers.append(in_background(self._read, self.guests, now))

    def write_caps(self) -> None:
        """Begin to bring the guests' throttles in line, one guest after another."""
        now = time.monotonic()
        due = [guest for guest in self.guests if guest.is_due() or guest.is_being_changed]
        for guest in set(self.guests).difference(due):
            guest.due_since = None
        for guest in due:
            guest.due_since = guest.due_since or now
        ready = [guest for guest in due if now >= guest.retry_at and not guest.is_being_changed]
        self._queue = deque(sorted(ready, key=lambda guest: guest.due_since or now))
        if ready and _has_room(self._writers, self._is_writer_stuck()):
            self._write_began = now
            self._writers.append(in_background(self._write))

    def _is_reader_stuck(self) -> bool:
        return time.monotonic() - self._read_began > STUCK_AFTER + TIME_PER_GUEST * len(self.guests)

    def _is_writer_stuck(self) -> bool:
        return time.monotonic() - self._write_began > STUCK_AFTER

    def _read(self, guests: list[QemuGuest], began: float) -> None:
        """With NOWAIT, libvirt leaves out a QEMU that another call is already waiting for."""
        no_wait, answers = api.VIR_CONNECT_GET_ALL_DOMAINS_STATS_NOWAIT, []
        with suppress(Error), translated():
            connection = self._connect()
            domains = [guest.domain for guest in guests]
            for guest, domain in zip(guests, domains, strict=True):
                # A guest that has come from other storage needs a handle of this connection.
                if domain and domain.connection is not connection:
                    guest.is_stale = True
            if handles := [d.handle for d in domains if d and d.connection is connection]:
                ask = connection.handle.domainListGetStats
                answers = ask(handles, api.VIR_DOMAIN_STATS_BLOCK, no_wait)
        if began != self._read_began:
            return  # This call was stuck, so its counters are old.
        by_uuid = {guest.uuid: guest for guest in guests}
        for handle, statistics in answers:
            if readings := counters.readings_in(statistics):
                guest = by_uuid[handle.UUIDString()]
                guest.used = {
                    name: io_counters.rates(guest.readings.get(name), reading) or {}
                    for name, reading in readings.items()
                }
                guest.readings, guest.unanswered_since = readings, None

    def _write(self) -> None:
        while guest := self._next_guest():
            self._write_began = time.monotonic()
            try:
                guest.carry_out(self._connect(), self._paths, self._events)
            except Refused as error:
                guest.failure = error.message
            except Exception as error:
                if (message := error_text.describe(error)) != guest.failure:
                    log.emit("failed", f"cannot change its caps: {message}", log.ERROR, guest.name)
                guest.failure, guest.retry_at = message, time.monotonic() + RETRY_AFTER_FAILURE
            finally:
                guest.is_being_changed = False

    def _next_guest(self) -> QemuGuest | None:
        try:
            guest = self._queue.popleft()
        except IndexError:
            return None
        guest.is_being_changed = True
        return guest

    def _connect(self) -> Connection:
        with self._connecting:
            if not (self._connection and self._connection.handle.isAlive()):
                self._connection = None
                for guest in self.guests:
                    guest.is_stale = True
                # Connecting would start a daemon that an administrator has stopped.
                if not daemon.is_running():
                    raise Unreachable("libvirtd is not running")
                self._connection = Connection()
            return self._connection


def _has_room(threads: list[Future[None]], is_last_stuck: bool) -> bool:
    """Forget the threads that have ended, and return whether another one is needed and allowed."""
    has_ended = not threads or threads[-1].done()
    threads[:] = [thread for thread in threads if not thread.done()]
    return (has_ended or is_last_stuck) and len(threads) < MOST_THREADS
