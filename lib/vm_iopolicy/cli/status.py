"""vm-iopolicy status"""

from __future__ import annotations

import argparse
from typing import Any

from vm_iopolicy.cli.output import print_columns, print_json, printable
from vm_iopolicy.engine.findings import DRIFTED, UNENFORCEABLE
from vm_iopolicy.monitor import standing
from vm_iopolicy.paths import Paths

NOT_AS_WANTED = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("domains", nargs="*", metavar="DOMAIN", help="default: all")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.hypervisors.inventory import Inventory

    inventory = Inventory.connect()
    report = standing.report(inventory, paths, args.domains)
    if args.json:
        print_json(report)
    else:
        _print(report, inventory.title)
    states = {setting["state"] for setting in standing.settings(report)}
    return NOT_AS_WANTED if states & {DRIFTED, UNENFORCEABLE} else 0


def _print(report: dict[str, Any], hypervisor: str) -> None:
    print_columns(
        (row["name"], row["key"], row["wanted"], row["state"], row["reason"])
        for row in standing.settings(report)
    )
    lines = [f"{d['name']}: warning: {w}" for d in report["domains"] for w in d["warnings"]]
    lines += [
        f"{d['name']}: its policy sets nothing" for d in report["domains"] if not d["settings"]
    ]
    lines += [
        f"{disk['name']} is run at {disk['percent_of_model']}% of its model, to follow its speed"
        for disk in report["disks"]
        if disk["percent_of_model"] != 100
    ]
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
        lines.append("edited files are waiting for: vm-iopolicy apply")
    if lines or not report["domains"]:
        print(printable("\n".join(lines) or f"{hypervisor} has no domains"))
