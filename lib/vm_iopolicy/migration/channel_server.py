"""The destination's end of a channel. This is `vm-iopolicy peer --channel`."""

from __future__ import annotations

import errno
import fcntl
import hmac
import json
import os
import socket
import sys
import time
from contextlib import suppress
from io import BufferedIOBase
from typing import Any, cast

from vm_iopolicy.migration import PORTS, locks, memory_stream
from vm_iopolicy.migration.copier import receiver
from vm_iopolicy.migration.copier.disks import Disk
from vm_iopolicy.util import byte_streams
from vm_iopolicy.util.byte_streams import Duplex, SocketDuplex
from vm_iopolicy.util.errors import Error, Refused, cause
from vm_iopolicy.util.threads import in_background
from vm_iopolicy.util.units import MIB

SECRET_TIMEOUT = 5
CLAIM_INTERVAL = 0.1


class StandardStreams(Duplex):
    def __init__(self) -> None:
        self.reader = cast(BufferedIOBase, sys.stdin.buffer)
        self.writer = open(os.dup(1), "wb")
        os.dup2(2, 1)
        with suppress(OSError):  # Some builds of sshd use sockets.
            fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, MIB)

    def answer(self, **fields: Any) -> None:
        # A login script may have left its last line unfinished.
        self.writer.write(b"\n" + json.dumps(fields).encode() + b"\n")
        self.writer.flush()

    def interrupt(self) -> None:
        os._exit(0)


def serve() -> None:
    ssh = StandardStreams()
    try:
        request = _request(ssh.reader.readline())
        _end_with_claim(request["domain"], request["token"])
        qemu = byte_streams.connect(request["socket"]) if "socket" in request else None
        listener = _listen(request["address"]) if request["address"] else None
    except (Error, OSError) as error:
        ssh.answer(error=cause(error))
        return
    source: Duplex = ssh
    if listener:
        secret = os.urandom(32).hex()
        ssh.answer(result={"port": listener.getsockname()[1], "secret": secret})
        in_background(os.read, 0, 1).add_done_callback(lambda _: ssh.interrupt())
        source = _accept(listener, secret.encode())
    else:
        ssh.answer(result={})
    if qemu and request.get("is_memory"):
        memory_stream.receive(source, qemu)
    elif qemu:
        byte_streams.join(source, qemu)
    else:
        receiver.serve([Disk(*disk) for disk in request["disks"]], source.reader, source.writer)


def _request(line: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        raise Refused("peer was sent a line that is not a request from migrate") from None


def _end_with_claim(name: str, token: str) -> None:
    """End this process when a newer connection takes the migration over.

    After a failed link, the process could otherwise write old data to a disk much later.
    """

    def watch() -> None:
        while locks.is_current(name, token):
            time.sleep(CLAIM_INTERVAL)
        os._exit(0)

    locks.hold_as_channel(name)
    if not locks.is_current(name, token):
        raise Error("a newer connection has taken the migration over")
    in_background(watch)


def _listen(address: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in PORTS:
        try:
            return socket.create_server((address, port), family=family)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise Error(f"the ports {PORTS[-1]} to {PORTS[0]} of {address} are all in use")


def _accept(listener: socket.socket, secret: bytes) -> SocketDuplex:
    """Return the first connection that begins with the secret, and close the port."""
    with listener:
        while True:
            connection, _ = listener.accept()
            connection.settimeout(SECRET_TIMEOUT)
            duplex = SocketDuplex(connection)
            with suppress(OSError):
                if hmac.compare_digest(duplex.reader.read(len(secret)), secret):
                    connection.settimeout(None)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    return duplex
            duplex.interrupt()
