"""`vm-iopolicy apply` accepts the policy files and puts them in force."""

from __future__ import annotations

import argparse

from vm_iopolicy.cli import pause_and_override_text
from vm_iopolicy.cli.output import warn
from vm_iopolicy.policy import store
from vm_iopolicy.state import pause
from vm_iopolicy.util.paths import Paths

MOST_PASSES = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "domains", nargs="*", metavar="DOMAIN", help="a name or a UUID (default: all domains)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.actions import lost_policies
    from vm_iopolicy.cli.change_runner import ChangeRunner
    from vm_iopolicy.engine.ledger import steered_ids
    from vm_iopolicy.hypervisors.inventory import Inventory

    inventory = Inventory.connect()
    if args.domains:
        # Check the names first, so that the files are not accepted if a name is wrong.
        inventory.select(inventory.domains(store.load(paths).host), args.domains)
    policies = store.accept(paths)
    domains = inventory.select(inventory.domains(policies.host), args.domains)
    for problem in policies.problems:
        warn(str(problem))
    for warning in () if args.domains else inventory.warnings(policies):
        warn(f"warning: {warning}")
    if paused := pause.current(paths):
        warn(f"warning: {pause_and_override_text.of_pause(paused.report())}")
    runner = ChangeRunner(paths, args.json)
    inventory.tidy(policies, paths, clear_marks=not args.domains)
    # If the files change meanwhile, we may have overwritten the service's newer policy with our
    # older one. Apply again in that case, and also when steering has begun or ended, which changes
    # the controller of the guests that came earlier.
    for _ in range(MOST_PASSES):
        steered = steered_ids(paths)
        runner.change_host(policies, reverted=None if args.domains else False)
        runner.change(domains, policies, reverted=False)
        applied, policies = policies, store.load(paths)
        is_settled = policies.generation == applied.generation and steered == steered_ids(paths)
        if is_settled or runner.status:
            break
    inventory.tidy(policies, paths)
    for domain in domains if args.domains and not runner.status else ():
        lost_policies.accept(domain, policies, paths)
    if policies.problems:
        runner.status = max(runner.status, 1)
    if_unchanged = runner.why_unchanged(not args.domains and bool(policies.host.get("disks")))
    return runner.finish(if_unchanged, problems=list(map(str, policies.problems)))
