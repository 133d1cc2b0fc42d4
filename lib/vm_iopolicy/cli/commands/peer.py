"""`vm-iopolicy peer` serves a migration on the destination. The source runs it through ssh."""

from __future__ import annotations

import argparse
import sys

from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    """The command reads its requests from standard input."""
    parser.add_argument("--channel", action="store_true", help="carry disks or memory")


def run(args: argparse.Namespace, paths: Paths) -> int:
    if sys.stdin.isatty():
        raise Refused("peer is for other hosts to run", "see: vm-iopolicy migrate --help")
    if args.channel:
        from vm_iopolicy.migration import channel_server

        channel_server.serve()
    else:
        from vm_iopolicy.migration import peer_server

        peer_server.serve(paths)
    return 0
