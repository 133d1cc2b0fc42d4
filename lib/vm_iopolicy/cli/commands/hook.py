"""`vm-iopolicy hook` runs a hook.

For speed, `__main__` handles the calls of the installed hooks itself. This module provides the help
text and the errors for a call with the wrong arguments.
"""

from __future__ import annotations

import argparse

from vm_iopolicy.hooks import HOOKS, run_hook
from vm_iopolicy.util.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("driver", choices=list(HOOKS))
    parser.add_argument("name", metavar="NAME", help="the domain; for xen, block or vif")
    parser.add_argument("operation", metavar="OPERATION")
    parser.add_argument("rest", nargs="*", metavar="SUB-OPERATION EXTRA", default=[])


def run(args: argparse.Namespace, paths: Paths) -> int:
    return run_hook(paths, args.driver, args.name, args.operation)
