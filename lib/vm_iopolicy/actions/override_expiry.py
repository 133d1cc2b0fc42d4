"""Marks overrides as ended, and deletes their records. `actions.reconcile` undoes their effect."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import domain_files
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain


def end_early(domain: Domain, paths: Paths, keys: list[str]) -> None:
    """Mark the overrides of these keys as ended, or all overrides if there are no keys."""
    with domain_files.lock(paths, domain.key):
        recorded = records.read(paths, domain.name)
        records.save(paths, domain.name, records.end_now(recorded, keys))


def forget_others(paths: Paths, known: set[str]) -> None:
    """Delete the ended overrides of domains that are no longer here, as after a migration."""
    for name, recorded in records.read_all(paths)[0].items():
        if name not in known and not records.in_force(recorded):
            records.save(paths, name, [])
