"""The names in a migration's journal, in its result and in the events that its worker writes."""

import json
import os

from tests.json_facts import facts
from tests.unit.released.golden import assert_kept
from vm_iopolicy.host import kernel_files, log, processes
from vm_iopolicy.migration import DIRECT, PLAIN, VIA, decision, events, summary
from vm_iopolicy.migration.decision import Step


def test_the_names_of_steps():
    assert_kept("migration-steps", (step.value for step in Step))


def test_the_routes():
    routes = (f"{mode}: {' '.join(decision.route(mode))}" for mode in (DIRECT, VIA, PLAIN))
    assert_kept("migration-routes", routes)


def test_the_events_of_a_worker(tmp_path, monkeypatch):
    process = processes.find(os.getpid())
    monkeypatch.setattr(processes, "find", lambda pid: process)
    monkeypatch.setattr(kernel_files, "ROOT", str(tmp_path))
    logged = []
    monkeypatch.setattr(log, "emit", lambda event, *_, **__: logged.append(f"logs {event}"))
    reporter = events.Reporter("db")
    reporter.step("copy")
    reporter.progress(1, 2)
    reporter.warning("slow")
    reporter.result(summary.result("db", summary.MOVED, 0, "db has moved"))
    written = (tmp_path / "run/vm-iopolicy/events/db").read_text().splitlines()
    lines = [
        f"{event['kind']}: {fact}" for event in map(json.loads, written) for fact in facts(event)
    ]
    outcomes = (summary.MOVED, summary.STAYED, summary.REFUSED, summary.UNRESOLVED, summary.NONE)
    assert_kept("migration-events", [*lines, *logged, *(f"outcome {word}" for word in outcomes)])
