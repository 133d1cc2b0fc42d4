"""Sends the source's requests through ssh to `vm-iopolicy peer`, as lines of JSON."""

from __future__ import annotations

import functools
import json
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vm_iopolicy import __version__
from vm_iopolicy.hypervisors.migration_driver import SSH
from vm_iopolicy.util.errors import Error, Refused
from vm_iopolicy.util.paths import PROGRAM

# Each release also speaks the protocol of the one before it.
PROTOCOLS = [1]
COMMAND = (PROGRAM, "peer")


class PeerUnreachable(Error):
    """The other host does not answer. It may or may not have performed the last request."""


class PeerConnection:
    def __init__(self, host: str) -> None:
        """Start ssh, without waiting for the other host."""
        self.host = host
        self._errors = tempfile.TemporaryFile()
        self._child = subprocess.Popen(
            [SSH, "--", host, *COMMAND],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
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

    def call(self, operation: str, domain: str, id: str | None, /, **arguments: Any) -> Any:
        self.hello()
        request = {"operation": operation, "domain": domain, "id": id, "arguments": arguments}
        return self._exchange(request)

    def close(self) -> None:
        """End ssh. A call that another thread is waiting in then fails."""
        self._child.kill()
        self._child.wait()

    def _exchange(self, request: dict[str, Any]) -> Any:
        requests, answers = self._child.stdin, self._child.stdout
        assert requests and answers
        with self._lock:
            with suppress(BrokenPipeError):
                requests.write(json.dumps(request).encode() + b"\n")
                requests.flush()
            # A login script may print something first.
            while (line := answers.readline()) and not line.startswith(b'{"'):
                continue
        if not line.endswith(b"\n"):
            raise self._unreachable()
        answer = json.loads(line)
        if "error" in answer:
            raise Error(f"{self.host}: {answer['error']}", answer.get("hint"))
        return answer["result"]

    def _unreachable(self) -> PeerUnreachable:
        status = self._child.wait()
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines()
        why, hint = lines[-1] if lines else "the connection has ended", None
        if status in (2, 127):
            hint = "install vm-iopolicy there, in a release that can migrate"
        elif "verification failed" in why or "Permission denied" in why:
            hint = f"as root, this must work without a question: ssh {self.host} true"
        return PeerUnreachable(f"cannot reach {self.host}: {why}", hint)


class RemoteDestination:
    """Forwards method calls to the other host's `Destination`. Pass arguments by keyword."""

    def __init__(self, connection: PeerConnection, domain: str, id: str) -> None:
        self._connection = connection
        self._address = domain, id

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        return functools.partial(self._connection.call, operation, *self._address)
