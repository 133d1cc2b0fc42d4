"""Sends the source's requests through ssh to `vm-iopolicy peer`, as lines of JSON."""

from __future__ import annotations

import functools
import json
import math
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from io import BufferedIOBase
from typing import Any, cast

from vm_iopolicy import __version__
from vm_iopolicy.hypervisors.migration_driver import SSH
from vm_iopolicy.util.byte_streams import Duplex
from vm_iopolicy.util.errors import Error, Refused
from vm_iopolicy.util.paths import PROGRAM
from vm_iopolicy.util.units import MIB

# Each release also speaks the protocol of the one before it. Version 2 adds channels and images.
PROTOCOLS = [1, 2]
COMMAND = (PROGRAM, "peer")
KEEPALIVE_INTERVAL = 5  # The wrapper for ssh has the same number of seconds.


class PeerUnreachable(Error):
    """The other host does not answer. It may or may not have performed the last request."""


class Ssh(Duplex):
    """A command on the other host. The constructor does not wait for that host."""

    def __init__(self, host: str, *command: str) -> None:
        self.host = host
        self._errors = tempfile.TemporaryFile()
        self._child = subprocess.Popen(
            [SSH, "--", host, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
            pipesize=MIB,
        )
        self.reader = cast(BufferedIOBase, self._child.stdout)
        self.writer = cast(BufferedIOBase, self._child.stdin)

    def interrupt(self) -> None:
        self._child.kill()
        self._child.wait()

    def wait(self) -> None:
        self._child.wait()

    def ask(self, request: dict[str, Any]) -> Any:
        with suppress(BrokenPipeError):
            self.writer.write(json.dumps(request).encode() + b"\n")
            self.writer.flush()
        # A login script may print something first.
        while (line := self.reader.readline()) and not line.startswith(b'{"'):
            continue
        return self.result_of(line)

    def result_of(self, answer: bytes) -> Any:
        """Return the result in a line from the other host, or raise the error in it."""
        if not answer.endswith(b"\n"):
            raise self.unreachable()
        fields = json.loads(answer)
        if "error" in fields:
            raise Error(f"{self.host}: {fields['error']}", fields.get("hint"))
        return fields["result"]

    def unreachable(self) -> PeerUnreachable:
        """Wait until ssh has ended, and return an error with its last message."""
        status = self._child.wait()
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        why, hint = lines[-1] if lines else "the connection has ended", None
        if status in (2, 127):
            hint = "install vm-iopolicy there, in a release that can migrate"
        elif "verification failed" in why or "Permission denied" in why:
            hint = f"as root, this must work without a question: ssh {self.host} true"
        return PeerUnreachable(f"cannot reach {self.host}: {why}", hint)


def set_link_timeout(seconds: int) -> None:
    """Make every later ssh of this process, and of its children, bear this much silence."""
    os.environ["VM_IOPOLICY_KEEPALIVES"] = str(math.ceil(seconds / KEEPALIVE_INTERVAL))


class PeerConnection:
    def __init__(self, host: str) -> None:
        """Start ssh, without waiting for the other host."""
        self.host = host
        self._ssh = Ssh(host, *COMMAND)
        self._lock = threading.Lock()
        self._hello: dict[str, Any] | None = None

    def hello(self) -> dict[str, Any]:
        """Agree on a protocol, and return the other host's release, name and boot id."""
        if not self._hello:
            answer = self._exchange({"operation": "hello", "protocols": PROTOCOLS})
            if answer["protocol"] not in PROTOCOLS:
                raise Refused(
                    f"{self.host} has release {answer['release']}, and this host {__version__}: "
                    "they have no protocol in common",
                    "upgrade the older one",
                )
            self._hello = answer
        return self._hello

    @property
    def has_channels(self) -> bool:
        return bool(self.hello()["protocol"] >= 2)

    def call(self, operation: str, domain: str, id: str | None, /, **arguments: Any) -> Any:
        self.hello()
        request = {"operation": operation, "domain": domain, "id": id, "arguments": arguments}
        return self._exchange(request)

    def close(self) -> None:
        """End ssh. A call that another thread is waiting in then fails."""
        self._ssh.interrupt()

    def _exchange(self, request: dict[str, Any]) -> Any:
        with self._lock:
            return self._ssh.ask(request)


class RemoteDestination:
    """Forwards method calls to the other host's `Destination`. Pass arguments by keyword."""

    def __init__(self, connection: PeerConnection, domain: str, id: str) -> None:
        self._connection = connection
        self._address = domain, id

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        return functools.partial(self._connection.call, operation, *self._address)
