"""Finds out whether a disk's throttle can be turned off without stopping its guest.

QEMU first waits for the disk's requests. Its counters show only completed requests, so they are
the same for an idle guest as for one that waits for dead storage.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from vm_iopolicy.engine.guest import GuestDisk
from vm_iopolicy.host import commands, datastores, hung_storage
from vm_iopolicy.host.block import disks, mounts
from vm_iopolicy.hypervisors.libvirt import direct_calls
from vm_iopolicy.hypervisors.libvirt.connection import DomainHandle, api
from vm_iopolicy.hypervisors.libvirt.xml.tree import child

NBD_PORT = "10809"
PROBE_TIMEOUT = 2.0  # In seconds.


class StorageCheck:
    """Checks one disk again and again."""

    def __init__(
        self, disk: GuestDisk, element: Element | None = None, may_probe: bool = True
    ) -> None:
        """`element` is its <disk>."""
        self._disk = disk
        self._element = element
        self.may_probe = may_probe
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
            if ask_storage(self._disk) or self._probe():
                return True
        except hung_storage.Hung:
            return False
        counts = direct_calls.read_counters(domain.handle, self._disk.name).counts
        self._requests = counts["reads"] + counts["writes"]
        return before is not None and self._requests > before

    def _probe(self) -> bool:
        """Send a request to each ZFS pool and NBD export, if the disk has no other such storage.

        This is not tried again after a failure. When a link comes back, a new connection works at
        once, but QEMU's own can wait for another minute before it sends its requests again.
        """
        if not self.may_probe:
            return False
        self.may_probe = False
        sources = [] if self._element is None else self._element.iter("source")
        reads = [argv for source in sources if (argv := _read_from_nbd(source))]
        layers = self._disk.layers()
        syncs = [_sync_pool(each.path) for each in layers if each.path and not _ask(each.path)]
        if len(reads) != sum(not each.path for each in layers) or not all(syncs):
            return False
        try:
            for argv in dict.fromkeys(reads + syncs):
                commands.run(*argv, timeout=PROBE_TIMEOUT)
        except commands.CommandFailed:
            return False
        self.may_probe = True
        return True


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


def _read_from_nbd(source: Element) -> Sequence[str]:
    """Return the command that reads one sector of an NBD export, or nothing for other storage."""
    host = child(source, "host")
    if source.get("protocol") != "nbd" or source.get("tls") == "yes" or host is None:
        return ()
    server = {"type": "inet", "host": host.get("name"), "port": host.get("port", NBD_PORT)}
    if socket := host.get("socket"):
        server = {"type": "unix", "path": socket}
    export = json.dumps({"driver": "nbd", "server": server, "export": source.get("name", "")})
    return "qemu-io", "--read-only", "--cmd", "read 0 512", f"json:{export}"


def _sync_pool(path: str) -> Sequence[str]:
    """Return the command that waits for a ZFS pool's disks. A read could come from its cache."""
    found = datastores.locate(path).datastores
    is_on_pool = [each.kind for each in found] == [datastores.ZPOOL]
    return ("zpool", "sync", found[0].name) if is_on_pool else ()
