"""Finds out whether a disk's throttle can be turned off without stopping its guest.

QEMU first waits for the disk's requests. Its counters show only completed requests, so they are
the same for an idle guest as for one that waits for dead storage.
"""

from __future__ import annotations

from vm_iopolicy.engine.guest import GuestDisk
from vm_iopolicy.host import hung_storage
from vm_iopolicy.host.block import disks, mounts
from vm_iopolicy.hypervisors.libvirt import direct_calls
from vm_iopolicy.hypervisors.libvirt.connection import DomainHandle, api


class StorageCheck:
    """Checks one disk again and again."""

    def __init__(self, disk: GuestDisk) -> None:
        self._disk = disk
        self._requests: float | None = None

    def is_safe(self, domain: DomainHandle) -> bool:
        """This can wait long for the storage, but never makes QEMU wait for it."""
        before, self._requests = self._requests, None
        if domain.is_stuck():
            return False
        # QEMU completes all requests before a guest counts as paused.
        if domain.handle.state()[0] == api.VIR_DOMAIN_PAUSED:
            return True
        try:
            if ask_storage(self._disk):
                return True
        except hung_storage.Hung:
            return False
        counts = direct_calls.read_counters(domain.handle, self._disk.name).counts
        self._requests = counts["reads"] + counts["writes"]
        return before is not None and self._requests > before


def ask_storage(disk: GuestDisk) -> bool:
    """Raise Hung if the disk's storage does not answer. Return whether all of it could be asked."""
    asked = [layer.path and _ask(layer.path) for layer in disk.layers()]
    return all(asked)


def _ask(path: str) -> bool:
    if mount := mounts.hung_mount(path):
        raise hung_storage.Hung(f"{mount.point} does not answer")
    beneath = disks.locate(path).disks
    for disk in beneath:
        hung_storage.check(disk.number, with_request=True)
    return bool(beneath) or mounts.is_served(path)
