"""`vm-iopolicy worker` performs one migration. `migrate` runs it in a transient unit."""

from __future__ import annotations

import argparse

from vm_iopolicy.util.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("request", metavar="FILE")


def run(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.migration import worker

    return worker.work(args.request)
