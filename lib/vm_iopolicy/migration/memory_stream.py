"""Carries a guest's memory through a channel, and keeps little of it on the way.

QEMU stops the guest when it has little left to send, and counts what is in a buffer as sent. ssh
and its pipes buffer over 3 MiB, for which a slow link would keep the guest stopped much longer
than QEMU expects. So the destination acknowledges what it has passed on, and the source waits.

The memory itself goes as it is. Each reply is a header, and then any bytes from the destination's
QEMU. The header has the number of bytes passed on so far, and the number that follow it.
"""

from __future__ import annotations

import math
import struct
import threading
import time
from collections import deque
from io import BufferedIOBase

from vm_iopolicy.util import byte_streams
from vm_iopolicy.util.byte_streams import Duplex
from vm_iopolicy.util.units import MIB

HEADER = struct.Struct("!QI")
# The destination acknowledges at the latest when it has passed on this many more bytes.
STEP = MIB // 8
SMALLEST_WINDOW = 2 * STEP
# For how many seconds memory may wait in buffers, beyond what the link's round trip needs.
QUEUE_SECONDS = 0.05


class Window:
    """Allows as many bytes on the way as the link has carried in the last moment."""

    def __init__(self) -> None:
        self._sent = self._acknowledged = 0
        self._size = SMALLEST_WINDOW
        self._round_trip = math.inf
        # Each has a time, and the total of the bytes until then.
        self._sends: deque[tuple[float, int]] = deque()
        self._acknowledgements: deque[tuple[float, int]] = deque([(-math.inf, 0)])

    @property
    def room(self) -> int:
        return self._size - (self._sent - self._acknowledged)

    def record_send(self, now: float, count: int) -> None:
        self._sent += count
        self._sends.append((now, self._sent))

    def record_acknowledgement(self, now: float, total: int) -> None:
        self._acknowledged = total
        while self._sends and self._sends[0][1] <= total:
            self._round_trip = min(self._round_trip, now - self._sends.popleft()[0])
        recent = self._acknowledgements
        recent.append((now, total))
        # What arrives in two round trips lets the window grow until the link is full.
        while recent[1][0] < now - 2 * self._round_trip - QUEUE_SECONDS:
            recent.popleft()
        self._size = max(SMALLEST_WINDOW, total - recent[0][1])


def send(qemu: Duplex, channel: Duplex) -> None:
    """Return when both directions have ended, or one has failed."""
    window, changed = Window(), threading.Condition()
    has_ended = False

    def pass_memory(reader: BufferedIOBase, writer: BufferedIOBase) -> None:
        while data := reader.read1(SMALLEST_WINDOW):
            with changed:
                changed.wait_for(lambda: window.room > 0 or has_ended)
                window.record_send(time.monotonic(), len(data))
            writer.write(data)
            writer.flush()

    def pass_replies(reader: BufferedIOBase, writer: BufferedIOBase) -> None:
        nonlocal has_ended
        try:
            while len(header := reader.read(HEADER.size)) == HEADER.size:
                total, length = HEADER.unpack(header)
                with changed:
                    window.record_acknowledgement(time.monotonic(), total)
                    changed.notify()
                writer.write(reader.read(length))
                writer.flush()
        finally:
            with changed:
                has_ended = True
                changed.notify()

    byte_streams.join(qemu, channel, pass_memory, pass_replies)


def receive(channel: Duplex, qemu: Duplex) -> None:
    """Return when both directions have ended, or one has failed."""
    replying = threading.Lock()
    total, has_ended = 0, False

    def reply(data: bytes) -> None:
        with replying:
            if not has_ended:
                channel.writer.write(HEADER.pack(total, len(data)) + data)
                channel.writer.flush()

    def pass_memory(reader: BufferedIOBase, writer: BufferedIOBase) -> None:
        nonlocal total
        acknowledged = 0
        while data := reader.read1(MIB):
            writer.write(data)
            writer.flush()
            total += len(data)
            if total - acknowledged >= STEP:
                acknowledged = total
                reply(b"")

    def pass_replies(reader: BufferedIOBase, _: BufferedIOBase) -> None:
        nonlocal has_ended
        while data := reader.read1(MIB):
            reply(data)
        with replying:
            has_ended = True

    byte_streams.join(channel, qemu, pass_memory, pass_replies)
