"""Direct I/O for a disk that the domain's QEMU serves, switched through QEMU's monitor.

xl's own direct-io-safe also demands native AIO. Debian builds this QEMU without it, and the guest
would start with a dead disk.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vm_iopolicy.host import kernel
from vm_iopolicy.host.processes import Process, ProcessKnob
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.knob import Value

# QEMU serves one client on each socket. The other one is xl's, which must never find it taken.
MONITOR = "/run/xen/qmp-libxenstat-{}"
GREETING, PATIENCE = 2.0, 10.0
LONGEST_REPLY = 1 << 20
PROTOCOLS = ("file", "host_device")
LITTLE_UNWRITTEN = 8 << 10  # KiB
JUST_STARTED = 60.0
SILENT = "QEMU's monitor does not answer"


def descriptors(qemu: Process, image: str) -> list[bool]:
    """For each time that QEMU has this very file open, whether with direct I/O."""
    found = []
    for number in kernel.entries(f"/proc/{qemu.pid}/fd"):
        try:
            if os.path.samefile(kernel.path(f"/proc/{qemu.pid}/fd/{number}"), image):
                info = kernel.read(f"/proc/{qemu.pid}/fdinfo/{number}")
                found.append(bool(int(info.partition("flags:")[2].split()[0], 8) & os.O_DIRECT))
        except OSError:
            continue
    return found


def is_direct(qemu: Process, image: str) -> bool:
    return set(descriptors(qemu, image)) == {True}


def is_confined(qemu: Process) -> bool:
    """With dm_restrict it can open no file again."""
    arguments = (kernel.read_optional(f"/proc/{qemu.pid}/cmdline") or "").split("\0")
    return "-xen-domid-restrict" in arguments


def answers(domid: str) -> bool:
    """Asked first, since a switch that times out would take the guest's other settings with it."""
    try:
        with monitor(domid, GREETING):
            return True
    except (Error, OSError):
        return False


def would_stall(qemu: Process) -> bool:
    """To switch, QEMU holds the guest's requests until all that it has cached is on the disk."""
    if time.clock_gettime(time.CLOCK_BOOTTIME) - qemu.started_at() < JUST_STARTED:
        return False
    lines = (line.split() for line in kernel.read("/proc/meminfo").splitlines())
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
                    if complaint := call("human-monitor-command", {"command-line": line}).strip():
                        raise Error(f"QEMU: {complaint}")

    def format(self, value: Value) -> str:
        return "on" if value else "off"


@contextmanager
def monitor(domid: str, patience: float = PATIENCE) -> Iterator[Any]:
    import socket

    with socket.socket(socket.AF_UNIX) as link, link.makefile("rb") as replies:

        def call(command: str, arguments: dict[str, Any]) -> Any:
            link.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
            while "return" not in (reply := json.loads(replies.readline(LONGEST_REPLY))):
                if "error" in reply:
                    raise Error(f"QEMU: {reply['error']['desc']}")
            return reply["return"]

        link.settimeout(patience)
        try:
            link.connect(kernel.path(MONITOR.format(domid)))
            call("qmp_capabilities", {})
            yield call
        except (TimeoutError, ValueError):
            raise Error(SILENT) from None
