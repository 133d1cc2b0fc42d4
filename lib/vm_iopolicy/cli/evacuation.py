"""Implements `migrate --all`, which checks every guest and then moves one after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vm_iopolicy.cli import migration_runner
from vm_iopolicy.cli.migration_plan import find_shortages, propose
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration import summary, worker_unit
from vm_iopolicy.migration.options import Options
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

Result = dict[str, Any]


def evacuate(paths: Paths, options: Options, show: Callable[[Result], None] | None) -> list[Result]:
    """Move every guest. Migrations that an earlier run has left unresolved are finished first."""
    results: list[Result] = []

    def report(result: Result) -> bool:
        """Report a result, and return whether the next migration may start."""
        results.append(result)
        if show:
            show(result)
        return bool(result["outcome"] != summary.UNRESOLVED)

    for journal in journals.everything(paths):
        if journal.role == journals.SOURCE and journal.peer == options.host:
            name = journal.name
            if not report(
                migration_runner.follow(paths, name)
                if worker_unit.running(name)
                else migration_runner.migrate(paths, name, None)
            ):
                return results
    proposals = propose(paths, None, options, {result["domain"] for result in results})
    if shortages := find_shortages(proposals):
        raise Refused("\n  ".join([f"{options.host} cannot take all of the guests:", *shortages]))
    for proposal in sorted(proposals, key=lambda proposal: not proposal.reasons):
        name = proposal.guest.name
        if proposal.reasons:
            report(summary.of_refusal(name, proposal.refusal(), str(proposal.refusal())))
        elif not report(migration_runner.migrate(paths, name, proposal.options)):
            break
    return results
