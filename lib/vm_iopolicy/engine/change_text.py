"""Puts changes into words, for the output of `plan`, `apply` and `override`."""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.engine.transaction import Change

NOW, NEXT_START = "now", "next-start"


class PlanStep(NamedTuple):
    """One change as text. The field names are keys of the `--json` output."""

    when: str
    what: str
    before: str
    after: str
    host_wide: bool = False

    @classmethod
    def of(cls, change: Change, when: str = NOW) -> PlanStep:
        knob, before, after, _ = change
        return cls(when, knob.describe(), knob.format(before), knob.format(after), knob.host_wide)

    def describe(self) -> str:
        later = " (from the next start)" if self.when == NEXT_START else ""
        return f"{self.what}: {self.before} -> {self.after}{later}"


def without_repeats(steps: list[PlanStep]) -> list[PlanStep]:
    """Leave out each change to the stored definition that only repeats a live change."""
    live = {(step.what, step.after) for step in steps if step.when == NOW}
    return [step for step in steps if step.when == NOW or (step.what, step.after) not in live]
