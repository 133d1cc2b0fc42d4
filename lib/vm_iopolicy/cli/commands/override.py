"""`vm-iopolicy override` sets, lists or ends temporary settings of a domain or a group."""

from __future__ import annotations

import argparse
import math
import time
from typing import TYPE_CHECKING

from vm_iopolicy.cli import durations, group_override_command, pause_and_override_text
from vm_iopolicy.cli.change_runner import BUSY_TIMEOUT, ChangeRunner
from vm_iopolicy.cli.output import print_columns, print_json, printable, warn
from vm_iopolicy.engine.change_text import without_repeats
from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.hypervisors.inventory import Inventory
from vm_iopolicy.monitor import status_report
from vm_iopolicy.policy import store
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.util import times
from vm_iopolicy.util.errors import Busy, Error, Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.actions.override import Result
    from vm_iopolicy.hypervisors.base import Domain

LONGEST_REASON = 500


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("domain", nargs="?", metavar="DOMAIN", help="a name or a UUID")
    parser.add_argument(
        "names",
        nargs="*",
        metavar="KEY=VALUE",
        help="a policy key and its value, such as io.limit.iops=200 or profile=gold",
    )
    parser.add_argument("--group", metavar="NAME", help="a group in groups.d, in place of DOMAIN")
    parser.add_argument(
        "--reason", type=_reason, metavar="TEXT", help="why, for status and history to show"
    )
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--for",
        dest="period",
        type=durations.period,
        metavar="TIME",
        help="how long the override lasts, such as 30m or 2h",
    )
    what.add_argument(
        "--end",
        action="store_true",
        help="end the domain's overrides now, or only those of the named KEYs",
    )
    what.add_argument(
        "--list", action="store_true", help="list the overrides (the default if no KEY is given)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(usage_error=parser.error)


def run(args: argparse.Namespace, paths: Paths) -> int:
    if args.reason and not args.period:
        args.usage_error("--reason goes only with --for")
    if args.group is not None:
        return group_override_command.run(args, paths)
    if args.end:
        if not args.domain:
            args.usage_error("--end needs a DOMAIN")
        return _end(args, paths)
    if args.period:
        if not args.names:
            args.usage_error("--for needs a DOMAIN and at least one KEY=VALUE")
        return _set(args, paths)
    if args.names or "=" in (args.domain or ""):
        args.usage_error("an override needs a DOMAIN, KEY=VALUE and a time, as in --for 2h")
    found = status_report.interventions(paths, [args.domain] if args.domain else None)
    if args.json:
        print_json({key: found[key] for key in ("overrides", "unlifted", "group_overrides")})
    else:
        lines = pause_and_override_text.lines(found | {"paused": None})
        print(printable("\n".join(lines)) or "no overrides")
    return 0


def _reason(text: str) -> str:
    if len(text) > LONGEST_REASON or not " ".join(text.split()).isprintable():
        raise argparse.ArgumentTypeError(f"expected at most {LONGEST_REASON} printable characters")
    return " ".join(text.split())


def _set(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.policy.compile import override_arguments

    new = override_arguments.parse(args.names, until=0)
    policies = store.load(paths)
    override_arguments.expand_profiles(new, policies)
    for each in new:
        each.reason = args.reason
    domain = _find(args.domain, policies, Inventory.connect())
    for problem in policies.problems:
        warn(f"warning: {problem}")
    try:
        result = _set_when_not_busy(domain, new, args.period, policies, paths)
    except Error as error:
        error.message = f"{domain.name}: {error.message}"
        raise
    warnings = result.warnings + (
        [] if governor_status.is_governed() else [pause_and_override_text.NO_SERVICE]
    )
    until = times.timestamp(new[0].until)
    if args.json:
        print_json(
            {
                "domain": domain.name,
                "until": until,
                "changes": [step._asdict() for step in result.steps],
                "settings": [finding.as_json() for finding in result.findings],
                "warnings": warnings,
                "overrides": status_report.interventions(paths, [domain.name])["overrides"],
            }
        )
        return 0
    for step in without_repeats(result.steps):
        print(printable(f"{domain.name}: {step.describe()}"))
    print_columns((domain.name, f.key, f.wanted, f.state, f.reason) for f in result.findings)
    pause_and_override_text.show(
        status_report.interventions(paths, [domain.name]) | {"paused": None}
    )
    print("The override applies only on this host. It does not migrate with the guest.")
    for warning in warnings:
        warn(f"{domain.name}: warning: {warning}")
    return 0


def _set_when_not_busy(
    domain: Domain,
    new: list[records.Override],
    seconds: int,
    policies: store.PolicySet,
    paths: Paths,
) -> Result:
    from vm_iopolicy.actions import override

    deadline = time.monotonic() + BUSY_TIMEOUT
    while True:
        until = math.ceil(time.time() + seconds)
        for each in new:
            each.until = until
        try:
            return override.give(domain, new, policies, paths)
        except Busy:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def _end(args: argparse.Namespace, paths: Paths) -> int:
    policies, inventory = store.load(paths), Inventory.connect()
    keys = [word.partition("=")[0] for word in args.names]
    runner = ChangeRunner(paths, args.json)
    is_here = any(each.name == args.domain for each in inventory.domains(policies.host))
    if not is_here and records.read(paths, args.domain):
        records.save(paths, args.domain, [])
        return runner.finish("the override has ended", ended=True)
    domain = _find(args.domain, policies, inventory)
    known = {each.key for each in records.read(paths, domain.name)}
    if unknown := [key for key in keys if key not in known]:
        hint = f"it has: {', '.join(sorted(known))}" if known else None
        raise Refused(f"{domain.name} has no override of {', '.join(unknown)}", hint)
    runner.end_overrides([domain], policies, keys)
    if runner.status:
        warn(
            f"{domain.name}: the override has ended, but is still in effect; the service will retry"
        )
    elif not args.json:
        outcome = "the override has ended" if known else "there is no override"
        print(printable(f"{domain.name}: {outcome}"))
        return 0
    return runner.finish(ended=bool(known))


def _find(name: str, policies: store.PolicySet, inventory: Inventory) -> Domain:
    return inventory.select_one(inventory.domains(policies.host), name)
