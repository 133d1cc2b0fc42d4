"""`vm-iopolicy pause` stops repairs and refusals, and leaves all settings in force."""

from __future__ import annotations

import argparse

from vm_iopolicy.cli import durations, pause_and_override_text
from vm_iopolicy.cli.output import print_json, printable, warn
from vm_iopolicy.host import log
from vm_iopolicy.state import disk_full_fallback, pause
from vm_iopolicy.util.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--for",
        dest="period",
        type=durations.period,
        metavar="TIME",
        help="how long the pause lasts, such as 30m or 2h (default: until resume)",
    )
    parser.add_argument(
        "--reason", metavar="TEXT", help="the reason for the pause, which status shows"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    paused = pause.begin(paths, args.period, args.reason).report()
    message = pause_and_override_text.of_pause(paused)
    log.emit("paused", message, log.WARNING)
    if fault := disk_full_fallback.full_filesystem_message(paths):
        warn(f"warning: {fault}")
    if args.json:
        print_json({"paused": paused})
    else:
        print(printable(message))
    return 0
