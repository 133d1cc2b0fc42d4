"""The service's connections to this host's hypervisors. Each is imported only if it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vm_iopolicy.host import kernel_files, log
from vm_iopolicy.hypervisors import detect
from vm_iopolicy.hypervisors.libvirt import daemon
from vm_iopolicy.service.own_events import OwnEvents
from vm_iopolicy.service.work_queue import WorkQueue
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Driver
    from vm_iopolicy.policy.runtime.setting_types import HostSettings
    from vm_iopolicy.service.libvirt_events import LibvirtEvents
    from vm_iopolicy.service.xen_thread_watcher import ThreadWatcher


class Connections:
    def __init__(self, paths: Paths, queue: WorkQueue, own_events: OwnEvents) -> None:
        self._queue = queue
        self._own_events = own_events
        self._xen: list[Driver] = []
        self._thread_watcher: ThreadWatcher | None = None
        self._events: LibvirtEvents | None = None
        self._without_binding = False
        if detect.primary() is detect.Hypervisor.XEN:
            from vm_iopolicy.hypervisors.xen.driver import Xen
            from vm_iopolicy.service import xen_start_watcher, xen_thread_watcher

            self._xen = [Xen()]
            self._thread_watcher = xen_thread_watcher.ThreadWatcher(paths, queue.put)
            xen_start_watcher.start(paths)

    def connect(self, may_start: bool) -> bool:
        """Connect to libvirtd if need be, and return whether a new connection was made."""
        if not self._events and self.awaits_libvirt():
            try:
                from vm_iopolicy.service import libvirt_events
            except Refused as error:
                self._without_binding = True
                log.emit("disconnected", str(error), log.WARNING)
                return False
            self._events = libvirt_events.LibvirtEvents(self._queue, self._own_events)
        return bool(self._events and self._events.connect(may_start))

    def awaits_libvirt(self) -> bool:
        """Whether a connection to libvirtd is missing.

        A Xen host needs one only after libvirt's QEMU driver has run.
        """
        if self._without_binding or (self._events and self._events.connection):
            return False
        return not self._xen or kernel_files.exists(daemon.STATUS_FILES)

    def drivers(self) -> list[Driver]:
        if not (self._events and self._events.connection):
            return self._xen
        from vm_iopolicy.hypervisors.libvirt.driver import Libvirt

        return [*self._xen, Libvirt(self._events.connection)]

    def config_folders(self, host: HostSettings) -> list[str]:
        if not self._xen:
            return []
        from vm_iopolicy.hypervisors.xen.xl import config_files

        return config_files.watched(config_files.folders_of(host))

    def stop(self) -> None:
        if self._thread_watcher:
            self._thread_watcher.stop()
