"""Implements `migrate --all`, which checks and places every guest, and then moves them."""

from __future__ import annotations

from collections.abc import Callable
from concurrent import futures
from typing import Any

from vm_iopolicy.cli import migration_plan, migration_runner
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration import placement, summary, worker_unit
from vm_iopolicy.migration.options import Options
from vm_iopolicy.migration.proposal import Proposal
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.threads import in_background

Result = dict[str, Any]


def evacuate(
    paths: Paths, choices: list[Options], parallel: int, show: Callable[[Result], None] | None
) -> list[Result]:
    """Move every guest. Migrations that an earlier run has left unresolved are finished first.

    `choices` has the options for each destination.
    """
    results: list[Result] = []
    hosts = [options.host for options in choices]

    def report(result: Result) -> bool:
        """Report a result, and return whether the next migration may start."""
        results.append(result)
        if show:
            show(result)
        return bool(result["outcome"] != summary.UNRESOLVED)

    for journal in journals.everything(paths):
        if journal.role == journals.SOURCE and journal.peer in hosts:
            name = journal.name
            if not report(
                migration_runner.follow(paths, name)
                if worker_unit.running(name)
                else migration_runner.migrate(paths, name, None)
            ):
                return results
    done = {result["domain"] for result in results}
    proposals, shortages = migration_plan.propose(paths, None, choices, done)
    if shortages:
        head = f"{' and '.join(hosts)} cannot take all of the guests:"
        raise Refused("\n  ".join([head, *shortages]))
    for proposal in (each for each in proposals if each.reasons):
        refusal = proposal.refusal()
        report(summary.of_refusal(proposal.guest.name, refusal, str(refusal)))
    _move(paths, [each for each in proposals if not each.reasons], parallel, report)
    return results


def _move(
    paths: Paths, waiting: list[Proposal], parallel: int, report: Callable[[Result], bool]
) -> None:
    """Two guests that would write to the same path, such as a common base, move one at a time.

    The second one's preflight then sees what the first has written.
    """
    running: dict[futures.Future[Result], Proposal] = {}
    try:
        while waiting or running:
            busy = {target for each in running.values() for target in placement.targets(each)}
            ready = next((each for each in waiting if not busy & placement.targets(each)), None)
            if ready and len(running) < parallel:
                waiting.remove(ready)
                # The worker's own preflight would refuse a --map that is meant for other guests.
                options = ready.options._replace(mappings=ready.used_mappings)
                arguments = paths, ready.guest.name, options
                started = in_background(
                    migration_runner.migrate, *arguments, is_alone=parallel == 1
                )
                running[started] = ready
                continue
            for ended in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                proposal = running.pop(ended)
                if not report(result := ended.result()):
                    waiting.clear()
                if result["outcome"] == summary.MOVED:
                    _forget_bases(waiting, placement.targets(proposal))
    except KeyboardInterrupt:
        for proposal in running.values():
            report(migration_runner.left_running(proposal.guest.name))


def _forget_bases(waiting: list[Proposal], copied: set[tuple[str, str]]) -> None:
    """A base that has arrived is only read from now on, so its other guests can move together."""
    for proposal in waiting:
        host = proposal.options.host
        proposal.images = [
            each for each in proposal.images if each.is_own or (host, each.target) not in copied
        ]
