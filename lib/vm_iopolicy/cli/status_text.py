"""Formats the report of `status` for people: in full, or as a summary on a large host."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from vm_iopolicy.actions import lost_policies
from vm_iopolicy.cli import pause_and_override_text
from vm_iopolicy.cli.output import columns
from vm_iopolicy.engine.findings import DRIFTED, ENFORCED, NOT_APPLICABLE, PENDING, UNENFORCEABLE
from vm_iopolicy.monitor import number_format, physical_disk_report, status_report
from vm_iopolicy.util import wording

# A full report with more lines than this does not fit a terminal, and is summarised.
MOST_LINES = 30
INDENT = "  "


def full(report: dict[str, Any]) -> list[str]:
    """Return one line for each setting, followed by the remarks."""
    table = columns(
        (row["name"], row["key"], row["wanted"], row["state"], row["reason"])
        for row in status_report.settings(report)
    )
    table += [line for each in report["datastores"] for line in _datastore(each, with_guests=True)]
    return pause_and_override_text.lines(report) + table + _remarks(report, abbreviated=False)


def summary(report: dict[str, Any]) -> list[str]:
    """Return what needs attention, followed by a count of the settings in each state."""
    # The settings of a shut-off domain are pending only until it starts, which is normal.
    shut_off = [each for each in report["domains"] if not (each["running"] or each["reverted"])]
    shut_off_names = {domain["name"] for domain in shut_off}
    rows = status_report.settings(report)
    listed = [row for row in rows if row["state"] == DRIFTED]
    listed += [row for row in rows if row["state"] == UNENFORCEABLE]
    pending = [row for row in rows if row["state"] == PENDING]
    listed += [row for row in pending if row["name"] not in shut_off_names]

    running = sum(domain["running"] for domain in report["domains"])
    return [
        *pause_and_override_text.lines(report),
        *_by_name(((row["name"], _describe(row)) for row in listed), abbreviated=True),
        *(line for each in report["datastores"] for line in _datastore(each, with_guests=False)),
        *_remarks(report, abbreviated=True),
        f"{wording.count(len(report['domains']), 'domain')} with a policy, {running} running; "
        f"settings: {_counts(rows)}",
        "to see every setting, run: vm-iopolicy status --all, or: vm-iopolicy status DOMAIN",
    ]


def by_guest(report: dict[str, Any]) -> list[str]:
    """Return one line for each guest, followed by the remarks."""
    rows = [("GUEST", "STATE", "TAGS", "GROUP", "SETTINGS")]
    for domain in report["domains"]:
        group = next((each["wanted"] for each in domain["settings"] if each["key"] == "group"), "-")
        state = "running" if domain["running"] else "shut off"
        tags = ",".join(domain["tags"]) or "-"
        rows.append((domain["name"], state, tags, group, _counts(domain["settings"])))
    table = columns(rows) if report["domains"] else []
    return pause_and_override_text.lines(report) + table + _remarks(report, abbreviated=True)


def _counts(rows: list[dict[str, Any]]) -> str:
    states = Counter(row["state"] for row in rows)
    order = (ENFORCED, PENDING, NOT_APPLICABLE, DRIFTED, UNENFORCEABLE)
    return ", ".join(f"{states[state]} {state}" for state in order if states[state]) or "none"


def check_details(report: dict[str, Any]) -> list[str]:
    """Return the lines that follow the summary line of `status --check`."""
    unmet = [
        f"{row['name']}: {_describe(row)}"
        for row in status_report.settings(report)
        if row["state"] in (DRIFTED, UNENFORCEABLE)
    ]
    return pause_and_override_text.lines(report) + unmet + _remarks(report, abbreviated=False)


def _datastore(datastore: dict[str, Any], with_guests: bool) -> list[str]:
    """Return a datastore's controller and its load, and then the share of each guest on it."""
    controller, guests = datastore["controller"], datastore["guests"]
    state = [f"controller {controller}" if controller else "no controller"]
    state += {True: ["congested"], False: ["not congested"], None: []}[datastore["congested"]]
    if capped := sum(any(each["caps"].values()) for each in guests):
        state.append(f"{wording.count(capped, 'guest')} capped")
    load = []
    if datastore["iops"] is not None:
        load.append(f"{number_format.amount(datastore['iops'])} IOPS")
        load.append(f"{number_format.amount(datastore['bandwidth'], 'B')}/s")
    for word in ("latency", "threshold"):
        if datastore[f"{word}_ms"] is not None:
            load.append(f"{word} {number_format.duration(datastore[f'{word}_ms'])}")
    if datastore["capacity_iops"]:
        load.append(f"capacity {datastore['capacity_iops']} IOPS")
    lines = [f"datastore {datastore['name']}: {', '.join(state)}"]
    lines += [INDENT + ", ".join(load)] if load else []
    lines += [f"{INDENT}warning: {datastore['trouble']}"] if datastore["trouble"] else []
    return lines + columns(map(_share, guests if with_guests else ()), INDENT)


def _share(guest: dict[str, Any]) -> tuple[str, ...]:
    wanted = guest["wanted_percent"]
    caps = [f"{disk} {_cap(cap)}" for disk, cap in guest["caps"].items() if cap]
    return (
        guest["name"],
        f"weight {guest['weight']}" + (f" in {guest['group']}" if guest["group"] else ""),
        f"share {number_format.percent(guest['percent'])}",
        "" if wanted is None else f"wanted {number_format.percent(wanted)}",
        f"cap: {'; '.join(caps)}" if caps else "",
    )


def _cap(cap: dict[str, int]) -> str:
    iops, bandwidth = number_format.highest_rates(cap)
    rates = [f"{iops} IOPS"] if iops else []
    return ", ".join(rates + ([f"{number_format.amount(bandwidth, 'B')}/s"] if bandwidth else []))


def _describe(row: dict[str, Any]) -> str:
    return f"{row['key']} is {row['state']}" + (f": {row['reason']}" if row["reason"] else "")


def _by_name(messages: Iterable[tuple[str, str]], abbreviated: bool) -> list[str]:
    """Return "NAME: MESSAGE" for each pair. If abbreviated, equal messages share one line."""
    if not abbreviated:
        return [f"{name}: {message}" for name, message in messages]
    names = defaultdict(list)
    for name, message in messages:
        names[message].append(name)
    return [f"{wording.abbreviate(names[message])}: {message}" for message in names]


def _unmatched_files(files: list[dict[str, Any]], abbreviated: bool) -> list[str]:
    if abbreviated and len(files) > 1:
        return [f"warning: no domain matches {wording.abbreviate(each['path'] for each in files)}"]
    return [
        f"warning: {each['path']}: no domain is {' or '.join(each['patterns'])}" for each in files
    ]


def _remarks(report: dict[str, Any], abbreviated: bool) -> list[str]:
    """Return the lines about everything other than the state of a setting."""
    domains = report["domains"]
    notes = [(d["name"], f"warning: {warning}") for d in domains for warning in d["warnings"]]
    notes += [(d["name"], "its policy sets nothing") for d in domains if not d["settings"]]
    notes += [(each["domain"], f"warning: {each['message']}") for each in report["lost_policies"]]
    lines = _by_name(notes, abbreviated)
    if report["lost_policies"]:
        lines.append(f"hint: {lost_policies.HINT}")
    lines += _unmatched_files(report["unmatched_files"], abbreviated)
    lines += [line for disk in report["disks"] for line in physical_disk_report.remarks(disk)]
    if report["governor_trouble"]:
        lines.append(f"warning: {report['governor_trouble']}")
    if names := report["unmanaged"]:
        lines.append(f"unmanaged: {wording.abbreviate(names) if abbreviated else ', '.join(names)}")
    for incident in report["refused"] + report["failures"]:
        what = "start refused" if incident["refused"] else "failed"
        lines.append(f"{incident['domain']}: {what} at {incident['time']}: {incident['message']}")
    lines += [f"{each['domain']}: {each['message']}" for each in report["migrations"]]
    lines += [f"not restored yet: {leftover}" for leftover in report["leftovers"]]
    lines += [f"warning: {warning}" for warning in report["warnings"]]
    for problem in report["problems"]:
        lines.append(problem["message"])
        if problem["last_valid_in_use"]:
            lines.append(f"the last valid version of {problem['path']} is in use")
    if report["waiting"]:
        command = "resume" if report["paused"] else "apply"
        lines.append(f"edited files are waiting for: vm-iopolicy {command}")
    return lines
