"""`vm-iopolicy history` shows what a guest or the datastores did, and who else was busy."""

from __future__ import annotations

import argparse
import re
import sys
import time
from typing import Any

from vm_iopolicy.cli import moments
from vm_iopolicy.cli.output import print_json, print_lines
from vm_iopolicy.history import query, report
from vm_iopolicy.util import times
from vm_iopolicy.util.errors import Error, Refused
from vm_iopolicy.util.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    # argparse would take the -1h of `--since -1h` for an option.
    parser._negative_number_matcher = re.compile(r"-[0-9]")
    parser.add_argument(
        "domain", nargs="?", metavar="DOMAIN", help="a name or a UUID (default: the datastores)"
    )
    parser.add_argument(
        "--since",
        type=moments.parse,
        default="1h",
        metavar="TIME",
        help=f"such as {moments.EXAMPLES} (default: 1h)",
    )
    parser.add_argument("--until", type=moments.parse, metavar="TIME", help="default: now")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the result as JSON")
    form.add_argument("--csv", action="store_true", help="print one row for each step")


def run(args: argparse.Namespace, paths: Paths) -> int:
    until = time.time() if args.until is None else args.until
    if args.since >= min(until, time.time()):
        end = "is in the future" if args.since >= time.time() else "is not before --until"
        hint = "a time of day alone is today's; for an earlier day, give the date too"
        raise Refused(f"--since, which is {times.timestamp(args.since)}, {end}", hint)
    with query.opened(paths, args.since, until) as period:
        if not period:
            hint = "vm-iopolicy.service records it, unless host.yaml says history: false"
            raise Refused("there is no history yet", hint)
        found = report.build(
            period, _guest(period, args.domain, paths) if args.domain is not None else None
        )
    if args.json:
        print_json(found)
    elif args.csv:
        _print_csv(found)
    else:
        import shutil

        from vm_iopolicy.cli import history_text

        is_unicode = sys.stdout.encoding.lower().startswith("utf")
        print_lines(history_text.lines(found, shutil.get_terminal_size().columns, is_unicode))
    return 0


def _guest(period: query.Period, name: str, paths: Paths) -> query.Stored:
    """A guest that has not run since it was renamed is recorded under its old name."""
    if found := period.guest(name):
        return found
    from vm_iopolicy.hypervisors.inventory import Inventory
    from vm_iopolicy.policy import store
    from vm_iopolicy.policy.schema.value_forms import suggest

    try:
        inventory = Inventory.connect()
        domain = inventory.select_one(inventory.domains(store.last_loaded(paths).host), name)
    except Error:
        hint = suggest(name, (each.name for each in period.series.values()))
        raise Refused(f"the history has no guest {name!r}", hint) from None
    if found := period.guest(domain.uuid or name):
        return found._replace(name=domain.name)
    raise Refused(
        f"the history has nothing of {name} yet", "it has each guest once it has run for a minute"
    )


def _print_csv(found: dict[str, Any]) -> None:
    import csv

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["kind", "name", "time", *report.rates([])])
    for series in found["series"]:
        # A spreadsheet would run a name that begins like a formula.
        name = "'" * series["name"].startswith(tuple("=+-@\t\r")) + series["name"]
        writer.writerows([series["kind"], name, *step.values()] for step in series["steps"])
