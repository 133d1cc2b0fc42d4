"""Finds the policy beneath a domain's overrides, even if some of its files are invalid."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vm_iopolicy.engine.findings import DRIFTED
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import domain_files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.store import PolicySet


def policy_beneath_overrides(domain: Domain, policies: PolicySet, paths: Paths) -> Policy | None:
    """Raise Refused if leaving out the invalid files would change a setting that the domain has."""
    if domain_files.is_reverted(paths, domain.key):
        return None
    try:
        return policies.resolve_files(domain.id)
    except Refused as error:
        problem = error.message.partition("\n")[0]
    base = policies.resolve_valid_part(domain.id)
    recorded = records.read(paths, domain.name)
    inspection = domain.inspect(policies.overlay(base, recorded), policies.host, paths)
    ledger = Ledger(paths)
    findings = inspection.findings(ledger) + inspection.leftover_settings(ledger)
    drifted = [finding.key for finding in findings if finding.state == DRIFTED]
    if keys := drifted or policies.keys_over_invalid_files(domain.id, base, recorded):
        raise Refused(
            f"its files are at fault, and without them {', '.join(keys)} would change: {problem}",
            "correct the files first; vm-iopolicy check names every problem",
        )
    return base
