"""Identifies processes, and has the base classes of the knobs for a process and its threads.

A process is known by its id and its start time, so a later one with that id is not mistaken for it.
"""

from __future__ import annotations

import os

from vm_iopolicy.host import kernel
from vm_iopolicy.util.knob import Knob, Value
from vm_iopolicy.util.light_typing import NamedTuple

RESCANS = 20


class Process(NamedTuple):
    pid: int
    start: int  # Clock ticks after boot.

    def alive(self) -> bool:
        return find(self.pid) == self

    def started_at(self) -> float:
        """Return the start time in seconds after boot."""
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

    may_vanish = True

    @classmethod
    def of(cls, process: Process, *more: str) -> Knob:
        return cls(*map(str, process), *more)

    @property
    def process(self) -> Process:
        return Process(*map(int, self.address[:2]))

    def exists(self) -> bool:
        return self.process.alive()


class ThreadsKnob(ProcessKnob):
    """A setting that each thread has. Value: the distinct values among the process's threads."""

    def read(self) -> list[Value]:
        return sorted(set(self._by_thread().values()))

    def write(self, value: Value) -> None:
        # A new thread copies its creator's value, so one may appear with the old value meanwhile.
        for _ in range(RESCANS):
            remaining = [thread for thread, found in self._by_thread().items() if found != value[0]]
            if not remaining:
                return
            for thread in remaining:
                self._set(thread, value[0])

    def matches(self, found: Value, wanted: Value) -> bool:
        return bool(found) and set(found) <= set(wanted)

    def _by_thread(self) -> dict[int, Value]:
        raise NotImplementedError

    def _set(self, thread: int, value: Value) -> None:
        """Set one thread's value. It is not an error if the thread has ended."""
        raise NotImplementedError


def find(pid: int) -> Process | None:
    stat = kernel.read_optional(f"/proc/{pid}/stat")
    if not stat:
        return None
    # The command's name comes before these fields, in brackets, and may contain any character.
    fields = stat.rpartition(")")[2].split()
    return None if fields[0] in "ZX" else Process(pid, int(fields[19]))


def from_pid_file(path: str) -> Process | None:
    text = kernel.read_optional(path) or ""
    return find(int(text)) if text.isascii() and text.isdigit() else None
