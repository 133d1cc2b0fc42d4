"""`vm-iopolicy service` is the main program of vm-iopolicy.service."""

from __future__ import annotations

import argparse

from vm_iopolicy.util.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ended",
        action="store_true",
        help="remove the governor's adjustments after the service has stopped",
    )


def run(args: argparse.Namespace, paths: Paths) -> int:
    if args.ended:
        from vm_iopolicy.service.cleanup import remove_adjustments

        remove_adjustments(paths)
        return 0

    from vm_iopolicy.service.loop import Service

    Service(paths).run()
    return 0
