"""The service's connection to libvirtd, and the events that come over it."""

from __future__ import annotations

from typing import Any

from vm_iopolicy.host import kernel, log
from vm_iopolicy.hypervisors.libvirt import daemon
from vm_iopolicy.hypervisors.libvirt.connection import (
    SOCKET,
    Connection,
    api,
    pump_events,
    translated,
)
from vm_iopolicy.service.disk_changes import DiskChanges
from vm_iopolicy.service.work_queue import Inbox
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.threads import in_background

EVENTS = (
    api.VIR_DOMAIN_EVENT_ID_LIFECYCLE,
    api.VIR_DOMAIN_EVENT_ID_DEVICE_ADDED,
    api.VIR_DOMAIN_EVENT_ID_DEVICE_REMOVED,
    api.VIR_DOMAIN_EVENT_ID_BLOCK_JOB_2,
    api.VIR_DOMAIN_EVENT_ID_JOB_COMPLETED,
    api.VIR_DOMAIN_EVENT_ID_TUNABLE,
)


class Events:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self.connection: Connection | None = None
        self._callbacks: list[int] = []
        self._complaint = ""
        pump_events()
        in_background(DiskChanges(inbox.put).follow)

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
        if not ((may_start and daemon.may_be_started()) or daemon.is_running()):
            return False
        try:
            connection = Connection()
            with translated():
                handle = connection.handle
                handle.registerCloseCallback(lambda *_: self._inbox.ring(), None)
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
        self._inbox.put(domain.UUIDString())
