"""Processes, told apart from later ones that reuse their id."""

from __future__ import annotations

import os
from typing import NamedTuple

from vm_iopolicy.host import kernel
from vm_iopolicy.knob import Knob


class Process(NamedTuple):
    pid: int
    start: int  # Clock ticks after boot.

    def alive(self) -> bool:
        return find(self.pid) == self

    def started_at(self) -> float:
        """Seconds after boot."""
        return self.start / os.sysconf("SC_CLK_TCK")

    def threads(self) -> list[int]:
        return [int(name) for name in kernel.entries(f"/proc/{self.pid}/task")]

    def cgroup(self) -> str | None:
        for line in (kernel.read_optional(f"/proc/{self.pid}/cgroup") or "").splitlines():
            if line.startswith("0::"):
                return line[3:]
        return None


class ProcessKnob(Knob):
    """Address: the process's id and start time, and whatever a subclass adds."""

    fleeting = True

    @classmethod
    def of(cls, process: Process, *more: str) -> Knob:
        return cls(*map(str, process), *more)

    @property
    def process(self) -> Process:
        return Process(*map(int, self.address[:2]))

    def exists(self) -> bool:
        return self.process.alive()


def find(pid: int) -> Process | None:
    stat = kernel.read_optional(f"/proc/{pid}/stat")
    if not stat:
        return None
    # The command's name comes before these, in brackets, and may hold anything.
    fields = stat.rpartition(")")[2].split()
    return None if fields[0] in "ZX" else Process(pid, int(fields[19]))


def from_pid_file(path: str) -> Process | None:
    text = kernel.read_optional(path) or ""
    return find(int(text)) if text.isascii() and text.isdigit() else None
