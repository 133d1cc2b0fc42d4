"""`vm-iopolicy revert` restores the original settings, until the next `apply`."""

from __future__ import annotations

import argparse

from vm_iopolicy.actions.package_removal import revert_everything
from vm_iopolicy.cli.output import print_json, printable
from vm_iopolicy.policy import store
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "domains", nargs="*", metavar="DOMAIN", help="a name or a UUID (default: all domains)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--for-removal",
        action="store_true",
        help="used when the package is removed: never fail, and list what could not be restored",
    )


def run(args: argparse.Namespace, paths: Paths) -> int:
    if args.for_removal:
        if args.domains:
            raise Refused("--for-removal takes no domains: it reverts them all")
        remaining = list(revert_everything(paths))
        if args.json:
            print_json({"remaining": remaining})
        elif remaining:
            print(printable("\n  ".join(["vm-iopolicy leaves in place:", *remaining])))
        return 0

    from vm_iopolicy.cli.change_runner import ChangeRunner
    from vm_iopolicy.hypervisors.inventory import Inventory

    inventory = Inventory.connect()
    policies = store.load(paths)
    domains = inventory.select(inventory.domains(policies.host), args.domains)
    runner = ChangeRunner(paths, args.json)
    overridden = [domain for domain in domains if records.read(paths, domain.name)]
    runner.end_overrides(overridden, policies, [])
    # Leave out domains without a policy. A reverted mark would block one that is written later.
    managed = []
    for domain in domains:
        with domain.access():
            if policies.has_files(domain.id) or not (
                domain in overridden or domain.is_untouched(paths)
            ):
                managed.append(domain)
    inventory.tidy(policies, paths)
    runner.change(managed, policies, reverted=True)
    if not args.domains:
        runner.change_host(policies, reverted=True)
    inventory.tidy(policies, paths)
    return runner.finish("nothing to revert")
