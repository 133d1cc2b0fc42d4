"""Implements `vm-iopolicy override --group`, which sets, lists or ends a group's overrides."""

from __future__ import annotations

import argparse
import math
import time

from vm_iopolicy.actions.group_override import GroupOverrides
from vm_iopolicy.cli import pause_and_override_text
from vm_iopolicy.cli.output import print_columns, print_json, print_lines, warn
from vm_iopolicy.engine.findings import Finding
from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.hypervisors.inventory import Inventory
from vm_iopolicy.policy import store
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths


def run(args: argparse.Namespace, paths: Paths) -> int:
    # There is no domain, so the first operand is a setting too.
    words = [*filter(None, [args.domain]), *args.names]
    if not args.end and bool(words) != bool(args.period):
        args.usage_error("an override needs KEY=VALUE and a time, as in --for 2h")
    members = _give(args, words, paths) if args.period else {}
    if args.end:
        _end(args.group, [word.partition("=")[0] for word in words], paths)
    in_force = records.in_force(records.read(paths, args.group, records.GROUPS))
    rows = records.report(args.group, in_force, "group")
    if args.json:
        settings = {name: [each.as_json() for each in found] for name, found in members.items()}
        print_json({"group": args.group, "group_overrides": rows, "members": settings})
        return 0
    print_columns(
        (name, f.key, f.wanted, f.state, f.reason) for name in members for f in members[name]
    )
    report = {"paused": None, "overrides": [], "unlifted": [], "group_overrides": rows}
    print_lines(pause_and_override_text.lines(report) or [f"group {args.group} has no override"])
    return 0


def _give(args: argparse.Namespace, words: list[str], paths: Paths) -> dict[str, list[Finding]]:
    from vm_iopolicy.policy.compile import override_arguments

    new = override_arguments.parse(words, math.ceil(time.time() + args.period), of_group=True)
    for each in new:
        each.reason = args.reason
    members = _overrides_of(args.group, paths).give(new)
    if not governor_status.is_governed():
        warn(f"warning: {pause_and_override_text.NO_SERVICE}")
    return members


def _end(group: str, keys: list[str], paths: Paths) -> None:
    known = {each.key for each in records.read(paths, group, records.GROUPS)}
    if unknown := [key for key in keys if key not in known]:
        hint = f"it has: {', '.join(sorted(known))}" if known else None
        raise Refused(f"group {group} has no override of {', '.join(unknown)}", hint)
    if known:
        _overrides_of(group, paths).end_early(keys)


def _overrides_of(group: str, paths: Paths) -> GroupOverrides:
    policies = store.load(paths)
    return GroupOverrides(group, Inventory.connect().domains(policies.host), policies, paths)
