"""`vm-iopolicy capacity` shows what each datastore can do, and how many more guests fit."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from typing import Any

from vm_iopolicy.actions import capacity
from vm_iopolicy.cli.output import columns, print_json, print_lines, warn
from vm_iopolicy.history import database, query
from vm_iopolicy.hypervisors.inventory import Inventory
from vm_iopolicy.policy import store
from vm_iopolicy.util import times, wording
from vm_iopolicy.util.errors import Error, cause
from vm_iopolicy.util.paths import Paths

PEAK_DAYS = 7
INDENT = "  "
UNKNOWN = "unknown; run: vm-iopolicy calibrate, or state its capacity in host.yaml"
Row = dict[str, Any]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "datastore", nargs="?", metavar="DATASTORE", help="a name, or a path on it (default: all)"
    )
    parser.add_argument(
        "--add",
        action="append",
        metavar="PROFILE",
        help="how many more guests with this profile or tag fit (default: every tag)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    policies = store.load(paths)
    report = capacity.report(Inventory.connect(), policies, paths, args.datastore, args.add or [])
    peaks = {}
    try:
        peaks = _peaks(paths)
    except Error as error:
        report["warnings"].append(cause(error))
    for row in report["datastores"]:
        row["peak_iops"], row["peak_time"] = peaks.get(row["id"], (None, None))
    if args.json:
        print_json(report)
        return 0
    for position, row in enumerate(report["datastores"]):
        print_lines([""] * bool(position) + list(_lines(row)))
    if not report["datastores"]:
        print("no guest has a disk, and no disk is calibrated; give the path of a datastore")
    for warning in report["warnings"]:
        warn(f"warning: {warning}")
    return 0


def _peaks(paths: Paths) -> dict[str, tuple[int, str]]:
    """Return the IOPS and the time of each datastore's busiest minute, by its id."""
    found, now = {}, time.time()
    with query.opened(paths, now - PEAK_DAYS * database.DAY, now) as period:
        for series in period.series.values() if period else ():
            steps = period.steps(series) if period and series.kind == database.DATASTORE else {}
            if rates := [
                (each.requests / each.seconds, at) for at, each in steps.items() if each.seconds
            ]:
                found[series.key] = round(max(rates)[0]), times.timestamp(max(rates)[1])
    return found


def _lines(row: Row) -> Iterator[str]:
    yield f"datastore {row['name']}, with {wording.count(row['guests'], 'guest')}"
    iops, reserved, sold = (
        row["capacity_iops"],
        f"{row['reserved_iops']} IOPS",
        f"{row['sold_iops']} IOPS in limits",
    )
    if iops:
        reserved = f"{row['reserved_iops']} of {row['reservable_iops']} IOPS"
        sold += f", {row['sold_iops'] / iops:.1f} times the capacity"
    if row["reserved_when_all_run_iops"] != row["reserved_iops"]:
        reserved += f", and {row['reserved_when_all_run_iops']} when all guests run"
    if row["unlimited_guests"]:
        sold += f"; {wording.count(row['unlimited_guests'], 'guest')} without one"
    peak = f"{row['peak_iops']} IOPS at {row['peak_time']}" if row["peak_time"] else "not recorded"
    facts = [("capacity", f"{iops} IOPS" if iops else UNKNOWN), ("reserved", reserved)]
    yield from columns([*facts, ("sold", sold), (f"peak in {PEAK_DAYS} days", peak)], INDENT)
    tiers = [
        (each["name"], str(each["guests"]), str(each["running"]), _iops(each["worst_case_iops"]))
        for each in row["tiers"]
    ]
    if tiers:
        yield from columns([("TIER", "GUESTS", "RUNNING", "WORST CASE"), *tiers], INDENT)
    for each in row["fit"]:
        more = each["reason"] if each["more"] is None else f"{each['more']} more can start"
        worst = each["worst_case_iops"]
        next_one = (
            f"; the next would get {worst} IOPS at worst" if worst and each["more"] != 0 else ""
        )
        yield f"{INDENT}{each['name']}: {more}{next_one}"


def _iops(value: int | None) -> str:
    return "-" if value is None else f"{value} IOPS"
