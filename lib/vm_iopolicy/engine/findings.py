"""A finding says whether one setting of a policy is in effect, and why it is not."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto

from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.light_typing import Final, Literal, NamedTuple

State = Literal["enforced", "pending", "drifted", "unenforceable", "not-applicable"]

ENFORCED: Final = "enforced"
PENDING: Final = "pending"
DRIFTED: Final = "drifted"
UNENFORCEABLE: Final = "unenforceable"
NOT_APPLICABLE: Final = "not-applicable"

AT_NEXT_START = "takes effect at the next start"


class ReasonCode(Enum):
    """The reasons that code has to tell apart. The text of a reason is only for people."""

    OTHER = auto()
    NOT_RUNNING = auto()  # The guest is shut off, and gets the setting when it starts.
    NEEDS_RESTART = auto()  # The guest runs, and gets the setting only when it starts again.
    NEEDS_NEW_BACKEND = auto()  # A Xen disk keeps its backend until xl creates the domain again.
    NEXT_CYCLE = auto()  # The service begins to steer the guest within seconds.
    NOT_SET = auto()  # The policy does not have the setting, and a default is in force.
    OUTWEIGHED = auto()  # The I/O class is set, but the guest is steered for the sake of others.
    CALIBRATED = auto()  # The weight does not hold now, although its disks are calibrated.


class Finding(NamedTuple):
    key: str
    wanted: str
    state: State
    reason: str = ""
    found: str | None = None
    code: ReasonCode = ReasonCode.OTHER

    def with_state(self, state: State, reason: str, code: ReasonCode = ReasonCode.OTHER) -> Finding:
        """Return a copy with another state and reason. The old reason's code is not kept."""
        return self._replace(state=state, reason=reason, code=code)

    def describe(self) -> str:
        return f"{self.key} is {self.state}" + (f" ({self.reason})" if self.reason else "")

    def as_json(self) -> dict[str, str | None]:
        """Return the fields that `--json` prints. The reason code is internal."""
        return {
            "key": self.key,
            "wanted": self.wanted,
            "state": self.state,
            "reason": self.reason,
            "found": self.found,
        }


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    """Sort the findings by the section of the policy, and then by key."""
    sections = ("group", "io", "iothreads", "jobs", "hugepages", "disks", "network")
    rank = {section: position for position, section in enumerate(sections)}
    return sorted(
        findings, key=lambda each: (rank.get(each.key.partition(".")[0], len(rank)), each.key)
    )


def unmet(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings that a strict policy does not accept."""
    # Whether a guest starts must not depend on the weights of its neighbours. A weight on a
    # calibrated disk has never refused a start, and an upgrade must not change that.
    accepted = (ReasonCode.NEXT_CYCLE, ReasonCode.OUTWEIGHED, ReasonCode.CALIBRATED)
    return [
        finding
        for finding in findings
        if finding.state in (PENDING, UNENFORCEABLE) and finding.code not in accepted
    ]


def refuse_unless_met(findings: Iterable[Finding], hint_if_pending: str) -> None:
    """Raise Refused if a strict policy does not accept one of the findings."""
    if blocking := unmet(findings):
        raise Refused(
            "the policy is strict, and " + "; ".join(finding.describe() for finding in blocking),
            hint_if_pending if any(finding.state == PENDING for finding in blocking) else None,
        )
