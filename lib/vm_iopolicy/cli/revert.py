"""vm-iopolicy revert"""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from vm_iopolicy.cli.output import print_json, printable
from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.errors import Error, Refused
from vm_iopolicy.paths import Paths
from vm_iopolicy.policy import store


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("domains", nargs="*", metavar="DOMAIN", help="default: all")
    parser.add_argument("--json", action="store_true")
    parser.add_argument(
        "--for-removal",
        action="store_true",
        help="what removing the package runs: never fails, and lists what remains",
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

    from vm_iopolicy.cli.changing import Run
    from vm_iopolicy.hypervisors.libvirt.connection import Connection, translated
    from vm_iopolicy.hypervisors.libvirt.reconcile import is_untouched

    domains = Connection().select(args.domains)
    policies = store.load(paths)
    # Marking a domain that has no policy would silently keep a later one from it.
    with translated():
        ours = [
            domain
            for domain in domains
            if policies.concerns(domain.name, domain.uuid) or not is_untouched(domain, paths)
        ]
    reverting = Run(paths, args.json)
    reverting.change(ours, policies, reverted=True)
    return reverting.finish()


def _remove(paths: Paths) -> Iterator[str]:
    try:
        from vm_iopolicy.hypervisors.libvirt import removal

        yield from removal.withdraw_all(paths)
        yield from removal.release_host(paths)
    except (Error, OSError) as error:
        yield f"whatever was not reached: {cause(error)}"
