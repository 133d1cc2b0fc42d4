"""The records that say which values a policy requires in the slots of a domain's XML."""

from __future__ import annotations

from collections.abc import Iterable

from vm_iopolicy.engine.findings import ENFORCED, UNENFORCEABLE, Finding, ReasonCode, State
from vm_iopolicy.util.knob import Value
from vm_iopolicy.util.light_typing import NamedTuple


class SlotRequirement(NamedTuple):
    """What one key of the policy requires of the XML. Without slots, nothing is written."""

    key: str
    wanted: str
    slots: dict[str, Value]
    state: State = ENFORCED  # The state of the key once the slots have these values.
    reason: str = ""
    # The value depends on a disk's size. After a resize the stored definition is out of date until
    # the guest runs.
    follows_size: bool = False
    code: ReasonCode = ReasonCode.OTHER

    def expectation(self) -> Finding:
        """Return the finding that the key will have once the slots are written."""
        return Finding(self.key, self.wanted, self.state, self.reason, code=self.code)


class XmlRequirements:
    """Collects what all the keys of a policy require of the XML."""

    def __init__(self) -> None:
        self.settings: list[SlotRequirement] = []
        self.warnings: list[str] = []
        # Reasons why the domain could not start with these settings on this host.
        self.refusals: list[str] = []

    def require(self, key: str, wanted: str, slots: dict[str, Value], reason: str = "") -> None:
        self.settings.append(SlotRequirement(key, wanted, slots, ENFORCED, reason))

    def leave_out(self, key: str, wanted: str, state: State, reason: str) -> None:
        """Record a key that is not written to the XML, and the reason."""
        self.settings.append(SlotRequirement(key, wanted, {}, state, reason))

    def leave_out_all(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.leave_out(finding.key, finding.wanted, finding.state, finding.reason)

    def reject(self, reasons: dict[str, str]) -> None:
        """Make the keys in `reasons` unenforceable, so that their slots are not written."""
        self.settings = [
            SlotRequirement(setting.key, setting.wanted, {}, UNENFORCEABLE, reasons[setting.key])
            if setting.key in reasons
            else setting
            for setting in self.settings
        ]

    def slots(self) -> dict[str, Value]:
        return {slot: value for setting in self.settings for slot, value in setting.slots.items()}
