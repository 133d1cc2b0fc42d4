"""`vm-iopolicy doctor` checks the installation, and gives advice on each guest."""

from __future__ import annotations

import argparse
import shutil

from vm_iopolicy.cli.output import print_json, print_lines
from vm_iopolicy.doctor import gather, report, text_report
from vm_iopolicy.doctor.checks.base import ERROR
from vm_iopolicy.util.paths import Paths

INCOMPLETE, BROKEN = 1, 3
WIDEST = 100


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "domains", nargs="*", metavar="DOMAIN", help="a name or a UUID (default: all domains)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    found = report.build(gather.facts(paths), args.domains)
    if args.json:
        print_json(found)
    else:
        width = min(WIDEST, shutil.get_terminal_size((WIDEST, 0)).columns)
        print_lines(text_report.lines(found, width))
    if any(finding["severity"] == ERROR for finding in found["findings"]):
        return BROKEN
    return INCOMPLETE if any(c["result"] == report.NOT_CHECKED for c in found["checks"]) else 0
