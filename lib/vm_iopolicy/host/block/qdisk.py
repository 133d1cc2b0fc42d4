"""Talks to the QEMU that serves a Xen guest's qdisks, and switches their direct I/O.

xl's own option, direct-io-safe, also requires native AIO. Debian builds Xen's QEMU without that, so
the guest would start with a disk that does not work.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.process_knobs import ProcessKnob
from vm_iopolicy.host.processes import Process
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.knob import Value
from vm_iopolicy.util.light_typing import Any

# QEMU serves one client on each socket. Its other socket is for xl, which must never find it busy.
MONITOR = "/run/xen/qmp-libxenstat-{}"
GREETING_TIMEOUT, COMMAND_TIMEOUT = 2.0, 10.0
LONGEST_REPLY = 1 << 20
PROTOCOLS = ("file", "host_device")
LITTLE_UNWRITTEN = 8 << 10  # KiB
JUST_STARTED = 60.0  # Seconds.
SILENT = "QEMU's monitor does not answer"


def descriptors(qemu: Process, image: str) -> list[bool]:
    """Return, for each descriptor that QEMU has on this file, whether it uses direct I/O."""
    found = []
    for number in kernel_files.entries(f"/proc/{qemu.pid}/fd"):
        try:
            if os.path.samefile(kernel_files.path(f"/proc/{qemu.pid}/fd/{number}"), image):
                info = kernel_files.read(f"/proc/{qemu.pid}/fdinfo/{number}")
                found.append(bool(int(info.partition("flags:")[2].split()[0], 8) & os.O_DIRECT))
        except OSError:
            continue
    return found


def is_direct(qemu: Process, image: str) -> bool:
    return set(descriptors(qemu, image)) == {True}


def is_confined(qemu: Process) -> bool:
    """Return whether QEMU runs with dm_restrict, under which it cannot open a file again."""
    arguments = (kernel_files.read_optional(f"/proc/{qemu.pid}/cmdline") or "").split("\0")
    return "-xen-domid-restrict" in arguments


def answers(domid: str) -> bool:
    """Return whether the monitor answers.

    Callers ask first, because a switch that times out would roll back the guest's other settings
    too.
    """
    try:
        with monitor(domid, GREETING_TIMEOUT):
            return True
    except (Error, OSError):
        return False


def would_stall(qemu: Process) -> bool:
    """Return whether a switch would stall the guest.

    To switch, QEMU holds the guest's requests until all of its cached writes are on the disk.
    """
    if time.clock_gettime(time.CLOCK_BOOTTIME) - qemu.started_at() < JUST_STARTED:
        return False
    lines = (line.split() for line in kernel_files.read("/proc/meminfo").splitlines())
    unwritten = sum(int(words[1]) for words in lines if words[0] in ("Dirty:", "Writeback:"))
    return unwritten > LITTLE_UNWRITTEN


class Direct(ProcessKnob):
    """Address: QEMU's process, the domid and the image."""

    kind = "qdisk-direct"

    @property
    def image(self) -> str:
        return self.address[3]

    def describe(self) -> str:
        return f"QEMU's direct I/O on {self.image}"

    def exists(self) -> bool:
        """QEMU opens the path again to switch, so it must still lead to the guest's own file."""
        return super().exists() and bool(descriptors(self.process, self.image))

    def read(self) -> bool:
        return is_direct(self.process, self.image)

    def write(self, value: Value) -> None:
        if not self.exists():
            return
        with monitor(self.address[2]) as call:
            for node in call("query-named-block-nodes", {"flat": True}):
                if node["drv"] in PROTOCOLS and node["file"] == self.image:
                    # blockdev-reopen refuses nodes that QEMU named itself, as it does all of Xen's.
                    reopen = f"reopen -o cache.direct={self.format(value)}"
                    line = f'qemu-io {node["node-name"]} "{reopen}"'
                    if output := call("human-monitor-command", {"command-line": line}).strip():
                        raise Error(f"QEMU: {output}")

    def format(self, value: Value) -> str:
        return "on" if value else "off"


@contextmanager
def monitor(domid: str, timeout: float = COMMAND_TIMEOUT) -> Iterator[Any]:
    """Connect to the domain's QEMU, and yield a function that runs a QMP command."""
    import socket

    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:

        def call(command: str, arguments: dict[str, Any]) -> Any:
            connection.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
            while "return" not in (reply := json.loads(replies.readline(LONGEST_REPLY))):
                if "error" in reply:
                    raise Error(f"QEMU: {reply['error']['desc']}")
            return reply["return"]

        connection.settimeout(timeout)
        try:
            connection.connect(kernel_files.path(MONITOR.format(domid)))
            call("qmp_capabilities", {})
            yield call
        except (TimeoutError, ValueError):
            raise Error(SILENT) from None
