"""Runs our copier on the images of one migration, from the copy until the guest has moved."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from vm_iopolicy.migration.channel import Route
from vm_iopolicy.migration.copier import session
from vm_iopolicy.migration.copier.copier import Copier
from vm_iopolicy.migration.copier.disks import Piece
from vm_iopolicy.migration.copier.stream import Bandwidth
from vm_iopolicy.migration.image import BY_QEMU, COPIED, CREATED, MIRRORED
from vm_iopolicy.migration.nbd_relay import MirroredDisk, Relay
from vm_iopolicy.migration.source import Source


class DiskCopy:
    """`empty` names the disks whose new images read as zeros.

    `watch` is called often, with the bytes that are done and the total. It may raise to stop.
    """

    def __init__(
        self, source: Source, route: Route, empty: list[str], watch: Callable[[int, int], None]
    ) -> None:
        self._source, self._route, self._watch = source, route, watch
        self._images = [image for image in source.journal.image_list if image.method in CREATED]
        self._stack = ExitStack()
        self._copier: Copier | None = None
        self._bandwidth = Bandwidth(source.options.bandwidth)
        # The disks that QEMU copies, and the relays that carry them.
        self.mirrored = {
            image.disk: MirroredDisk(image.virtual_size or image.size, image.disk in empty)
            for image in self._images
            if image.method == BY_QEMU
        }
        self.link_timeout = source.options.link_timeout
        self.relays: list[Relay] = []

    @property
    def sent(self) -> int:
        """The bytes of data that have been sent, without zeros."""
        return self._bandwidth.sent + sum(disk.sent for disk in self.mirrored.values())

    def copy(self, is_resumed: bool) -> None:
        if not self._images:
            return
        migration_id = self._source.journal.id
        opening = session.open_copier(
            self._route,
            [image.as_disk(image.source) for image in self._images],
            [image.as_disk(image.incoming_path(migration_id)) for image in self._images],
            self._bandwidth,
            self._barrier,
            self._report,
        )
        self._copier = self._stack.enter_context(opening)
        self._copier.copy(self._with_method(MIRRORED, COPIED), is_resumed)
        self._source.check_writes(thoroughly=True)

    def compare(self) -> None:
        """Compare what QEMU has copied."""
        if self._copier and (disks := self._with_method(BY_QEMU)):
            self._copier.compare(disks, self._is_discarded)

    def finish(self) -> None:
        """The guest must be stopped. Raise Error unless the destination has all of its writes."""
        if self._copier:
            self._copier.finish()
        self._source.check_writes(thoroughly=True)

    def close(self) -> None:
        self._stack.close()

    def _with_method(self, *methods: str) -> list[int]:
        return [index for index, image in enumerate(self._images) if image.method in methods]

    def _barrier(self) -> None:
        self._source.check_writes(thoroughly=False)
        self._source.drain_writes()
        for relay in self.relays:
            relay.flush()

    def _is_discarded(self, piece: Piece) -> bool:
        disk = self.mirrored.get(self._images[piece.disk].disk)
        return disk is not None and not any(disk.discarded.outside(piece.offset, piece.length))

    def _report(self, done: int, total: int) -> None:
        self._source.check_writes(thoroughly=False)
        self._watch(done, total)
