"""`vm-iopolicy metrics` prints Prometheus metrics, or writes them to a file."""

from __future__ import annotations

import argparse
import sys

from vm_iopolicy.cli.durations import seconds
from vm_iopolicy.cli.output import print_json, warn
from vm_iopolicy.util.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--output",
        metavar="FILE",
        help="replace FILE atomically, for node_exporter's textfile collector",
    )
    form.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=25,
        metavar="SECONDS",
        help="how long to wait for the counters, and then for the settings (default: 25)",
    )


def run(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.monitor import metrics, metrics_file

    if args.output is not None:
        metrics_file.check_destination(args.output)
    exposition, causes = metrics.collect(paths, args.timeout, may_start=args.output is None)
    if args.output is not None:
        metrics_file.publish(args.output, exposition.text())
    elif args.json:
        print_json({"metrics": exposition.series()})
    else:
        sys.stdout.buffer.write(exposition.text())
    for cause in causes:
        warn(cause)
    return 1 if causes else 0
