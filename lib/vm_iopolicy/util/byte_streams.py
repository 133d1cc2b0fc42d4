"""Passes bytes between two connections, such as a socket and the pipes of a process."""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextlib import suppress
from io import BufferedIOBase
from typing import cast

from vm_iopolicy.util.threads import in_background
from vm_iopolicy.util.units import MIB

Forward = Callable[[BufferedIOBase, BufferedIOBase], None]


class Duplex:
    """A connection with a buffered file for each direction. Each may have a thread of its own."""

    reader: BufferedIOBase
    writer: BufferedIOBase

    def end_writing(self) -> None:
        """Let the other end read all that was written, and then the end of the stream."""
        self.writer.close()

    def interrupt(self) -> None:
        """End the connection at once. Reads and writes in other threads then end too."""
        raise NotImplementedError


class SocketDuplex(Duplex):
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self.reader = cast(BufferedIOBase, connected.makefile("rb"))
        self.writer = cast(BufferedIOBase, connected.makefile("wb"))

    def end_writing(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def interrupt(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Also discard what has not been read. Until then, the other end's socket stays full."""
        self.interrupt()
        with suppress(OSError), self._socket, self.reader:
            self.writer.close()


def connect(path: str) -> SocketDuplex:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    return SocketDuplex(connection)


def listen(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(1)
    return listener


def forward(reader: BufferedIOBase, writer: BufferedIOBase) -> None:
    """Pass on bytes as they come, until the stream ends."""
    while data := reader.read1(MIB):
        writer.write(data)
        writer.flush()


def join(one: Duplex, other: Duplex, forth: Forward = forward, back: Forward = forward) -> None:
    """Pass on bytes in both directions, until both have ended or one has failed."""

    def pass_on(how: Forward, source: Duplex, sink: Duplex) -> None:
        try:
            how(source.reader, sink.writer)
            sink.end_writing()
        except OSError:
            one.interrupt()
            other.interrupt()

    returning = in_background(pass_on, back, other, one)
    pass_on(forth, one, other)
    returning.result()
