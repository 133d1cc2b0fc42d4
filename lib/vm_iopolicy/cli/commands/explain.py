"""`vm-iopolicy explain` shows a domain's resolved policy, and where each value comes from."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from vm_iopolicy.cli import pause_and_override_text
from vm_iopolicy.cli.output import print_columns, print_json, print_lines, printable, warn
from vm_iopolicy.policy import spelling, store
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.policy.runtime import layering, patterns
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.policy.runtime.resolved import Policy
from vm_iopolicy.util.errors import Error, Refused
from vm_iopolicy.util.paths import Paths


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("domain", metavar="DOMAIN", help="a name or a UUID")
    parser.add_argument(
        "--uuid", type=_uuid, help="the domain's UUID, for files that match domains by UUID"
    )
    parser.add_argument(
        "--tag",
        action="append",
        help="explain the policy with this tag, in place of the domain's own; can be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the policy as JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    policies = store.preview(paths)
    policy, refusal = None, None
    tags = functools.cache(lambda: args.tag or _own_tags(args.domain, policies))
    try:
        policy = policies.resolve(DomainId(args.domain, args.uuid, tags))
    except Refused as error:
        refusal = str(error)
    files = policy.files if policy else []
    described = (policies.file(path) for path in files if path in policies.compiled["files"])
    descriptions = {file["path"]: file["description"] for file in described if file["description"]}
    settings = list(_settings(policy)) if policy else []
    overrides = records.report(args.domain, records.in_force(records.read(paths, args.domain)))
    if args.json:
        print_json(
            {
                "domain": args.domain,
                "files": files,
                "descriptions": descriptions,
                "policy": policy.document() if policy else None,
                "settings": settings,
                "overrides": overrides,
                "refused": refusal,
                "problems": [problem.report() for problem in policies.problems],
            }
        )
    else:
        for problem in policies.problems:
            if not refusal:
                warn(f"warning: {problem}")
            if not refusal and problem.last_valid_in_use:
                warn("note: its last valid version is in use")
        print_lines(f"{path}: {' '.join(text.split())}" for path, text in descriptions.items())
        _print(args.domain, files, settings, refusal)
        # The table has no row for a key that an override removes, so list the overrides too.
        pause_and_override_text.show({"paused": None, "overrides": overrides, "unlifted": []})
    return 1 if refusal or any(problem.path in files for problem in policies.problems) else 0


def _own_tags(name: str, policies: store.PolicySet) -> Sequence[str]:
    """The files may be meant for another host, so the domain need not exist here."""
    from vm_iopolicy.hypervisors.inventory import Inventory

    try:
        inventory = Inventory.connect()
        domain = inventory.select_one(inventory.domains(policies.host), name)
    except Error as error:
        warn(f"warning: its tags are not known, since {error.message}; give them with --tag")
        return []
    return domain.id.tags()


def _print(domain: str, files: list[str], settings: list[dict[str, Any]], why: str | None) -> None:
    if why:
        warn(why)
    elif not (files or settings):
        print(printable(f"no file matches {domain}, so it is left alone"))
    elif not settings:
        print(printable(f"{domain} is matched, and nothing is set: {', '.join(files)}"))
    else:
        print_columns((each["key"], each["text"], each["origin"]) for each in settings)


def _settings(policy: Policy) -> Iterator[dict[str, Any]]:
    def row(key: str, value: object, origin: str | None) -> dict[str, Any]:
        return {"key": key, "value": value, "text": spelling.setting(key, value), "origin": origin}

    for scope, entries in policy.scopes.items():
        for key, entry in sorted(entries.items()):
            yield row(layering.dotted(scope, key), entry.value, entry.origin)
            if key == "group" and policy.group_weight is not None:
                yield row("group.weight", policy.group_weight, policy.origin("group.weight"))
            if key == "group" and policy.group_limit:
                yield row("group.limit", policy.group_limit, policy.origin("group.limit"))


def _uuid(text: str) -> str:
    if not patterns.is_uuid(text):
        raise argparse.ArgumentTypeError("expected 8-4-4-4-12 hexadecimal digits")
    return text
