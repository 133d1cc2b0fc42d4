"""Turns the status report into the result of a Nagios plugin, for `status --check`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from vm_iopolicy.engine.findings import DRIFTED, ENFORCED, PENDING, UNENFORCEABLE
from vm_iopolicy.monitor import status_report
from vm_iopolicy.util import wording

OK, WARNING, CRITICAL, UNKNOWN = range(4)
NAMES = ("OK", "WARNING", "CRITICAL", "UNKNOWN")
WORST_FIRST = (CRITICAL, UNKNOWN, WARNING, OK)


class Remark(NamedTuple):
    status: int
    text: str


class PluginResult(NamedTuple):
    """`status --check --json` prints these fields by name."""

    status: int
    summary: str
    figures: dict[str, int]


def evaluate(report: dict[str, Any]) -> PluginResult:
    remarks = sorted(_remarks(report), key=lambda each: WORST_FIRST.index(each.status))
    states = Counter(each["state"] for each in status_report.settings(report))
    figures = {
        "domains": len(report["domains"]),
        **{state: states[state] for state in (ENFORCED, PENDING, DRIFTED, UNENFORCEABLE)},
        "refused": len(report["refused"]),
        "problems": len(report["problems"]),
        "overrides": len({each["domain"] for each in report["overrides"]}),
        "paused": int(bool(report["paused"])),
    }
    status = remarks[0].status if remarks else OK
    texts = [each.text for each in remarks]
    if status == OK:
        counts = f"{wording.count(states[ENFORCED], 'setting')} enforced, {states[PENDING]} pending"
        texts.insert(0, f"{wording.count(figures['domains'], 'domain')}, {counts}")
    return PluginResult(status, "; ".join(texts), figures)


def _remarks(report: dict[str, Any]) -> Iterator[Remark]:
    def about(status: int, what: str, names: list[str]) -> list[Remark]:
        return [Remark(status, f"{what}: {wording.abbreviate(names)}")] if names else []

    def domains(key: str) -> list[str]:
        return [each["domain"] for each in report[key]]

    if not report["service_running"]:
        yield Remark(CRITICAL, "the service is not running")
    elif report["governor_trouble"]:
        yield Remark(CRITICAL, report["governor_trouble"])
    unseen = [each["name"] for each in report["domains"] if each["unseen"]]
    rows = [each for each in status_report.settings(report) if each["name"] not in unseen]
    for state in (DRIFTED, UNENFORCEABLE):
        affected = [f"{each['name']} {each['key']}" for each in rows if each["state"] == state]
        yield from about(CRITICAL, state, affected)
    yield from about(CRITICAL, "start refused", domains("refused"))
    unresolved = [each["domain"] for each in report["migrations"] if not each["running"]]
    yield from about(CRITICAL, "migration unresolved", unresolved)
    yield from about(UNKNOWN, "cannot examine", unseen)
    if report["paused"]:
        yield Remark(WARNING, f"paused since {report['paused']['since']}")
    for key, what in (("wrong_model", "wrong model"), ("shares_unmet", "shares not met")):
        yield from about(WARNING, what, [disk["name"] for disk in report["disks"] if disk[key]])
    yield from about(WARNING, "broken", [each["path"] for each in report["problems"]])
    yield from about(WARNING, "policy lost", domains("lost_policies"))
    unmatched = [each["path"] for each in report["unmatched_files"]]
    yield from about(WARNING, "matches no domain", unmatched)
    yield from about(
        WARNING, "no such device", [d["name"] for d in report["domains"] if d["unmatched"]]
    )
    yield from about(WARNING, "a change failed", domains("failures"))
    yield from about(WARNING, "ended override still in effect", domains("unlifted"))
    yield from about(WARNING, "reverted", [d["name"] for d in report["domains"] if d["reverted"]])
    yield from about(WARNING, "not restored", report["leftovers"])
    if report["waiting"]:
        yield Remark(WARNING, "edited files are waiting")
    yield from about(OK, "overridden", domains("overrides"))
    yield from about(OK, "group overridden", [each["group"] for each in report["group_overrides"]])
