"""Changes, in words."""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.engine.transaction import Change

NOW, NEXT_START = "now", "next-start"


class Step(NamedTuple):
    when: str
    what: str
    before: str
    after: str
    host_wide: bool = False

    @classmethod
    def of(cls, change: Change, when: str = NOW) -> Step:
        knob, before, after, _ = change
        return cls(when, knob.describe(), knob.format(before), knob.format(after), knob.host_wide)

    def describe(self) -> str:
        later = " (from the next start)" if self.when == NEXT_START else ""
        return f"{self.what}: {self.before} -> {self.after}{later}"
