"""Opens the disks of a copy, and finds the data in them. Both hosts use this module."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vm_iopolicy.storage import block_io, qcow2_reader

# Zeros are skipped in units of this size. It is the smallest chunk that a thin pool can have.
GRANULE = 64 << 10
DIGEST_OF_ZEROS = 0


class Disk(NamedTuple):
    path: str
    size: int
    # With "qcow2", the disk is what a guest sees in the image, and cannot be written.
    # With "raw", it is the bytes of the file or device, whatever they are.
    format: str = "raw"


class Piece(NamedTuple):
    """A range of bytes on one disk, which is given by its position in the list of disks."""

    disk: int
    offset: int
    length: int

    def split(self, size: int) -> Iterator[Piece]:
        for offset, length in block_io.chunks(self.offset, self.length, size):
            yield Piece(self.disk, offset, length)


class OpenDisks:
    """Opens each disk when it is first used. Only one thread may use an instance at a time."""

    def __init__(self, disks: Sequence[Disk], writable: bool) -> None:
        self._disks, self._writable = disks, writable
        self._devices: dict[int, block_io.Device] = {}
        self._images: dict[int, qcow2_reader.Reader] = {}

    def device(self, index: int) -> block_io.Device:
        if index not in self._devices:
            self._devices[index] = block_io.Device(self._disks[index].path, self._writable)
        return self._devices[index]

    def read(self, piece: Piece) -> memoryview | None:
        """Return at most a chunk of bytes, or None if they are all zero."""
        index, offset, length = piece
        disk = self._disks[index]
        if disk.format == "qcow2" and index not in self._images:
            self._images[index] = qcow2_reader.Reader(disk.path)
        reader = self._images.get(index) or self.device(index)
        if reader.is_hole(offset, length):
            return None
        data = reader.read(offset, length)
        return None if block_io.is_zero(data) else data

    def digest(self, piece: Piece) -> int:
        data = self.read(piece)
        return DIGEST_OF_ZEROS if data is None else block_io.digest(data)

    def zero(self, piece: Piece) -> None:
        """Write only where there is data, so that a sparse file or a thin volume does not grow."""
        if (data := self.read(piece)) is not None:
            for start, length, is_zero in runs(data):
                if not is_zero:
                    self.device(piece.disk).zero(piece.offset + start, length)

    def forget_images(self) -> None:
        """Close the qcow2 images, so that the next read sees their current metadata."""
        while self._images:
            self._images.popitem()[1].close()

    def close(self) -> None:
        self.forget_images()
        while self._devices:
            self._devices.popitem()[1].close()


def runs(data: memoryview) -> Iterator[tuple[int, int, bool]]:
    """Yield the start and length of each run of granules, and whether the run is all zeros."""
    start, was_zero = 0, block_io.is_zero(data[:GRANULE])
    for at in range(GRANULE, len(data), GRANULE):
        if block_io.is_zero(data[at : at + GRANULE]) != was_zero:
            yield start, at - start, was_zero
            start, was_zero = at, not was_zero
    yield start, len(data) - start, was_zero
