"""The source's end of a stream of the copier. `receiver` describes the requests."""

from __future__ import annotations

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from vm_iopolicy.migration.channel import Channel
from vm_iopolicy.migration.copier import receiver
from vm_iopolicy.migration.copier.disks import Disk, OpenDisks, Piece, runs
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.threads import in_background

T = TypeVar("T")
Batch = list[Piece]  # Each piece is at most one chunk.
NO_PIECE = Piece(0, 0, 0)


class Bandwidth:
    """Counts the bytes of data that all streams send, and holds them to a rate."""

    def __init__(self, rate: int | None) -> None:
        self.sent = 0
        self._rate = rate
        self._free_at = 0.0
        self._lock = threading.Lock()

    def take(self, count: int) -> None:
        with self._lock:
            self.sent += count
            if not self._rate:
                return
            start = max(self._free_at, time.monotonic())
            self._free_at = start + count / self._rate
        time.sleep(max(0, start - time.monotonic()))


class Stream:
    """Only one thread may use a stream at a time."""

    def __init__(self, channel: Channel, disks: Sequence[Disk], bandwidth: Bandwidth) -> None:
        self._channel, self._bandwidth = channel, bandwidth
        self._disks = OpenDisks(disks, writable=False)

    def close(self) -> None:
        self._disks.close()

    def copy(self, batch: Batch) -> None:
        """Return once the destination has written the pieces."""
        for piece in batch:
            if (data := self._disks.read(piece)) is None:
                self._send(receiver.ZERO, piece)
                continue
            for start, length, is_zero in runs(data):
                part = Piece(piece.disk, piece.offset + start, length)
                self._send(receiver.ZERO if is_zero else receiver.WRITE, part)
                if not is_zero:
                    self._bandwidth.take(length)
                    self._channel.write(data[start : start + length])
        self._end_batch()
        self._channel.read_answer()

    def differing(self, batch: Batch) -> Batch:
        """Return the pieces whose digests differ. The two hosts read at the same time."""
        for piece in batch:
            self._send(receiver.DIGEST, piece)
        self._end_batch()
        ours = [self._disks.digest(piece) for piece in batch]
        theirs = self._channel.read_answer()
        return [piece for piece, a, b in zip(batch, ours, theirs, strict=True) if a != b]

    def flush(self, disks: Iterable[int]) -> None:
        for disk in disks:
            self._send(receiver.FLUSH, Piece(disk, 0, 0))
        self._end_batch()
        self._channel.read_answer()

    def reopen_images(self) -> None:
        """The request goes out with the next batch."""
        self._disks.forget_images()
        self._send(receiver.REOPEN, NO_PIECE)

    def _send(self, kind: int, piece: Piece) -> None:
        self._channel.write(receiver.REQUEST.pack(kind, *piece))

    def _end_batch(self) -> None:
        self._send(receiver.END, NO_PIECE)
        self._channel.flush()


class Pool:
    """Spreads batches over several streams."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self.streams = streams
        self._is_closed = False
        self._idle: queue.SimpleQueue[Stream] = queue.SimpleQueue()
        for stream in streams:
            self._idle.put(stream)

    def map(
        self, task: Callable[[Stream, Batch], T], batches: Iterable[Batch]
    ) -> Iterator[tuple[Batch, T]]:
        """Yield each batch with its result, in order. Only a few batches are held at a time."""
        running: deque[tuple[Batch, Future[T]]] = deque()
        for batch in batches:
            running.append((batch, in_background(self._run, task, self._idle.get(), batch)))
            while running and (running[0][1].done() or len(running) > 4 * len(self.streams)):
                first, future = running.popleft()
                yield first, future.result()
        for first, future in running:
            yield first, future.result()

    def close(self) -> None:
        """Wait for the batches in progress, and close the source's disks."""
        self._is_closed = True
        for stream in [self._idle.get() for _ in self.streams]:
            stream.close()
            self._idle.put(stream)

    def _run(self, task: Callable[[Stream, Batch], T], stream: Stream, batch: Batch) -> T:
        try:
            if self._is_closed:
                raise Error("the copy has ended")
            return task(stream, batch)
        finally:
            self._idle.put(stream)
