"""Runs our copier on the images of one migration, from the copy until the guest has moved."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import ExitStack

from vm_iopolicy.host.block import disks
from vm_iopolicy.migration.channel import Route
from vm_iopolicy.migration.copier import session
from vm_iopolicy.migration.copier.copier import WRITES_INTERVAL, Copier
from vm_iopolicy.migration.copier.disks import Piece
from vm_iopolicy.migration.copier.stream import Bandwidth
from vm_iopolicy.migration.image import BY_QEMU, COPIED, CREATED, MIRRORED, Image
from vm_iopolicy.migration.nbd_relay import MirroredDisk, Relay
from vm_iopolicy.migration.options import LINK_TIMEOUT
from vm_iopolicy.migration.source import Source
from vm_iopolicy.storage import device_mapper
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.threads import in_background

SECTORS_WRITTEN = 6  # Its column in a block device's statistics.


class DiskCopy:
    """The constructor starts the logins, so that they overlap with the steps before the copy.

    `watch` is called often, with the bytes that are done and the total. It may raise to stop.
    """

    def __init__(self, source: Source, route: Route, watch: Callable[[int, int], None]) -> None:
        self._source, self._watch = source, watch
        self._images = [image for image in source.journal.image_list if image.method in CREATED]
        self._stack = ExitStack()
        self._channels = session.log_in(route) if self._images else None
        self._copier: Copier | None = None
        self._in_use = threading.Lock()  # The hypervisor calls from several threads.
        self._writes_due = 0.0
        self._versions: dict[str, object] = {}
        self._bandwidth = Bandwidth(source.options.bandwidth)
        # The disks that QEMU copies, and the relays that carry them.
        self.mirrored: dict[str | None, MirroredDisk] = {}
        self.link_timeout = source.options.link_timeout
        self.relays: list[Relay] = []

    @property
    def sent(self) -> int:
        """The bytes of data that have been sent, without zeros."""
        return self._bandwidth.sent + sum(disk.sent for disk in self.mirrored.values())

    def copy(self, empty: list[str], is_resumed: bool) -> None:
        """`empty` names the disks whose new images read as zeros."""
        if not self._channels:
            return
        for image in self._images:
            if image.method == BY_QEMU:
                size, is_empty = image.virtual_size or image.size, image.disk in empty
                has_old_data = not (is_empty or image.virtual_size)
                self.mirrored[image.disk] = MirroredDisk(size, is_empty, has_old_data)
        self._versions = self._current_versions()
        migration_id = self._source.journal.id
        sources = [image.as_disk(image.source) for image in self._images]
        targets = [image.as_disk(image.incoming_path(migration_id)) for image in self._images]
        writers, readers = self._stack.enter_context(
            session.open_pools(self._channels, sources, targets, self._bandwidth)
        )
        self._copier = Copier(sources, writers, readers, self._barrier, self._report, self._writes)
        self._copier.copy(self._with_method(MIRRORED, COPIED), is_resumed)
        self._source.check_writes(thoroughly=True)

    def compare(self) -> None:
        """Compare what QEMU has copied."""
        with self._in_use:
            if self._copier and (by_qemu := self._with_method(BY_QEMU)):
                self._copier.compare(by_qemu, self._is_discarded)

    def compare_writes(self) -> None:
        """Call this often while the hypervisor works. It returns at once unless it is due."""
        if self._copier and time.monotonic() > self._writes_due and self._in_use.acquire(False):
            try:
                self._copier.compare_writes()
                self._writes_due = time.monotonic() + WRITES_INTERVAL
            finally:
                self._in_use.release()

    def finish(self) -> None:
        """The guest must be stopped. Raise Error unless the destination has all of its writes."""
        with self._in_use:
            if self._copier:
                self._copier.finish()
        self._source.check_writes(thoroughly=True)
        for path, version in self._current_versions().items():
            if version != self._versions[path]:
                raise Error(f"something has written to {path} during the copy", "run migrate again")

    def finish_in_time(self) -> None:
        """Do the same for a guest that is waiting, and that a hung disk must not hold for ever."""
        finishing, seconds = in_background(self.finish), max(self.link_timeout, LINK_TIMEOUT)
        if not futures.wait([finishing], seconds).done:
            hint = "check the destination's disk, or raise --link-timeout"
            raise Error(f"the last check of the copies has taken more than {seconds} s", hint)
        finishing.result()

    def close(self) -> None:
        if self._channels:
            self._channels.close()
        self._stack.close()

    def _with_method(self, *methods: str) -> list[int]:
        return [index for index, image in enumerate(self._images) if image.method in methods]

    def _barrier(self) -> None:
        self._source.check_writes(thoroughly=False)
        self._source.drain_writes()
        for relay in self.relays:
            relay.flush()

    def _writes(self) -> Iterator[Piece]:
        """A qcow2 image is left out, since its reader would not see the latest metadata."""
        for index, image in enumerate(self._images):
            if image.method == MIRRORED:
                yield from (Piece(index, *write) for write in self._source.take_writes())
            elif image.method == BY_QEMU and not image.virtual_size:
                yield from (Piece(index, *each) for each in self.mirrored[image.disk].take_writes())

    def _current_versions(self) -> dict[str, object]:
        return {each.source: _version(each) for each in self._images if each.method == COPIED}

    def _is_discarded(self, piece: Piece) -> bool:
        disk = self.mirrored.get(self._images[piece.disk].disk)
        return disk is not None and not any(disk.discarded.outside(piece.offset, piece.length))

    def _report(self, done: int, total: int) -> None:
        self._source.check_writes(thoroughly=False)
        self._watch(done, total)


def _version(image: Image) -> object:
    """Return a value that changes when something writes to the image, as guestfish would."""
    if image.is_file:
        found = os.stat(image.source)
        return found.st_ino, found.st_mtime_ns
    counters = disks.attribute(device_mapper.kernel_name(image.source), "stat").split()
    return counters[SECTORS_WRITTEN:][:1]
