"""Describes how a migration has ended, as a message and for --json."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from vm_iopolicy.hypervisors.migration_driver import OFF
from vm_iopolicy.migration import LUN, VIA, decision
from vm_iopolicy.util.errors import Error, NeedsAdministrator, Refused, RolledBack
from vm_iopolicy.util.units import round_size

if TYPE_CHECKING:
    from vm_iopolicy.migration.events import Reporter
    from vm_iopolicy.migration.journal import Journal
    from vm_iopolicy.migration.runner import Runner

MOVED, STAYED, REFUSED, UNRESOLVED = "moved", "stayed", "refused", "unresolved"
NONE = "none"  # There was nothing to resolve.


def result(name: str, outcome: str, status: int, message: str, **more: Any) -> dict[str, Any]:
    """Return a result with every field of --json. `status` is the command's exit status."""
    unknown = dict.fromkeys(("host", "mode", "state", "seconds", "downtime", "memory_bytes"))
    unknown["sent_bytes"] = None
    rest = {**unknown, "disk_bytes": 0, "steps": {}, "kept": [], "warnings": [], **more}
    return {"domain": name, "outcome": outcome, "status": status, "message": message, **rest}


def of_refusal(name: str, error: Exception, message: str) -> dict[str, Any]:
    return result(
        name, REFUSED, error.status if isinstance(error, Error) else Refused.status, message
    )


def of_run(runner: Runner, outcome: str, report: Reporter) -> dict[str, Any]:
    """Return the result of a worker's run. `outcome` is one of those in `decision`."""
    journal, statistics = runner.source.record or runner.last, runner.steps.statistics
    assert journal
    name, host, seconds = journal.name, journal.peer, time.monotonic() - report.began
    state = statistics.state
    if outcome == decision.MOVED:
        word, status, lines = MOVED, 0, [f"{name} has moved to {host}{_figures(runner, seconds)}"]
        if runner.is_aborted:
            lines.append(f"it was too late to abort; migrate it back from {host}")
        if state == OFF:
            lines.append(f"it is shut off, and can be started on {host}")
        lines += [f"the old copy is kept as {full_name}" for full_name in statistics.kept]
    elif outcome in (decision.STAYED, decision.STAYED_WITH_LEFTOVERS, decision.AGAIN):
        has_leftovers = outcome == decision.STAYED_WITH_LEFTOVERS
        word, status = STAYED, 0 if runner.is_aborted else RolledBack.status
        state = runner.source.driver.state(name)
        lines = [
            *filter(None, [runner.failure]),
            f"{name} stays on this host, with all of its data",
        ]
        lines += ["it is shut off, and can be started here"] if state == OFF else []
        if has_leftovers:
            lines.append(
                f"{host} does not answer, and may have an unfinished copy; "
                f"when it is back, run: vm-iopolicy migrate --abort {name}"
                + (f", or to go on with that copy, --resume {name}" if journal.uses_copier else "")
            )
    else:
        word, status = UNRESOLVED, NeedsAdministrator.status
        lines = [*filter(None, [runner.failure]), _why_unresolved(journal, outcome)]
    return result(
        name,
        word,
        status,
        "\n".join(lines),
        host=host,
        mode=journal.mode,
        state=state,
        seconds=round(seconds, 2),
        downtime=None if statistics.downtime is None else round(statistics.downtime, 3),
        disk_bytes=statistics.disk_bytes,
        sent_bytes=statistics.sent_bytes,
        memory_bytes=statistics.memory_bytes,
        steps={step: round(spent, 2) for step, spent in report.seconds.items()},
        kept=statistics.kept,
        warnings=report.warnings + statistics.warnings,
    )


def describe_status(journal: Journal) -> str:
    """Describe the status of an unresolved migration, from the source's journal."""
    name, host = journal.name, journal.peer
    if journal.released:
        return f"{name} stays on this host, and {host} may have an unfinished copy"
    if journal.taken:
        return f"{name} belongs to {host}, and the migration is not finished yet"
    if journal.place == LUN:
        holder = "the LUN" if journal.mode == VIA else host
        return f"the disks of {name} are on {holder}, and the guest depends on it and on this host"
    if journal.offered:
        return f"{name} may have reached {host}"
    return f"{name} and its disks are on this host, but it cannot be started"


def _why_unresolved(journal: Journal, outcome: str) -> str:
    """Explain why the worker has left the migration unresolved."""
    name, host = journal.name, journal.peer
    if outcome == decision.CONFLICT:
        return (
            f"both this host and {host} have {name}, and either may have newer data; "
            'see "Both hosts have the guest" in /usr/share/doc/vm-iopolicy/migration.md'
        )
    if outcome == decision.FORGOTTEN:
        return (
            f"{describe_status(journal)}, but {host} has no record of the migration: "
            "is it the same host?"
        )
    return f"{describe_status(journal)}\nhint: {journal.advice()}"


def _figures(runner: Runner, seconds: float) -> str:
    statistics = runner.steps.statistics
    parts = [f"{round_size(statistics.disk_bytes)} of disk"] if statistics.disk_bytes else []
    parts += [f"{round_size(statistics.memory_bytes)} of memory"] if statistics.memory_bytes else []
    text = f": {' and '.join(parts)} in {seconds:.1f} s" if parts else ""
    return text + (
        "" if statistics.downtime is None else f", with {statistics.downtime:.2f} s of downtime"
    )
