"""Makes steering's calls to libvirt in the background, for guests that are on the same storage.

A call to a QEMU whose storage is dead may never return. So each storage has its own connection and
a few threads, which cannot use up libvirtd's workers or delay the guests of other storage.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.libvirt import daemon
from vm_iopolicy.hypervisors.libvirt.connection import MOST_OPEN, Connection
from vm_iopolicy.service import error_text
from vm_iopolicy.service.own_events import OwnEvents
from vm_iopolicy.service.steering.qemu_guest import QemuGuest
from vm_iopolicy.util.errors import Error, Refused, Unreachable
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.threads import in_background

# The most threads that read counters, and the most that write caps.
MOST_THREADS = MOST_OPEN // 2
# In seconds.
STUCK_AFTER = 2.0
RETRY_AFTER_FAILURE = 5.0


class _Worker:
    """Does one kind of work for one guest after another. A stuck thread is left behind."""

    def __init__(self, work: Callable[[QemuGuest], None]) -> None:
        self._queue: deque[QemuGuest] = deque()
        self._work = work
        self._threads: list[Future[None]] = []
        self._began = 0.0

    def start(self, guests: Iterable[QemuGuest]) -> None:
        """Replace the guests that are still waiting with these."""
        self._queue = deque(guests)
        if self._queue and not self.running():
            self._threads = [thread for thread in self._threads if not thread.done()]
            if len(self._threads) < MOST_THREADS:
                self._began = time.monotonic()
                self._threads.append(in_background(self._run))

    def running(self) -> list[Future[None]]:
        """Return the thread that is at work, unless it is stuck."""
        is_stuck = time.monotonic() - self._began > STUCK_AFTER
        return [thread for thread in self._threads[-1:] if not (thread.done() or is_stuck)]

    def is_idle(self) -> bool:
        return all(thread.done() for thread in self._threads)

    def _run(self) -> None:
        while True:
            try:
                guest = self._queue.popleft()
            except IndexError:
                return
            self._began = time.monotonic()
            self._work(guest)


class QemuCalls:
    def __init__(self, paths: Paths, events: OwnEvents) -> None:
        self.guests: list[QemuGuest] = []
        self._paths = paths
        self._events = events
        self._connection: Connection | None = None
        self._connecting = threading.Lock()
        self._reader, self._writer = _Worker(self._read), _Worker(self._write)

    def running(self) -> list[Future[None]]:
        """Return the threads that are at work and do not count as stuck."""
        return self._reader.running() + self._writer.running()

    def is_idle(self) -> bool:
        return self._reader.is_idle() and self._writer.is_idle()

    def read_counters(self) -> None:
        """Begin to read the guests' counters. Those that have waited longest go first."""
        now = time.monotonic()
        for guest in self.guests:
            guest.unanswered_since = (guest.unanswered_since or now) if guest.domain else None
        ready = [guest for guest in self.guests if guest.domain and not guest.is_being_read]
        self._reader.start(sorted(ready, key=lambda guest: guest.unanswered_since or now))

    def write_caps(self) -> None:
        """Begin to bring the guests' throttles in line."""
        now = time.monotonic()
        due = [guest for guest in self.guests if guest.is_due() or guest.is_being_changed]
        for guest in set(self.guests).difference(due):
            guest.due_since = None
            guest.check_storage()
        for guest in due:
            guest.due_since = guest.due_since or now
        ready = [guest for guest in due if now >= guest.retry_at and not guest.is_being_changed]
        self._writer.start(sorted(ready, key=lambda guest: guest.due_since or now))

    def _read(self, guest: QemuGuest) -> None:
        guest.is_being_read = True
        try:
            guest.read_counters(self._connect())
            guest.read_failure = guest.logged_failure = None
        except Exception as error:
            # It may have lost a disk. If it stays unanswered, it is reported and no longer steered.
            message, guest.is_stale = error_text.describe(error), True
            # libvirt fails once for each guest that has just stopped, which is not worth a line.
            is_fault = message == guest.read_failure or not isinstance(error, Error)
            if is_fault and message != guest.logged_failure and not isinstance(error, Unreachable):
                log.emit("failed", f"cannot read its counters: {message}", log.ERROR, guest.name)
                guest.logged_failure = message
            guest.read_failure = message
        finally:
            guest.is_being_read = False

    def _write(self, guest: QemuGuest) -> None:
        guest.is_being_changed = True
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
