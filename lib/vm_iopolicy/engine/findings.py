"""How a setting stands."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from vm_iopolicy.util.errors import Refused

ENFORCED = "enforced"
PENDING = "pending"
DRIFTED = "drifted"
UNENFORCEABLE = "unenforceable"
NOT_APPLICABLE = "not-applicable"

AT_NEXT_START = "takes effect at the next start"


class Finding(NamedTuple):
    key: str
    wanted: str
    state: str
    reason: str = ""
    found: str | None = None

    def describe(self) -> str:
        return f"{self.key} is {self.state}" + (f" ({self.reason})" if self.reason else "")


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    sections = ("group", "io", "iothreads", "hugepages", "disks", "network")
    return sorted(findings, key=lambda each: (sections.index(each.key.partition(".")[0]), each.key))


def unmet(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.state in (PENDING, UNENFORCEABLE)]


def refuse_unless_met(findings: Iterable[Finding], hint_if_pending: str) -> None:
    """For a strict policy."""
    if short := unmet(findings):
        raise Refused(
            "the policy is strict, and " + "; ".join(finding.describe() for finding in short),
            hint_if_pending if any(finding.state == PENDING for finding in short) else None,
        )
