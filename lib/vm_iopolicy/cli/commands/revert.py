"""vm-iopolicy revert"""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from vm_iopolicy.cli.output import print_json, printable
from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.hypervisors import detect
from vm_iopolicy.policy import store
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import pause
from vm_iopolicy.util.errors import Error, Refused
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
        remaining = list(_remove(paths))
        if args.json:
            print_json({"remaining": remaining})
        elif remaining:
            print(printable("\n  ".join(["vm-iopolicy leaves in place:", *remaining])))
        return 0

    from vm_iopolicy.cli.domain_changes import Run
    from vm_iopolicy.hypervisors.detect import Inventory

    inventory = Inventory.connect()
    policies = store.load(paths)
    domains = inventory.select(inventory.domains(policies.host), args.domains)
    reverting = Run(paths, args.json)
    overridden = [domain for domain in domains if records.of(paths, domain.name)]
    reverting.end_overrides(overridden, policies, [])
    # Marking a domain that has no policy would silently keep a later one from it.
    ours = []
    for domain in domains:
        with domain.access():
            if policies.has_files(domain.name, domain.uuid) or not (
                domain in overridden or domain.is_untouched(paths)
            ):
                ours.append(domain)
    inventory.tidy(policies, paths)
    reverting.change(ours, policies, reverted=True)
    if not args.domains:
        reverting.change_host(policies, reverted=True)
    inventory.tidy(policies, paths)
    return reverting.finish("nothing to revert")


def _remove(paths: Paths) -> Iterator[str]:
    for part in (_withdraw_from_libvirt, _withdraw_from_xen, _release_host, _end_interventions):
        try:
            yield from part(paths)
        except (Error, OSError) as error:
            yield f"whatever was not reached: {cause(error)}"


def _withdraw_from_libvirt(paths: Paths) -> Iterator[str]:
    if detect.Hypervisor.LIBVIRT in detect.with_domains():
        from vm_iopolicy.hypervisors.libvirt import package_removal

        yield from package_removal.revert_all(paths)


def _withdraw_from_xen(paths: Paths) -> Iterator[str]:
    from vm_iopolicy.hypervisors.xen.package_removal import revert_all

    return revert_all(paths)


def _end_interventions(paths: Paths) -> Iterator[str]:
    """Or they would come back with the package."""
    records.discard_all(paths)
    pause.end(paths)
    return iter(())


def _release_host(paths: Paths) -> Iterator[str]:
    """Hugepages that are in use turn into surplus pages, which go when their guest stops."""
    from vm_iopolicy.engine import ledger

    with ledger.locked(paths) as book:
        for key in list(book.claims):
            book.release(key)
        yield from (knob.describe() for knob in book.leftovers())
