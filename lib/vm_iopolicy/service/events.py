"""The service's connection to libvirtd, and the events that come over it."""

from __future__ import annotations

import os
import queue
import threading
from typing import Any

from vm_iopolicy import log
from vm_iopolicy.errors import Error
from vm_iopolicy.host import kernel
from vm_iopolicy.hypervisors.libvirt.connection import (
    SOCKET,
    Connection,
    api,
    daemon_is_running,
    translated,
)

EVENTS = (
    api.VIR_DOMAIN_EVENT_ID_LIFECYCLE,
    api.VIR_DOMAIN_EVENT_ID_DEVICE_ADDED,
    api.VIR_DOMAIN_EVENT_ID_DEVICE_REMOVED,
)


class Events:
    def __init__(self) -> None:
        self.connection: Connection | None = None
        self._callbacks: list[int] = []
        self._complaint = ""
        self._domains: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        api.virEventRegisterDefaultImpl()
        threading.Thread(target=self._pump, daemon=True).start()

    def fileno(self) -> int:
        return self._bell

    def ring(self) -> None:
        os.eventfd_write(self._bell, 1)

    def take(self) -> set[str]:
        """The UUIDs of the domains to which something has happened."""
        self.ring()  # So that there is something to read.
        os.eventfd_read(self._bell)
        return {self._domains.get() for _ in range(self._domains.qsize())}

    def connect(self, may_start: bool) -> bool:
        """Whether a new connection was made.

        Connecting starts libvirtd through its socket. That is only for when there is work to do,
        so that an administrator who stops the daemon finds it stopped.
        """
        if self.connection and not self.connection.handle.isAlive():
            log.emit("disconnected", "lost the connection to libvirtd")
            self._close(self.connection)
        if self.connection or not kernel.exists(SOCKET):
            return False
        if not (may_start or daemon_is_running()):
            return False
        try:
            connection = Connection()
            with translated():
                handle = connection.handle
                handle.registerCloseCallback(lambda *_: self.ring(), None)
                self._callbacks = [
                    handle.domainEventRegisterAny(None, event, self._on_event, None)
                    for event in EVENTS
                ]
        except Error as error:
            if error.message != self._complaint:
                log.emit("disconnected", error.message, log.WARNING)
            self._complaint = error.message
            return False
        self.connection, self._complaint = connection, ""
        log.emit("connected", "connected to libvirtd")
        return True

    def _close(self, connection: Connection) -> None:
        """The callbacks hold the connection, and its memory, until they are dropped."""
        self.connection = None
        handle = connection.handle
        calls = [(handle.domainEventDeregisterAny, (each,)) for each in self._callbacks]
        for call, arguments in (*calls, (handle.unregisterCloseCallback, ())):
            try:
                call(*arguments)
            except api.libvirtError:
                continue  # The daemon's half of it went with the daemon.

    def _on_event(self, _connection: Any, domain: Any, *_: Any) -> None:
        self._domains.put(domain.UUIDString())
        self.ring()

    def _pump(self) -> None:
        while True:
            api.virEventRunDefaultImpl()
