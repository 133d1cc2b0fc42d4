"""Copies disks and compares the copies, while a guest's writes are mirrored to both hosts.

The copier can overwrite a mirrored write with older data that it had read before. It therefore
trusts a piece only if both hosts have the same digest for it, read after a *barrier* that came
after its own last write to that piece. The barrier waits for the guest's writes in flight. Any
later write reaches both hosts, so the piece stays the same on both.

A piece that differs is copied again, and then compared in smaller parts. What the guest rewrites
too often to be compared is left for `finish`, which runs while the guest is stopped.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent import futures

from vm_iopolicy.migration.copier.disks import Disk, Piece
from vm_iopolicy.migration.copier.stream import Batch, Pool, Stream
from vm_iopolicy.storage.block_io import BLOCK, CHUNK
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.threads import in_background
from vm_iopolicy.util.units import MIB, round_size

BATCH_BYTES, BATCH_PIECES = 32 * MIB, 1024
# The guest's requests wait during a barrier, so there are this many seconds between two.
ROUND_SECONDS = 2.0
# The most new bytes that one round compares.
ROUND_BYTES = 4096 * MIB
# The rounds after the last new byte. Three take a chunk down to single blocks.
LAST_ROUNDS = 5
PARTS = 16
# With more differing pieces than this, they are not split any further.
MOST_TO_SPLIT = 4096
# If more than this differs twice in a row, the guest would be stopped for too long in `finish`.
MOST_DIFFERING = 256 * MIB


class Differs(Error):
    pass


class Copier:
    """`barrier` returns once the guest's writes in flight have reached both hosts.

    `watch` is called often, with the bytes that are done and the total. It may raise to stop.
    """

    def __init__(
        self,
        disks: Sequence[Disk],
        writers: Pool,
        readers: Pool,
        barrier: Callable[[], None],
        watch: Callable[[int, int], None],
    ) -> None:
        self._disks, self._writers, self._readers = disks, writers, readers
        self._barrier, self._watch = barrier, watch
        self._differing: list[Piece] = []
        self._copied_disks: set[int] = set()
        self._may_differ: Callable[[Piece], bool] = lambda _: False
        self._done = self._total = 0

    def copy(self, disks: Collection[int], is_resumed: bool) -> None:
        """Copy these disks. With `is_resumed`, send only what the destination lacks."""
        self._copied_disks.update(disks)
        self._done, self._total = 0, sum(self._disks[disk].size for disk in disks)
        task = _copy_differing if is_resumed else Stream.copy
        writing = in_background(self._write_all, disks, task)
        chunks, compared = self._chunks(disks), 0
        while compared < self._total:
            is_behind = self._done - compared >= ROUND_BYTES
            if futures.wait([writing], 0 if is_behind else ROUND_SECONDS).done:
                writing.result()
            self._report()
            if fresh := _take(chunks, min(ROUND_BYTES, self._done - compared)):
                self._round(fresh, repair=self._copied_disks)
                compared += _size(fresh)
        self._last_rounds()
        self.flush()

    def compare(self, disks: Collection[int], may_differ: Callable[[Piece], bool]) -> None:
        """Compare disks that QEMU has copied, and to which it mirrors the guest's writes."""
        self._may_differ = may_differ
        self._done, self._total = 0, sum(self._disks[disk].size for disk in disks)
        chunks = self._chunks(disks)
        while fresh := _take(chunks, ROUND_BYTES):
            self._round(fresh, repair=self._copied_disks, counts=True)
        self._last_rounds()

    def finish(self) -> None:
        """Make sure that the copies are the same, and on their disks. Nothing else may write."""
        raw = {index for index, disk in enumerate(self._disks) if disk.format == "raw"}
        # The first round repairs what differs, and the second one checks the repairs.
        for repair in (raw, ()):
            if self._differing:
                self._round([], repair)
        if self._differing:
            piece = self._differing[0]
            raise Differs(
                f"the copy of {self._disks[piece.disk].path} differs from the original at byte "
                f"{piece.offset}"
            )
        self.flush()

    def flush(self) -> None:
        self._readers.streams[0].flush(range(len(self._disks)))

    def _write_all(self, disks: Collection[int], task: Callable[[Stream, Batch], None]) -> None:
        for batch, _ in self._writers.map(task, _batches(self._chunks(disks))):
            self._done += _size(batch)

    def _last_rounds(self) -> None:
        for _ in range(LAST_ROUNDS):
            if self._differing:
                self._round([], repair=self._copied_disks)

    def _round(self, fresh: list[Piece], repair: Collection[int], counts: bool = False) -> None:
        """Compare the fresh pieces and those that differed before. Copy again what differs."""
        self._barrier()
        for stream in self._readers.streams:
            stream.reopen_images()
        again = self._compare(self._in_smaller_parts(), counts=False)
        if _size(again) > MOST_DIFFERING:
            raise Differs(
                f"{round_size(_size(again))} of the copy of {self._disks[again[0].disk].path} "
                "keeps differing from the original",
                "check the destination's disk; if it is healthy, wait until the guest writes less",
            )
        self._differing = again + self._compare(fresh, counts)
        to_copy = (piece for piece in self._differing if piece.disk in repair)
        for _ in self._readers.map(Stream.copy, _batches(to_copy)):
            self._report()

    def _compare(self, pieces: Iterable[Piece], counts: bool) -> list[Piece]:
        found = []
        for batch, differing in self._readers.map(Stream.differing, _batches(pieces)):
            found += [piece for piece in differing if not self._may_differ(piece)]
            self._done += _size(batch) if counts else 0
            self._report()
        return found

    def _in_smaller_parts(self) -> Iterator[Piece]:
        parts = PARTS if len(self._differing) <= MOST_TO_SPLIT else 1
        for piece in self._differing:
            yield from piece.split(max(BLOCK, piece.length // parts // BLOCK * BLOCK))

    def _chunks(self, disks: Collection[int]) -> Iterator[Piece]:
        for disk in disks:
            yield from Piece(disk, 0, self._disks[disk].size).split(CHUNK)

    def _report(self) -> None:
        self._watch(self._done, self._total)


def _copy_differing(stream: Stream, batch: Batch) -> None:
    stream.copy(stream.differing(batch))


def _batches(pieces: Iterable[Piece]) -> Iterator[Batch]:
    remaining = iter(pieces)
    while batch := _take(remaining, BATCH_BYTES, BATCH_PIECES):
        yield batch


def _take(pieces: Iterator[Piece], size: int, count: int | None = None) -> list[Piece]:
    """Take pieces until they have `size` bytes, or until there are `count` of them."""
    taken: list[Piece] = []
    while size > 0 and len(taken) != count and (piece := next(pieces, None)):
        taken.append(piece)
        size -= piece.length
    return taken


def _size(pieces: Iterable[Piece]) -> int:
    return sum(piece.length for piece in pieces)
