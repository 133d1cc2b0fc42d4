"""`vm-iopolicy tag` changes and lists the tags by which policy files match domains."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from functools import partial

from vm_iopolicy.actions import retag
from vm_iopolicy.cli.change_runner import ChangeRunner
from vm_iopolicy.cli.output import print_columns, print_json, printable, warn
from vm_iopolicy.hypervisors.base import Domain
from vm_iopolicy.hypervisors.inventory import Inventory
from vm_iopolicy.policy import store
from vm_iopolicy.policy.schema import value_forms
from vm_iopolicy.policy.schema.pydantic_compat import BadValue
from vm_iopolicy.state import domain_files, pause
from vm_iopolicy.util.errors import Error, Refused
from vm_iopolicy.util.paths import Paths

ACTIONS = {
    "add": "give a domain more tags",
    "remove": "take tags away from a domain",
    "set": "replace all of a domain's tags at once, as for a change of tier",
}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, summary in ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        action.add_argument("domain", metavar="DOMAIN", help="a name or a UUID")
        action.add_argument("names", nargs="+", metavar="TAG", help="a word such as gold")
        action.add_argument("--json", action="store_true", help="print the result as JSON")
    summary = "list the domains with their tags"
    listing = actions.add_parser("list", help=summary, description=summary, allow_abbrev=False)
    listing.add_argument(
        "domains", nargs="*", metavar="DOMAIN", help="a name or a UUID (default: all domains)"
    )
    listing.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    # Any text can be removed, because it may have been typed into the domain's XML.
    for tag in args.names if args.action in ("add", "set") else ():
        try:
            value_forms.Tag.parse(tag)
        except BadValue as error:
            raise Refused(error.cause, error.hint) from None
    policies, inventory = store.load(paths), Inventory.connect()
    domains = inventory.domains(policies.host)
    if args.action == "list":
        _list(inventory.select(domains, args.domains), args.json)
        return 0
    domain = inventory.select_one(domains, args.domain)
    try:
        tags = retag.change(
            domain, partial(_edited, domain, args.action, args.names), policies, paths
        )
    except Error as error:
        error.message = f"{domain.name}: {error.message}"
        raise
    known = policies.compiled["tags"]
    for tag in (each for each in tags if each in args.names and each not in known):
        hint = value_forms.suggest(tag, known) or f"a file needs match: {{tag: {tag}}}"
        warn(f"{domain.name}: warning: no policy file matches the tag {tag}; {hint}")
    if not args.json:
        print(printable(f"{domain.name}: tags: {' '.join(tags) or 'none'}"))
    runner = ChangeRunner(paths, args.json)
    if pause.current(paths):
        warn(f"{domain.name}: warning: the tags take effect after: vm-iopolicy resume")
    else:
        if domain_files.is_reverted(paths, domain.key):
            warn(f"{domain.name}: warning: it is reverted until the next apply")
        runner.change([domain], policies, reverted=None)
    return runner.finish(domain=domain.name, tags=tags)


def _edited(domain: Domain, action: str, given: list[str]) -> Sequence[str]:
    if action == "set":
        return given
    current = domain.id.tags()
    if action == "add":
        return [*current, *given]
    if missing := [tag for tag in given if tag not in current]:
        raise Refused(
            f"it has no tag {missing[0]!r}", f"its tags are: {' '.join(current) or 'none'}"
        )
    return [tag for tag in current if tag not in given]


def _list(domains: list[Domain], as_json: bool) -> None:
    tags = {domain: list(domain.id.tags()) for domain in domains}
    if as_json:
        print_json({"domains": [{"name": d.name, "uuid": d.uuid, "tags": tags[d]} for d in tags]})
    else:
        print_columns((domain.name, " ".join(tags[domain]) or "-") for domain in tags)
