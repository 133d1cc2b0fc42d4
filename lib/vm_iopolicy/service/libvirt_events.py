"""Keeps the service connected to libvirtd, and queues each domain that has an event."""

from __future__ import annotations

from typing import Any

from vm_iopolicy.host import kernel_files, log
from vm_iopolicy.hypervisors.libvirt import TAGS_NAMESPACE, daemon, job_events
from vm_iopolicy.hypervisors.libvirt.connection import (
    SOCKET,
    Connection,
    api,
    pump_events,
    translated,
)
from vm_iopolicy.service.disk_changes import DiskChanges
from vm_iopolicy.service.own_events import OwnEvents
from vm_iopolicy.service.work_queue import WorkQueue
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


class LibvirtEvents:
    def __init__(self, queue: WorkQueue, own_events: OwnEvents) -> None:
        self._queue = queue
        self._own_events = own_events
        self.connection: Connection | None = None
        self._callbacks: list[int] = []
        self._job_callback: int | None = None
        self._last_error = ""
        pump_events()
        in_background(DiskChanges(queue.put).follow)

    def connect(self, may_start: bool) -> bool:
        """Connect if need be, and return whether a new connection was made.

        Connecting starts libvirtd through its socket. The caller sets `may_start` only when there
        is work to do, so that a daemon which an administrator has stopped stays stopped.
        """
        if self.connection and not self.connection.handle.isAlive():
            log.emit("disconnected", "lost the connection to libvirtd")
            self._close(self.connection)
        if self.connection or not kernel_files.exists(SOCKET):
            return False
        if not ((may_start and daemon.may_be_started()) or daemon.is_running()):
            return False
        try:
            connection = Connection()
            with translated():
                handle = connection.handle
                self._job_callback = job_events.register(handle, self._queue.put)
                handle.registerCloseCallback(lambda *_: self._queue.wake(), None)
                self._callbacks = [
                    handle.domainEventRegisterAny(None, event, self._on_event, None)
                    for event in EVENTS
                ]
                metadata = api.VIR_DOMAIN_EVENT_ID_METADATA_CHANGE
                self._callbacks.append(
                    handle.domainEventRegisterAny(None, metadata, self._on_metadata, None)
                )
        except Error as error:
            if error.message != self._last_error:
                log.emit("disconnected", error.message, log.WARNING)
            self._last_error = error.message
            return False
        self.connection, self._last_error = connection, ""
        log.emit("connected", "connected to libvirtd")
        return True

    def _close(self, connection: Connection) -> None:
        """Deregister the callbacks, which would keep the connection and its memory."""
        self.connection = None
        handle = connection.handle
        calls: list[tuple[Any, tuple[Any, ...]]] = [
            (handle.domainEventDeregisterAny, (callback,)) for callback in self._callbacks
        ]
        calls.append((job_events.deregister, (handle, self._job_callback)))
        for call, arguments in (*calls, (handle.unregisterCloseCallback, ())):
            try:
                call(*arguments)
            except api.libvirtError:
                continue  # The daemon has gone, and its registration with it.

    def _on_metadata(
        self, _connection: Any, domain: Any, _kind: int, namespace: str | None, _: Any
    ) -> None:
        if namespace == TAGS_NAMESPACE:
            self._queue.put(domain.UUIDString())

    def _on_event(self, _connection: Any, domain: Any, detail: object, *_: Any) -> None:
        if not self._own_events.is_own(uuid := domain.UUIDString(), detail):
            self._queue.put(uuid)
