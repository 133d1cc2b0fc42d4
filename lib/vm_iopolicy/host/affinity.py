"""The CPUs on which a process's threads may run."""

from __future__ import annotations

import os
from contextlib import suppress

from vm_iopolicy import cpulist
from vm_iopolicy.host.processes import ProcessKnob
from vm_iopolicy.knob import Value

RESCANS = 20


class Affinity(ProcessKnob):
    """Value: the distinct CPU lists of its threads."""

    kind = "affinity"

    def describe(self) -> str:
        return f"the CPUs of process {self.process.pid}"

    def read(self) -> list[str]:
        return sorted(set(self._by_thread().values()))

    def write(self, value: Value) -> None:
        # A new thread copies its creator's value, so one may appear with the old value meanwhile.
        for _ in range(RESCANS):
            behind = [thread for thread, found in self._by_thread().items() if found != value[0]]
            if not behind:
                return
            for thread in behind:
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread, cpulist.parse(value[0]))

    def holds(self, found: Value, wanted: Value) -> bool:
        return bool(found) and set(found) <= set(wanted)

    def spell(self, value: Value) -> str:
        return " and ".join(value)

    def _by_thread(self) -> dict[int, str]:
        found = {}
        for thread in self.process.threads():
            with suppress(ProcessLookupError):
                found[thread] = cpulist.spell(os.sched_getaffinity(thread))
        return found
