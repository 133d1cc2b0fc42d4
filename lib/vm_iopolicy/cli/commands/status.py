"""vm-iopolicy status"""

from __future__ import annotations

import argparse
from typing import Any

from vm_iopolicy.cli import pause_and_override_text
from vm_iopolicy.cli.output import print_columns, print_json, printable
from vm_iopolicy.engine.findings import DRIFTED, UNENFORCEABLE
from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.hypervisors.detect import Inventory
from vm_iopolicy.monitor import disk_report, nagios, status_report
from vm_iopolicy.util.paths import Paths

NOT_AS_WANTED = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "domains", nargs="*", metavar="DOMAIN", help="a name or a UUID (default: all domains)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--check",
        action="store_true",
        help="act as a Nagios plugin: exit 0 (OK), 1 (warning), 2 (critical) or 3 (unknown)",
    )


def run(args: argparse.Namespace, paths: Paths) -> int:
    if args.check:
        return _check(args, paths)
    inventory = Inventory.connect()
    report = status_report.report(inventory, paths, args.domains)
    if args.json:
        print_json(report)
    else:
        _print(report, inventory.title)
    states = {setting["state"] for setting in status_report.settings(report)}
    return NOT_AS_WANTED if states & {DRIFTED, UNENFORCEABLE} else 0


def _check(args: argparse.Namespace, paths: Paths) -> int:
    try:
        report = status_report.report(Inventory.connect().unless_congested(), paths, args.domains)
        found = nagios.evaluate(report)
    except Exception as error:  # A traceback's status would read as a warning.
        report, found = {}, nagios.Verdict(nagios.UNKNOWN, cause(error), {})
    state = nagios.NAMES[found.status]
    if args.json:
        print_json({**report, "check": {"state": state, **found._asdict()}})
        return found.status
    figures = " ".join(f"{name}={count};;;0" for name, count in found.figures.items())
    print(f"VM-IOPOLICY {state} - {_plain(found.summary)}" + (figures and f" | {figures}"))
    for line in _details(report) if report else ():
        print(_plain(line))
    return found.status


def _details(report: dict[str, Any]) -> list[str]:
    short = [
        f"{row['name']}: {row['key']} is {row['state']}: {row['reason']}"
        for row in status_report.settings(report)
        if row["state"] in (DRIFTED, UNENFORCEABLE)
    ]
    return pause_and_override_text.lines(report) + short + _remarks(report)


def _plain(text: str) -> str:
    """On one line, and without the bar at which a plugin's performance data begins."""
    return printable(text).replace("\n", "; ").replace("|", "\\x7c")


def _print(report: dict[str, Any], hypervisor: str) -> None:
    pause_and_override_text.show(report)
    print_columns(
        (row["name"], row["key"], row["wanted"], row["state"], row["reason"])
        for row in status_report.settings(report)
    )
    lines = _remarks(report)
    if lines or not report["domains"]:
        print(printable("\n".join(lines) or f"{hypervisor} has no domains"))


def _remarks(report: dict[str, Any]) -> list[str]:
    lines = [f"{d['name']}: warning: {w}" for d in report["domains"] for w in d["warnings"]]
    lines += [
        f"{d['name']}: its policy sets nothing" for d in report["domains"] if not d["settings"]
    ]
    lines += [line for disk in report["disks"] for line in disk_report.remarks(disk)]
    if report["governor_trouble"]:
        lines.append(f"warning: {report['governor_trouble']}")
    if report["unmanaged"]:
        lines.append(f"unmanaged: {', '.join(report['unmanaged'])}")
    for each in report["refused"] + report["failures"]:
        what = "start refused" if each["refused"] else "failed"
        lines.append(f"{each['domain']}: {what} at {each['time']}: {each['message']}")
    lines += [f"{each['domain']}: {each['message']}" for each in report["migrations"]]
    lines += [f"not put back yet: {what}" for what in report["leftovers"]]
    lines += [f"warning: {warning}" for warning in report["warnings"]]
    for problem in report["problems"]:
        lines.append(problem["message"])
        if problem["last_valid_in_use"]:
            lines.append(f"the last valid version of {problem['path']} is in use")
    if report["waiting"]:
        remedy = "resume" if report["paused"] else "apply"
        lines.append(f"edited files are waiting for: vm-iopolicy {remedy}")
    return lines
