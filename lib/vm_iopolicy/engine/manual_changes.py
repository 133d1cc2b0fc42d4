"""Keeps the values that an administrator has changed by hand while enforcement is paused."""

from __future__ import annotations

from collections.abc import Container, Sequence

from vm_iopolicy.host.process_knobs import ProcessKnob
from vm_iopolicy.util.knob import Knob, Target, Value
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.engine.ledger import Ledger
    from vm_iopolicy.engine.settings.requirement import Requirement


def keep(
    ledger: Ledger,
    targets: Sequence[Target],
    requirements: Sequence[Requirement] = (),
    repaired: Container[str] = (),
) -> list[Target]:
    """Return the targets, wrapped so that a knob that was changed by hand is not written.

    New targets are written as usual, and so are those of the settings whose keys are in `repaired`.
    """
    needed = {
        target.knob.key for each in requirements if each.key in repaired for target in each.targets
    }
    return [
        Target(_Untouched(target.knob), target.value)
        if target.knob.key not in needed and _would_be_repaired(ledger, target)
        else target
        for target in targets
    ]


def _would_be_repaired(ledger: Ledger, target: Target) -> bool:
    knob = target.knob
    # A guest's new threads always need their cgroups and their per-thread settings.
    if knob.undo_last or isinstance(knob, ProcessKnob):
        return False
    return ledger.was_changed_by_hand(target)


class _Untouched(Knob):
    """The ledger records this as the wrapped knob, but it always seems to have its value."""

    def __init__(self, knob: Knob) -> None:
        super().__init__(*knob.address)
        self.kind = knob.kind
        self._knob = knob

    def read(self) -> Value:
        return self._knob.read()

    def matches(self, found: Value, wanted: Value) -> bool:
        return True

    def merge(self, latest: Value, requested: list[Value]) -> Value:
        return self._knob.merge(latest, requested)
