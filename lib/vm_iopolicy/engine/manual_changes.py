"""During a pause, a value of ours that someone has changed on the host stays as they left it."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import TYPE_CHECKING

from vm_iopolicy.host.processes import ProcessKnob
from vm_iopolicy.util.knob import Knob, Target, Value

if TYPE_CHECKING:
    from vm_iopolicy.engine.ledger import Ledger
    from vm_iopolicy.engine.settings.disk_controllers import Requirement


def keep(
    book: Ledger,
    wants: Sequence[Target],
    settings: Sequence[Requirement] = (),
    repaired: Container[str] = (),
) -> list[Target]:
    """The same wants, of which only the new ones and those of `repaired` settings are written."""
    needed = {want.knob.key for each in settings if each.key in repaired for want in each.wants}
    return [
        Target(_Spared(want.knob), want.value)
        if want.knob.key not in needed and _would_be_repaired(book, want)
        else want
        for want in wants
    ]


def _would_be_repaired(book: Ledger, want: Target) -> bool:
    knob = want.knob
    # Adopting a guest's threads takes their cgroups and their own settings, whatever has happened.
    if knob.undo_last or isinstance(knob, ProcessKnob):
        return False
    return book.was_changed_by_hand(want)


class _Spared(Knob):
    """Stays in the ledger as the knob itself, and always seems to hold."""

    def __init__(self, knob: Knob) -> None:
        super().__init__(*knob.address)
        self.kind = knob.kind
        self._knob = knob

    def read(self) -> Value:
        return self._knob.read()

    def matches(self, found: Value, wanted: Value) -> bool:
        return True

    def merge(self, latest: Value, wishes: list[Value]) -> Value:
        return self._knob.merge(latest, wishes)
