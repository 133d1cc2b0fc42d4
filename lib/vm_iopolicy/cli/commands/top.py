"""`vm-iopolicy top` shows each guest's I/O, full-screen or as a series of reports."""

from __future__ import annotations

import argparse
import io
import itertools
import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vm_iopolicy.cli.durations import seconds
from vm_iopolicy.cli.output import JSON_VERSION, print_columns, printable
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from rich.console import Console

    from vm_iopolicy.monitor.top_tables import Tables


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "domains", nargs="*", metavar="DOMAIN", help="a name or a glob (default: all guests)"
    )
    parser.add_argument(
        "--by", choices=("guest", "group"), default="guest", help="with group, one line a tenant"
    )
    parser.add_argument(
        "--interval",
        type=seconds,
        default=2,
        metavar="SECONDS",
        help="the time between reports (default: 2)",
    )
    number = parser.add_mutually_exclusive_group()
    number.add_argument("--rounds", type=_count, metavar="N", help="print N reports and exit")
    number.add_argument(
        "--once", action="store_const", const=1, dest="rounds", help="the same as --rounds 1"
    )
    parser.add_argument("--json", action="store_true", help="print each report as one line of JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    from rich.console import Console

    from vm_iopolicy.monitor import top_reports, top_screen, top_selection, top_tables
    from vm_iopolicy.monitor.sampler import Sampler

    every = top_reports.reports(Sampler(paths), args.interval)
    reports: Iterator[dict[str, Any]] = (top_selection.only(each, args.domains) for each in every)
    if args.by == "group":
        reports = map(top_selection.with_groups, reports)
    # The locale may lack a character of a guest's name. An escape would misalign the columns.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    console = Console(highlight=False)
    is_terminal = sys.stdout.isatty() and not console.is_dumb_terminal
    if is_terminal and not (args.rounds or args.json):
        return top_screen.show(console, (top_tables.tables(each, printable) for each in reports))
    status = 0
    for position, report in enumerate(itertools.islice(reports, args.rounds)):
        if args.json:
            print(json.dumps({"version": JSON_VERSION, **report}))
        else:
            print("\n" * bool(position) + report["time"])
            _print(top_tables.tables(report, printable), console if is_terminal else None)
        sys.stdout.flush()
        status = 1 if report["errors"] else 0
    return status


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _print(tables: Tables, console: Console | None) -> None:
    from vm_iopolicy.monitor import top_tables

    for titles, rows in (
        (top_tables.DISKS, tables.disks),
        (top_tables.DATASTORES, tables.datastores),
        (tables.titles, tables.guests),
    ):
        if console:
            for line in top_tables.fitted(titles, rows, console.width):
                console.print(line, no_wrap=True)
        else:
            print_columns(top_tables.plain(titles, rows))
        if rows and rows is not tables.guests:
            print()
    for note in tables.notes:
        print(note)
