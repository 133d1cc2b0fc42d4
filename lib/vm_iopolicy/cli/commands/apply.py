"""vm-iopolicy apply"""

from __future__ import annotations

import argparse

from vm_iopolicy.cli import pause_and_override_text
from vm_iopolicy.cli.output import warn
from vm_iopolicy.policy import store
from vm_iopolicy.state import pause
from vm_iopolicy.util.paths import Paths

ROUNDS = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "domains", nargs="*", metavar="DOMAIN", help="a name or a UUID (default: all domains)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.cli.domain_changes import Run
    from vm_iopolicy.hypervisors.detect import Inventory

    inventory = Inventory.connect()
    if args.domains:
        # A name that is wrong must not leave the files accepted.
        inventory.select(inventory.domains(store.load(paths).host), args.domains)
    policies = store.accept(paths)
    domains = inventory.select(inventory.domains(policies.host), args.domains)
    for problem in policies.problems:
        warn(str(problem))
    for warning in () if args.domains else inventory.warnings(policies):
        warn(f"warning: {warning}")
    if paused := pause.current(paths):
        warn(f"warning: {pause_and_override_text.of_pause(paused.report())}")
    applying = Run(paths, args.json)
    inventory.tidy(policies, paths, clear_marks=not args.domains)
    # If the files change meanwhile, our older policy may land after the service's newer one.
    for _ in range(ROUNDS):
        applying.change_host(policies, reverted=None if args.domains else False)
        applying.change(domains, policies, reverted=False)
        applied, policies = policies, store.load(paths)
        if policies.generation == applied.generation or applying.status:
            break
    inventory.tidy(policies, paths)
    if policies.problems:
        applying.status = max(applying.status, 1)
    if_unchanged = applying.why_unchanged(not args.domains and bool(policies.host.get("disks")))
    return applying.finish(if_unchanged, problems=list(map(str, policies.problems)))
