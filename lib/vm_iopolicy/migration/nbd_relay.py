"""Passes QEMU's mirror of one disk on to the destination's QEMU. The two speak NBD.

QEMU sends every zero of a block device, and the destination would allocate room for it. The relay
sends zeros as a short request, or not at all where the new image is still empty. It also notices a
destination that has stopped answering, for which QEMU would wait for ever.

One of QEMU's requests becomes any number of ours, and is answered when all of those are.
"""

from __future__ import annotations

import itertools
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vm_iopolicy.migration.copier.disks import GRANULE, runs
from vm_iopolicy.storage import block_io
from vm_iopolicy.util.byte_streams import Duplex
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.threads import in_background
from vm_iopolicy.util.units import MIB

GREETING_BYTES, CLIENT_FLAGS_BYTES = 18, 4
OPTION, OPTION_REPLY = struct.Struct("!8sII"), struct.Struct("!QIII")
OPTION_REPLY_MAGIC = 0x3E889045565A9
GO, STRUCTURED_REPLY, EXTENDED_HEADERS = 7, 8, 11
ACK, IS_ERROR, UNSUPPORTED = 1, 1 << 31, 1 << 31 | 1
# A request has its magic, flags, command, cookie, offset and length. A reply has its magic, error
# and cookie.
REQUEST, REPLY = struct.Struct("!IHHQQI"), struct.Struct("!IIQ")
REQUEST_MAGIC, REPLY_MAGIC = 0x25609513, 0x67446698
WRITE, FLUSH, TRIM, WRITE_ZEROES = 1, 3, 4, 6
# A disk that has to write zeros out must still answer well within the link timeout.
LONGEST_ZEROES = 32 * MIB
WRITES_KEPT = 1024
Part = tuple[int, int, int, bytes | memoryview]  # A command, its offset and length, and its data.


class Granules:
    """A set of the granules of a disk."""

    def __init__(self, size: int, is_full: bool = False) -> None:
        self._members = bytearray([is_full]) * (size // GRANULE + 1)

    def put(self, offset: int, length: int, is_member: bool) -> None:
        """Add the granules that the range covers whole, or remove all that it touches."""
        first, end = offset // GRANULE, -(-(offset + length) // GRANULE)
        if is_member:
            first, end = -(-offset // GRANULE), (offset + length) // GRANULE
        self._members[first : max(first, end)] = bytes([is_member]) * (end - first)

    def outside(self, offset: int, length: int) -> Iterator[tuple[int, int]]:
        """Yield the offset and length of each part of the range that is not in the set."""
        granule, end = offset // GRANULE, -(-(offset + length) // GRANULE)
        while (first := self._members.find(0, granule, end)) >= 0:
            granule = found if (found := self._members.find(1, first, end)) >= 0 else end
            start = max(offset, first * GRANULE)
            yield start, min(offset + length, granule * GRANULE) - start


class MirroredDisk:
    """What the relay knows about the destination's image. An empty one reads as zeros.

    With `has_old_data`, it is a new LV that still holds what a deleted one has left.
    """

    def __init__(self, size: int, is_empty: bool, has_old_data: bool = False) -> None:
        self.empty = Granules(size, is_empty)
        self.overwritten = Granules(size, not has_old_data)
        self.writes: deque[tuple[int, int]] = deque(maxlen=WRITES_KEPT)
        # The guest has discarded these, so the two hosts may rightly differ there.
        self.discarded = Granules(size)
        self.sent = 0

    def take_writes(self) -> list[tuple[int, int]]:
        """Return the offset and length of the latest writes, and forget them."""
        return [self.writes.popleft() for _ in range(len(self.writes))]


@dataclass
class _Pending:
    """A request that is not answered yet. `left` counts our requests for it."""

    answer: Callable[[int], None]
    is_flush: bool
    left: int = 1
    error: int = 0


class Relay:
    """`disk_of` returns the disk for the name of an export."""

    def __init__(
        self, qemu: Duplex, target: Duplex, disk_of: Callable[[str], MirroredDisk]
    ) -> None:
        self._qemu, self._target, self._disk_of = qemu, target, disk_of
        self._cookies = itertools.count(1)
        self._pending: dict[int, _Pending] = {}
        self._sending, self._answering = threading.Lock(), threading.RLock()
        self._heard_at = time.monotonic()
        self._has_ended = threading.Event()

    def run(self) -> None:
        """Return when either side has disconnected."""
        try:
            disk = self._disk_of(self._negotiate())
            in_background(self._pass_replies).add_done_callback(lambda _: self.interrupt())
            self._pass_requests(disk)
        except (EOFError, OSError):
            pass  # QEMU reports the failed mirror.
        finally:
            self._has_ended.set()
            self.interrupt()

    def interrupt(self) -> None:
        """End the mirror."""
        self._qemu.interrupt()
        self._target.interrupt()

    @property
    def silence(self) -> float:
        """The seconds for which a write has waited without any answer."""
        with self._answering:
            is_waiting = any(not each.is_flush for each in self._pending.values())
            is_waiting &= not self._has_ended.is_set()
            return time.monotonic() - self._heard_at if is_waiting else 0

    def flush(self) -> None:
        """Make the destination write out its qcow2 metadata. QEMU's mirror seldom asks for that."""
        errors: list[int] = []
        if not self._has_ended.is_set():
            self._forward(_Pending(errors.append, is_flush=True), 0, [(FLUSH, 0, 0, b"")])
        while not (errors or self._has_ended.wait(0.01)):
            continue
        if any(errors):
            raise Error("the destination cannot flush its copy")

    def _negotiate(self) -> str:
        """Pass the handshake on, and return the export's name. Only simple replies are allowed."""
        qemu, target = self._qemu, self._target
        _send(qemu, _read(target, GREETING_BYTES))
        _send(target, _read(qemu, CLIENT_FLAGS_BYTES))
        while True:
            _, option, length = OPTION.unpack(head := _read(qemu, OPTION.size))
            data = _read(qemu, length)
            if option in (STRUCTURED_REPLY, EXTENDED_HEADERS):
                _send(qemu, OPTION_REPLY.pack(OPTION_REPLY_MAGIC, option, UNSUPPORTED, 0))
                continue
            _send(target, head + data)
            kind = 0
            while kind != ACK and not kind & IS_ERROR:
                *_, kind, length = OPTION_REPLY.unpack(head := _read(target, OPTION_REPLY.size))
                _send(qemu, head + _read(target, length))
            if (option, kind) == (GO, ACK):
                return data[4 : 4 + int.from_bytes(data[:4])].decode()

    def _pass_requests(self, disk: MirroredDisk) -> None:
        while True:
            _, flags, command, cookie, offset, length = REQUEST.unpack(
                _read(self._qemu, REQUEST.size)
            )
            if command not in (WRITE, WRITE_ZEROES, FLUSH, TRIM):
                return  # A mirror sends nothing else, except the request to disconnect.
            data = memoryview(_read(self._qemu, length if command == WRITE else 0))
            if command != FLUSH:
                disk.discarded.put(offset, length, command == TRIM)
            pending = _Pending(self._answer_to(cookie), command == FLUSH)
            self._forward(pending, flags, list(_parts(disk, command, offset, length, data)))

    def _answer_to(self, cookie: int) -> Callable[[int], None]:
        return lambda error: _send(self._qemu, REPLY.pack(REPLY_MAGIC, error, cookie))

    def _forward(self, pending: _Pending, flags: int, parts: list[Part]) -> None:
        with self._sending:
            for command, offset, length, data in parts:
                with self._answering:
                    if not self.silence:
                        self._heard_at = time.monotonic()
                    self._pending[cookie := next(self._cookies)] = pending
                    pending.left += 1
                head = REQUEST.pack(REQUEST_MAGIC, flags, command, cookie, offset, length)
                self._target.writer.write(head)
                self._target.writer.write(data)
            self._target.writer.flush()
        self._count_down(pending, 0)

    def _pass_replies(self) -> None:
        while True:
            _, error, cookie = REPLY.unpack(_read(self._target, REPLY.size))
            with self._answering:
                self._heard_at = time.monotonic()
                pending = self._pending.pop(cookie)
            self._count_down(pending, error)

    def _count_down(self, pending: _Pending, error: int) -> None:
        with self._answering:
            pending.left, pending.error = pending.left - 1, pending.error or error
            if not pending.left:
                pending.answer(pending.error)


def _parts(
    disk: MirroredDisk, command: int, offset: int, length: int, data: memoryview
) -> Iterator[Part]:
    if command == TRIM:
        # QEMU does not copy what the guest has discarded, and a disk may ignore the discard.
        for old in list(disk.overwritten.outside(offset, length)):
            yield from _parts(disk, WRITE_ZEROES, *old, data)
    if command in (FLUSH, TRIM):
        yield command, offset, length, b""
        return
    disk.overwritten.put(offset, length, True)
    disk.writes.append((offset, length))
    for start, size, is_zero in runs(data) if command == WRITE else [(0, length, True)]:
        if is_zero:
            for written in disk.empty.outside(offset + start, size):
                for at, count in block_io.chunks(*written, LONGEST_ZEROES):
                    yield WRITE_ZEROES, at, count, b""
        else:
            disk.empty.put(offset + start, size, False)
            disk.sent += size
            yield WRITE, offset + start, size, data[start : start + size]


def _read(source: Duplex, count: int) -> bytes:
    if len(data := source.reader.read(count)) < count:
        raise EOFError
    return data


def _send(sink: Duplex, data: bytes) -> None:
    sink.writer.write(data)
    sink.writer.flush()
