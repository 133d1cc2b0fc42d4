"""The knob for the CPUs on which the threads of a process may run."""

from __future__ import annotations

import os
from contextlib import suppress

from vm_iopolicy.host.process_knobs import ThreadsKnob
from vm_iopolicy.util import cpulist
from vm_iopolicy.util.knob import Value


class Affinity(ThreadsKnob):
    kind = "affinity"

    def describe(self) -> str:
        return f"the CPUs of process {self.process.pid}"

    def format(self, value: Value) -> str:
        return " and ".join(value)

    def _set(self, thread: int, value: Value) -> None:
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cpulist.parse(value))

    def _by_thread(self) -> dict[int, str]:
        found = {}
        for thread in self.process.threads():
            with suppress(ProcessLookupError):
                found[thread] = cpulist.to_text(os.sched_getaffinity(thread))
        return found
