"""vm-iopolicy apply"""

from __future__ import annotations

import argparse

from vm_iopolicy.cli.output import warn
from vm_iopolicy.paths import Paths
from vm_iopolicy.policy import store

ROUNDS = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("domains", nargs="*", metavar="DOMAIN", help="default: all")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.cli.changing import Run
    from vm_iopolicy.hypervisors.libvirt.connection import Connection
    from vm_iopolicy.hypervisors.libvirt.reconcile import release_vanished

    connection = Connection()
    domains = connection.select(args.domains)
    policies = store.accept(paths)
    for problem in policies.problems:
        warn(str(problem))
    applying = Run(paths, args.json)
    release_vanished(connection, paths, lift_marks=not args.domains)
    # If the files change meanwhile, our older policy may land after the service's newer one.
    for _ in range(ROUNDS):
        applying.change(domains, policies, reverted=False)
        applied, policies = policies, store.load(paths)
        if policies.generation == applied.generation or applying.status:
            break
    if policies.problems:
        applying.status = max(applying.status, 1)
    return applying.finish(problems=[str(problem) for problem in policies.problems])
