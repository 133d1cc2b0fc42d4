"""`vm-iopolicy plan` shows what `apply` would change."""

from __future__ import annotations

import argparse

from vm_iopolicy.cli import plan_text
from vm_iopolicy.cli.output import print_json, print_lines, warn
from vm_iopolicy.policy import store
from vm_iopolicy.util.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "domains", nargs="*", metavar="DOMAIN", help="a name or a UUID (default: all domains)"
    )
    parser.add_argument("--all", action="store_true", help="list every guest, even on a large host")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.actions.plan import make_plan
    from vm_iopolicy.hypervisors.inventory import Inventory
    from vm_iopolicy.monitor import status_report

    policies = store.preview(paths)
    report = make_plan(Inventory.connect(), args.domains, policies, paths)
    report["problems"] = [str(problem) for problem in policies.problems]
    named = [each["name"] for each in report["domains"]] if args.domains else None
    report |= status_report.interventions(paths, named)
    for problem in report["problems"]:
        warn(problem)
    if args.json:
        print_json(report)
    else:
        print_lines(plan_text.lines(report, bool(args.domains), args.all))
    return int(bool(report["problems"]) or any(each["error"] for each in report["domains"]))
