"""What a policy wants in a domain's slots."""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.engine.findings import ENFORCED, UNENFORCEABLE, State
from vm_iopolicy.util.knob import Value


class Setting(NamedTuple):
    """One key of the policy."""

    key: str
    wanted: str
    slots: dict[str, Value]
    state: State = ENFORCED  # How it stands once the slots hold.
    reason: str = ""
    follows_size: bool = False  # A definition lags when a disk is resized, until the guest runs.


class Wishes:
    def __init__(self) -> None:
        self.settings: list[Setting] = []
        self.warnings: list[str] = []
        # Reasons why the domain could not start with these settings on this host.
        self.refusals: list[str] = []

    def want(self, key: str, wanted: str, slots: dict[str, Value], reason: str = "") -> None:
        self.settings.append(Setting(key, wanted, slots, ENFORCED, reason))

    def forgo(self, key: str, wanted: str, state: State, reason: str) -> None:
        self.settings.append(Setting(key, wanted, {}, state, reason))

    def reject(self, reasons: dict[str, str]) -> None:
        """Makes the settings with these keys unenforceable."""
        self.settings = [
            Setting(each.key, each.wanted, {}, UNENFORCEABLE, reasons[each.key])
            if each.key in reasons
            else each
            for each in self.settings
        ]

    def slots(self) -> dict[str, Value]:
        return {slot: value for each in self.settings for slot, value in each.slots.items()}
