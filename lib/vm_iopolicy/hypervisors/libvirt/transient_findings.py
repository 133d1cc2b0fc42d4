"""Corrects the findings of a transient domain, which has no stored definition."""

from __future__ import annotations

from vm_iopolicy.engine.findings import PENDING, UNENFORCEABLE, Finding, ReasonCode

REMEDY = (
    "the domain is transient: create it from the output of vm-iopolicy render, "
    "or make it persistent with virsh define and restart it"
)


def corrected(finding: Finding) -> Finding:
    """A setting that waits for the next start would never take effect."""
    if finding.state != PENDING or finding.code is not ReasonCode.NEEDS_RESTART:
        return finding
    has = f"the guest has {finding.found}; " if finding.found else ""
    return finding.with_state(UNENFORCEABLE, has + REMEDY)
