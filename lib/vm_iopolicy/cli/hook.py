"""vm-iopolicy hook. The installed hook's own calls take a shorter way, from __main__."""

from __future__ import annotations

import argparse

from vm_iopolicy.hypervisors.libvirt import hook
from vm_iopolicy.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("driver", choices=["qemu"])
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("operation", metavar="OPERATION")
    parser.add_argument("rest", nargs="*", metavar="SUB-OPERATION EXTRA", default=[])


def run(args: argparse.Namespace, paths: Paths) -> int:
    return hook.main(paths, args.name, args.operation)
