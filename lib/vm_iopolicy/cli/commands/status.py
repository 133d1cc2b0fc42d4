"""`vm-iopolicy status` shows whether each setting is in force."""

from __future__ import annotations

import argparse

from vm_iopolicy.cli import status_text
from vm_iopolicy.cli.output import print_json, print_lines, printable
from vm_iopolicy.engine.findings import DRIFTED, UNENFORCEABLE
from vm_iopolicy.hypervisors.inventory import Inventory
from vm_iopolicy.monitor import nagios, status_report
from vm_iopolicy.util.errors import cause
from vm_iopolicy.util.paths import Paths

NOT_IN_FORCE = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "domains", nargs="*", metavar="DOMAIN", help="a name or a UUID (default: all domains)"
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--summary", action="store_true", help="print one line for each guest")
    length.add_argument(
        "--all",
        action="store_true",
        help="list every setting; by default a large host gets a summary",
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
        lines = status_text.full(report)
        if args.summary:
            lines = status_text.by_guest(report)
        elif len(lines) > status_text.MOST_LINES and not (args.all or args.domains):
            lines = status_text.summary(report)
        if not (report["domains"] or report["unmanaged"]):
            lines.append(f"{inventory.title} has no domains")
        print_lines(lines)
    states = {setting["state"] for setting in status_report.settings(report)}
    return NOT_IN_FORCE if states & {DRIFTED, UNENFORCEABLE} else 0


def _check(args: argparse.Namespace, paths: Paths) -> int:
    try:
        inventory = Inventory.connect().unless_congested()
        report = status_report.report(inventory, paths, args.domains, with_datastores=args.json)
        result = nagios.evaluate(report)
    except Exception as error:  # A traceback exits with 1, which would mean WARNING.
        report, result = {}, nagios.PluginResult(nagios.UNKNOWN, cause(error), {})
    state = nagios.NAMES[result.status]
    if args.json:
        print_json({**report, "check": {"state": state, **result._asdict()}})
        return result.status
    figures = " ".join(f"{name}={count};;;0" for name, count in result.figures.items())
    print(f"VM-IOPOLICY {state} - {_plugin_line(result.summary)}" + (figures and f" | {figures}"))
    for line in status_text.check_details(report) if report else ():
        print(_plugin_line(line))
    return result.status


def _plugin_line(text: str) -> str:
    """Return the text on one line, and escape "|", which begins a plugin's performance data."""
    return printable(text).replace("\n", "; ").replace("|", "\\x7c")
