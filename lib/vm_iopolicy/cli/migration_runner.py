"""Starts a migration's worker and follows it. Ctrl-C ends the display, but not the migration."""

from __future__ import annotations

from typing import Any

from vm_iopolicy.cli.migration_progress import Meter, describe
from vm_iopolicy.cli.output import warn
from vm_iopolicy.migration import events, summary, worker_unit
from vm_iopolicy.migration.options import Options
from vm_iopolicy.util.errors import NeedsAdministrator
from vm_iopolicy.util.paths import Paths

INTERRUPTED = 130


def migrate(
    paths: Paths, name: str, options: Options | None, abort: bool = False, is_alone: bool = True
) -> dict[str, Any]:
    """Start a worker, follow it, and return its result."""
    try:
        worker_unit.launch(paths, name, options._asdict() if options else None, abort)
    except KeyboardInterrupt:
        return left_running(name)
    return follow(paths, name, is_alone)


def follow(paths: Paths, name: str, is_alone: bool = True) -> dict[str, Any]:
    """Print the worker's events, and return its result.

    Unless `is_alone`, other migrations print too, so each line of progress names the guest.
    """
    meter, printed = Meter(None if is_alone else name), set()
    try:
        for event in events.follow(name):
            if event["kind"] == "progress":
                meter.show(event)
                continue
            meter.clear()
            if event["kind"] == "step":
                warn(f"{name}: {describe(event['step'])}")
            elif event["kind"] == "warning":
                warn(f"{name}: warning: {event['message']}")
                printed.add(event["message"])
            elif event["kind"] == "result":
                result: dict[str, Any] = event["result"]
                for warning in result["warnings"]:
                    if warning not in printed:
                        warn(f"{name}: warning: {warning}")
                return result
    except KeyboardInterrupt:
        return left_running(name)
    finally:
        meter.clear()
    from vm_iopolicy.migration import journal as journals  # It is slow to import.

    lines = [
        "the migration's worker has ended without a result; journalctl -t vm-iopolicy may say why"
    ]
    if journal := journals.load(paths, name):
        lines += [summary.describe_status(journal), f"hint: {journal.advice()}"]
    return summary.result(name, summary.UNRESOLVED, NeedsAdministrator.status, "\n".join(lines))


def left_running(name: str) -> dict[str, Any]:
    message = (
        f"the migration of {name} goes on in the background\n"
        f"to follow it: vm-iopolicy migrate --resume {name}\n"
        f"to end it, with the guest on this host: vm-iopolicy migrate --abort {name}"
    )
    return summary.result(name, summary.UNRESOLVED, INTERRUPTED, message)
