"""vm-iopolicy plan"""

from __future__ import annotations

import argparse
from typing import Any

from vm_iopolicy.cli import pause_and_override_text
from vm_iopolicy.cli.output import print_columns, print_json, printable, warn
from vm_iopolicy.policy import store
from vm_iopolicy.util.paths import Paths

SECTIONS = (
    ("host-wide effects", "host_effects"),
    ("matches nothing", "unmatched"),
    ("warnings", "warnings"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "domains", nargs="*", metavar="DOMAIN", help="a name or a UUID (default: all domains)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.actions.plan import make_plan
    from vm_iopolicy.hypervisors.detect import Inventory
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
        _print(report)
    return int(bool(report["problems"]) or any(each["error"] for each in report["domains"]))


def _print(report: dict[str, Any]) -> None:
    pause_and_override_text.show(report)
    for domain in report["domains"]:
        print(printable(domain["name"]) + ("" if domain["running"] else " (shut off)"))
        rows = [
            (each["when"].replace("-", " "), f"{each['what']}: {each['before']} -> {each['after']}")
            for each in domain["changes"]
        ]
        rows += [("warning", warning) for warning in domain["warnings"]]
        rows += [("refused", domain["error"])] if domain["error"] else []
        print_columns(rows or [("nothing to change", "")], "  ")
    for disk in report["shares"]:
        print(f"shares of {disk['disk']}, when all are busy" + (disk["obstacle"] and ": none hold"))
        if disk["obstacle"]:
            print(f"  {disk['obstacle']}")
            continue
        print_columns(
            (
                (
                    each["domain"],
                    f"{each['percent']:.1f}%",
                    f"weight {each['weight']}" + (f" in {each['group']}" if each["group"] else ""),
                    "" if each["running"] else "once started",
                )
                for each in disk["guests"]
            ),
            "  ",
        )
    for title, key in SECTIONS:
        if report[key]:
            print(printable("\n  ".join([title, *report[key]])))
    if not (report["domains"] or report["host_effects"]):
        print("nothing to change")
