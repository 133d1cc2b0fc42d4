"""Copies disks and compares the copies, while a guest's writes are mirrored to both hosts.

The copier can overwrite a mirrored write with older data that it had read before. It therefore
trusts a piece only if both hosts have the same digest for it, read after a *barrier* that came
after its own last write to that piece. The barrier waits for the guest's writes in flight. Any
later write reaches both hosts, so the piece stays the same on both.

A piece that differs is copied again, and then compared in smaller parts. What the guest rewrites
too often to be compared is left for `finish`, which runs while the guest is stopped.

What the guest writes to a piece after its comparison is compared too, in case the destination's
disk alters it. Of a guest that writes very much, that is a sample.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent import futures

from vm_iopolicy.migration.copier.disks import Disk, Piece
from vm_iopolicy.migration.copier.stream import Batch, Pool, Stream
from vm_iopolicy.storage.block_io import BLOCK, CHUNK
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.threads import in_background
from vm_iopolicy.util.units import MIB, round_size, round_up

BATCH_BYTES, BATCH_PIECES = 32 * MIB, 1024
# The guest's requests wait during a barrier, so rounds are few. Each compares this many new bytes,
# or a part of a smaller copy. The last round is the only one that the copy does not overlap.
ROUND_BYTES, FEWEST_ROUNDS = 4096 * MIB, 8
# Seconds between two comparisons of the guest's latest writes.
WRITES_INTERVAL = 1.0
# The rounds after the last new byte. Three take a chunk down to single blocks.
LAST_ROUNDS = 5
PARTS = 16
# With more differing pieces than this, they are not split any further.
MOST_TO_SPLIT = 4096
# If more than this differs twice in a row, the guest would be stopped for too long in `finish`.
MOST_DIFFERING = 256 * MIB
# The most of the guest's writes that are compared at a time. The handover may have to wait for it.
REWRITTEN_BYTES, REWRITTEN_PIECES = 8 * MIB, 256


class Differs(Error):
    pass


class Copier:
    """`barrier` returns once the guest's writes in flight have reached both hosts.

    `watch` is called often, with the bytes that are done and the total. It may raise to stop.
    `writes` returns where the guest has written since the last call.
    """

    def __init__(
        self,
        disks: Sequence[Disk],
        writers: Pool,
        readers: Pool,
        barrier: Callable[[], None],
        watch: Callable[[int, int], None],
        writes: Callable[[], Iterable[Piece]] = tuple,
    ) -> None:
        self._disks, self._writers, self._readers = disks, writers, readers
        self._barrier, self._watch, self._writes = barrier, watch, writes
        self._differing: list[Piece] = []
        self._rewritten: list[Piece] = []  # The guest's writes that differed in `compare_writes`.
        self._compared = [0] * len(disks)  # For each disk, the byte up to which it was compared.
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
        enough = min(ROUND_BYTES, self._total // FEWEST_ROUNDS)
        while compared < self._total:
            is_behind = self._done - compared >= ROUND_BYTES
            if is_written := futures.wait([writing], 0 if is_behind else WRITES_INTERVAL).done:
                writing.result()
            self._report()
            if is_written or self._done - compared > enough:
                fresh = _take(chunks, min(ROUND_BYTES, self._done - compared))
                self._round(fresh, repair=self._copied_disks)
                compared += _size(fresh)
            else:
                self.compare_writes()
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

    def compare_writes(self) -> None:
        """Compare the guest's latest writes. One that was still in flight gets another try."""
        pieces = dict.fromkeys([*self._rewritten, *self._latest_writes()])
        self._rewritten = self._compare(pieces, counts=False, reports=False)
        self._check_amount(self._rewritten)

    def finish(self) -> None:
        """Make sure that the copies are the same, and on their disks. Nothing else may write."""
        self._differing += self._compare(self._rewritten, counts=False)
        self._rewritten, self._writes = [], tuple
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
        self.compare_writes()
        self._differing, self._rewritten = [*self._differing, *self._rewritten], []
        self._barrier()
        for stream in self._readers.streams:
            stream.reopen_images()
        again = self._compare(self._in_smaller_parts(), counts=False)
        self._check_amount(again)
        self._differing = list(dict.fromkeys(again)) + self._compare(fresh, counts)
        for piece in fresh:
            self._compared[piece.disk] = piece.offset + piece.length
        to_copy = (piece for piece in self._differing if piece.disk in repair)
        for _ in self._readers.map(Stream.copy, _batches(to_copy)):
            self._report()

    def _check_amount(self, differing: list[Piece]) -> None:
        if (size := _size(differing)) > MOST_DIFFERING:
            raise Differs(
                f"{round_size(size)} of the copy of {self._disks[differing[0].disk].path} "
                "keeps differing from the original",
                "check the destination's disk; if it is healthy, wait until the guest writes less",
            )

    def _latest_writes(self) -> list[Piece]:
        """Return whole blocks, the newest first. The rounds have yet to reach the other writes."""

        def pieces() -> Iterator[Piece]:
            for disk, offset, length in reversed(dict.fromkeys(self._writes())):
                start = offset // BLOCK * BLOCK
                end = min(round_up(offset + length, BLOCK), self._compared[disk])
                yield from Piece(disk, start, end - start).split(CHUNK)

        return _take(pieces(), REWRITTEN_BYTES, REWRITTEN_PIECES)

    def _compare(self, pieces: Iterable[Piece], counts: bool, reports: bool = True) -> list[Piece]:
        found = []
        for batch, differing in self._readers.map(Stream.differing, _batches(pieces)):
            found += [piece for piece in differing if not self._may_differ(piece)]
            self._done += _size(batch) if counts else 0
            if reports:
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
