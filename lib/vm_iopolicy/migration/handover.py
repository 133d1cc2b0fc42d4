"""Stands between the hypervisor and the destination while the guest's memory moves.

The hypervisor calls it from threads of its own, and answers an error only by giving up. The first
error is therefore kept, so that the administrator is told the real cause.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager, suppress

from vm_iopolicy.migration import memory_stream
from vm_iopolicy.migration.channel import Channels, Route
from vm_iopolicy.migration.disk_copy import DiskCopy
from vm_iopolicy.migration.endpoint import WATCH_INTERVAL
from vm_iopolicy.migration.nbd_relay import Relay
from vm_iopolicy.migration.transport import Ssh
from vm_iopolicy.util.byte_streams import Duplex
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.threads import in_background


class Cancelled(Error):
    """The administrator has aborted the migration, or the host is shutting down."""


class Handover:
    """`migration_driver.Handover` says when the hypervisor calls each method.

    `copy` has the disks to check, and is None with --via. `take` resumes the guest on the
    destination. `check` raises Error if the transfer is to end.
    """

    def __init__(
        self,
        route: Route,
        copy: DiskCopy | None,
        sockets: int,
        check: Callable[[], None],
        take: Callable[[], float],
    ) -> None:
        self._route, self._copy, self._check, self._take = route, copy, check, take
        self._channels = Channels(route, sockets)
        self._connections: list[Duplex] = []
        self._lock = threading.Lock()
        self._is_closed = False
        self.error: Exception | None = None
        self.is_comparing = False
        self.memory_since: float | None = None
        self.is_checked = False
        self.taking: futures.Future[float] | None = None  # Its result is the time of the resume.

    def carry_memory(self, qemu: Duplex, socket: str) -> None:
        with self.keeping_errors():
            memory_stream.send(qemu, self._channels.open(socket=socket, is_memory=True))

    def carry_disk(self, qemu: Duplex, socket: str, exports: Mapping[str, str]) -> None:
        copy = self._copy
        assert copy
        with self.keeping_errors():
            target = self._channels.open(socket=socket)
            relay = Relay(qemu, target, lambda name: copy.mirrored[exports[name]])
            copy.relays.append(relay)
            running = in_background(relay.run)
            # libvirt cannot cancel a mirror whose destination is silent, so this thread ends it.
            with suppress(Error), self.keeping_errors():
                while not futures.wait([running], WATCH_INTERVAL).done:
                    self._check()
                    if relay.silence > copy.link_timeout:
                        raise Error(f"the destination has not answered for {copy.link_timeout} s")
            relay.interrupt()
            running.result()

    def run(self, *command: str) -> Duplex:
        self._connections.append(ssh := Ssh(self._route.host, *command))
        return ssh

    def before_memory(self) -> None:
        self.is_comparing = True
        with self._unless_closed(), self.keeping_errors():
            if self._copy:
                self._copy.compare()
        self.memory_since, self.is_comparing = time.monotonic(), False

    def when_stopped(self) -> None:
        with self._unless_closed(), self.keeping_errors():
            self._check()
            if self._copy:
                self._copy.finish_in_time()
        self.is_checked = True

    def when_released(self) -> None:
        """Resume the guest at once. Ending it on the source takes long, and would add downtime."""
        with self._unless_closed():
            # With --via both hosts can write to the LUN, so the guest must end here first.
            if self._copy and self.is_checked:
                self.taking = in_background(self._take)

    def close(self) -> None:
        """Wait for a check that is running. No later call touches the disks or the journal."""
        self._is_closed = True
        self._channels.close()
        for connection in self._connections:
            connection.interrupt()
        with self._lock:
            pass

    @contextmanager
    def _unless_closed(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise Error("the transfer has ended")
            yield

    @contextmanager
    def keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error
            raise
