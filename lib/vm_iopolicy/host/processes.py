"""Identifies processes, and finds their threads and cgroups.

A process is known by its id and its start time, so a later one with that id is not mistaken for it.
"""

from __future__ import annotations

import os

from vm_iopolicy.host import kernel_files
from vm_iopolicy.util.light_typing import NamedTuple


class Process(NamedTuple):
    pid: int
    start: int  # Clock ticks after boot.

    def alive(self) -> bool:
        return find(self.pid) == self

    def started_at(self) -> float:
        """Return the start time in seconds after boot."""
        return self.start / os.sysconf("SC_CLK_TCK")

    def threads(self) -> list[int]:
        return [int(name) for name in kernel_files.entries(f"/proc/{self.pid}/task")]

    def cgroup(self) -> str | None:
        for line in (kernel_files.read_optional(f"/proc/{self.pid}/cgroup") or "").splitlines():
            if line.startswith("0::"):
                return line[3:]
        return None


def find(pid: int) -> Process | None:
    stat = kernel_files.read_optional(f"/proc/{pid}/stat")
    if not stat:
        return None
    # The command's name comes before these fields, in brackets, and may contain any character.
    fields = stat.rpartition(")")[2].split()
    return None if fields[0] in "ZX" else Process(pid, int(fields[19]))


def from_pid_file(path: str) -> Process | None:
    text = kernel_files.read_optional(path) or ""
    return find(int(text)) if text.isascii() and text.isdigit() else None
