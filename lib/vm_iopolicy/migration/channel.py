"""A channel carries disks or memory to the destination, beside the connection for requests.

The source starts each one as `vm-iopolicy peer --channel` through ssh, and sends one line of JSON:

    domain, token   The domain, and the source's current claim on its migration.
    disks           The copier's disks, if the channel is a stream of the copier.
    socket          Otherwise, the UNIX socket of QEMU that the channel is to be joined to.
    is_memory       True if that socket takes the memory. `memory_stream` has the replies' format.
    address         Null, or with --no-encryption the address on which to wait for TCP.

After one line of answer, the bytes go through ssh. With an address, the answer has a port and a
secret. The bytes then go through the first TCP connection that begins with that secret.

This is the source's end, and `channel_server` is the destination's.
"""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from vm_iopolicy.migration.transport import COMMAND, Ssh
from vm_iopolicy.util.byte_streams import Duplex, SocketDuplex
from vm_iopolicy.util.errors import Error, cause
from vm_iopolicy.util.threads import in_background

CONNECT_TIMEOUT = 20
AHEAD = 3


class Route(NamedTuple):
    """How to reach the destination of one migration."""

    host: str
    domain: str
    token: str
    address: str | None  # With an address, the data goes there in the clear, and not through ssh.


class Channel(Duplex):
    def __init__(self, route: Route) -> None:
        """Start ssh, without waiting for the other host."""
        self._route = route
        self._ssh = Ssh(route.host, *COMMAND, "--channel")
        self._carrier: Duplex = self._ssh

    def open(self, **purpose: Any) -> None:
        """`purpose` has `disks`, or `socket` and perhaps `is_memory`."""
        _, domain, token, address = self._route
        answer = self._ssh.ask({"domain": domain, "token": token, "address": address, **purpose})
        if address:
            self._carrier = _connect(address, answer["port"], answer["secret"])
            # TCP would wait for a silent link much longer than ssh does.
            in_background(self._ssh.wait).add_done_callback(lambda _: self._carrier.interrupt())
        self.reader, self.writer = self._carrier.reader, self._carrier.writer

    def write(self, data: bytes | memoryview) -> None:
        with self._using_link():
            self.writer.write(data)

    def flush(self) -> None:
        with self._using_link():
            self.writer.flush()

    def read_answer(self) -> Any:
        with self._using_link():
            if not (line := self.reader.readline()).endswith(b"\n"):
                raise ConnectionError
        return self._ssh.result_of(line)

    def end_writing(self) -> None:
        self._carrier.end_writing()

    def interrupt(self) -> None:
        self._carrier.interrupt()
        self._ssh.interrupt()

    @contextmanager
    def _using_link(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.interrupt()
            raise self._ssh.unreachable() from None


class Channels:
    """Logs in ahead for the channels that are expected, since a login takes a while.

    Only a few logins are under way at once. By default, sshd turns some away from the tenth on.
    """

    def __init__(self, route: Route, expected: int) -> None:
        self._route, self._expected = route, expected
        self._started: list[Channel] = []
        self._opened = 0
        self._lock = threading.Lock()
        self._start_up_to(min(expected, AHEAD))

    def open(self, **purpose: Any) -> Channel:
        with self._lock:
            self._opened += 1
            self._start_up_to(max(self._opened, min(self._expected, self._opened + AHEAD - 1)))
            channel = self._started[self._opened - 1]
        channel.open(**purpose)
        return channel

    def close(self) -> None:
        for channel in self._started:
            channel.interrupt()

    def _start_up_to(self, count: int) -> None:
        self._started += [Channel(self._route) for _ in range(len(self._started), count)]


def _connect(address: str, port: int, secret: str) -> SocketDuplex:
    try:
        connection = socket.create_connection((address, port), CONNECT_TIMEOUT)
        connection.sendall(secret.encode())
    except OSError as error:
        hint = "let this host through the destination's firewall, or leave out --no-encryption"
        raise Error(f"cannot connect to port {port} of {address}: {cause(error)}", hint) from None
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return SocketDuplex(connection)
