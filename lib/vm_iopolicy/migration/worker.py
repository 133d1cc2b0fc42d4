"""The process that performs a migration. It has its own unit, so that it outlives the command."""

from __future__ import annotations

import json
import signal
from typing import Any

from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration import locks, summary
from vm_iopolicy.migration.decision import BACK
from vm_iopolicy.migration.events import Reporter
from vm_iopolicy.migration.options import Options
from vm_iopolicy.migration.transport import PeerConnection, set_link_timeout
from vm_iopolicy.migration.worker_unit import ABORT
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Error, Refused, cause
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.threads import in_background


def work(request_path: str) -> int:
    """Perform the request that `worker_unit.launch` wrote, and report the result as an event."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {ABORT, signal.SIGTERM})
    try:
        with open(request_path, encoding="utf-8") as file:
            request = json.load(file)
        paths, name = Paths(*request["paths"]), request["domain"]
    except (ValueError, LookupError, TypeError):
        hint = "see: vm-iopolicy migrate --help"
        raise Refused(f"{request_path} is not a request from migrate", hint) from None
    files.remove(request_path)
    with locks.of_domain(paths, name, deadline=5):
        report = Reporter(name)
        try:
            result = _run(paths, name, request, report)
        except (Error, OSError) as error:
            result = summary.of_refusal(name, error, cause(error))
        report.result(result)
    return 0


def _run(paths: Paths, name: str, request: dict[str, Any], report: Reporter) -> dict[str, Any]:
    options = Options.of(request["options"]) if request["options"] else None
    journal = journals.load(paths, name)
    if known := options or (journal and Options.of(journal.options)):
        set_link_timeout(known.link_timeout)
    connection = PeerConnection(options.host) if options else None
    # These imports take as long as the destination needs to answer, so ssh is started first.
    from vm_iopolicy.hypervisors import detect
    from vm_iopolicy.migration.runner import Runner

    runner = Runner(paths, detect.connect_for_migration(paths), name, report)

    def abort(*_: object) -> None:
        runner.goal, runner.is_aborted = BACK, True

    def end(*_: object) -> None:
        runner.must_end = True

    signal.signal(ABORT, abort)
    signal.signal(signal.SIGTERM, end)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {ABORT, signal.SIGTERM})
    in_background(runner.source.watch, "link", runner.check_link)
    in_background(runner.source.watch, "mirror", runner.source.check_mirror)
    if request["abort"]:
        abort()
    try:
        if options:
            outcome = runner.start(options, connection)
        elif runner.source.record:
            outcome = runner.resolve()
        else:
            raise Refused(f"{name} has no unresolved migration")
    finally:
        runner.steps.disconnect()
    report.step("")
    return summary.of_run(runner, outcome, report)
