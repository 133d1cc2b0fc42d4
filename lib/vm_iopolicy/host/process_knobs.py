"""The base classes of the knobs for a process and for its threads."""

from __future__ import annotations

from vm_iopolicy.host.processes import Process
from vm_iopolicy.util.knob import Knob, Value

RESCANS = 20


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
