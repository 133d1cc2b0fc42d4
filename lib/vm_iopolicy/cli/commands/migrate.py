"""`vm-iopolicy migrate` starts, follows, resumes or aborts a migration."""

from __future__ import annotations

import argparse
import os
from typing import Any

from vm_iopolicy.cli import durations, migration_runner, quantities
from vm_iopolicy.cli.output import print_json, printable, warn
from vm_iopolicy.migration import options, summary, worker_unit
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

USAGE = """%(prog)s [OPTION...] DOMAIN HOST
       %(prog)s [OPTION...] --all HOST...
       %(prog)s [--peer-lost] [--json] --resume DOMAIN | --abort DOMAIN"""
ONLY_AT_START = (
    *("via", "via_secrets", "vg", "map", "bandwidth", "suspend", "keep_source", "wipe_source"),
    *("dry_run", "link_timeout", "max_downtime", "timeout", "trim", "no_encryption", "parallel"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = USAGE
    parser.set_defaults(usage_error=parser.error)
    add = parser.add_argument
    add("names", nargs="*", metavar="DOMAIN HOST", help="HOST is reached with ssh, as root")
    what = parser.add_mutually_exclusive_group().add_argument
    what("--all", action="store_true", help="move every guest, to one or more hosts")
    what("--resume", action="store_true", help="finish a migration, or follow one that runs")
    what("--abort", action="store_true", help="end a migration, with the guest on this host")
    add("--dry-run", action="store_true", help="check both hosts, and print the plan")
    add("--via", metavar="LUN", help="through iscsi://HOST[:PORT]/TARGET/LUN, which must be empty")
    add("--via-secrets", metavar="FILE", help="the LUN's CHAP settings, as in iscsid.conf")
    add("--vg", help="the destination's volume group; default: the same name as on this host")
    add(
        "--map",
        action="append",
        metavar="FROM=TO",
        help="a volume group, thin pool, folder, storage pool or bridge has another name there",
    )
    add("--parallel", type=durations.whole_seconds, metavar="N", help="with --all, move N at once")
    add("--bandwidth", type=quantities.bandwidth, metavar="RATE", help="such as 100MB/s")
    add("--suspend", action="store_true", help="on Xen, stop the guest while its memory moves")
    add(
        "--max-downtime",
        type=durations.short_period,
        metavar="TIME",
        help="how long QEMU may stop the guest, such as 500ms",
    )
    add(
        "--timeout",
        type=durations.period,
        metavar="TIME",
        help="give up on a guest that changes faster than it is copied (default: 1h)",
    )
    add("--trim", action="store_true", help="first ask the guest agent to discard free space")
    add("--no-encryption", action="store_true", help="for a private link")
    old_copy = parser.add_mutually_exclusive_group().add_argument
    old_copy("--keep-source", action="store_true", help="keep this host's copy of the disks")
    old_copy("--wipe-source", action="store_true", help="zero this host's copy before deleting it")
    add(
        "--link-timeout",
        type=durations.whole_seconds,
        metavar="SECONDS",
        help=f"how long a dead link may hold the guest's writes (default: {options.LINK_TIMEOUT})",
    )
    add("--peer-lost", action="store_true", help="the other host will never come back")
    add("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    _check_usage(args)
    requested = None if args.resume or args.abort else _options(args)
    if os.geteuid():
        raise Refused("migrate needs root", "run it with sudo")
    if not requested:
        return _finish(args, [_resolve(args, paths, args.names[0])])
    if not (args.all or args.dry_run):
        return _finish(args, [migration_runner.migrate(paths, args.names[0], requested)])
    from vm_iopolicy.cli import evacuation, migration_plan

    names, hosts = (None, args.names) if args.all else (args.names[:1], args.names[1:])
    choices = [requested._replace(host=options.host_of(host)) for host in dict.fromkeys(hosts)]
    if args.dry_run:
        return migration_plan.show_plan(paths, names, choices, args.json)
    show = None if args.json else _print_result
    return _finish(args, evacuation.evacuate(paths, choices, args.parallel or 1, show))


def _resolve(args: argparse.Namespace, paths: Paths, name: str) -> dict[str, Any]:
    from vm_iopolicy.migration import journal as journals

    journal = journals.load(paths, name)
    if journal and args.peer_lost:
        from vm_iopolicy.migration import peer_lost

        return peer_lost.resolve(paths, journal, args.abort)
    if worker_unit.send(name, worker_unit.ABORT if args.abort else 0):
        return migration_runner.follow(paths, name)
    if not journal:
        return summary.result(name, summary.NONE, 0, f"{name} has no unresolved migration here")
    if journal.role != journals.SOURCE:
        hint = f"only if {journal.peer} will never come back, run it here with --peer-lost"
        raise Refused(f"{name}: {journal.describe()}", hint)
    return migration_runner.migrate(paths, name, None, args.abort)


def _finish(args: argparse.Namespace, results: list[dict[str, Any]]) -> int:
    if args.json:
        print_json({"migrations": results})
    elif not args.all:
        _print_result(results[0])
    elif not results:
        print("this host has no guests")
    return max((int(result["status"]) for result in results), default=0)


def _print_result(result: dict[str, Any]) -> None:
    if result["status"]:
        warn(result["message"])
    else:
        print(printable(result["message"]), flush=True)


def _check_usage(args: argparse.Namespace) -> None:
    is_resolving = args.resume or args.abort
    if not (args.names if args.all else len(args.names) == (1 if is_resolving else 2)):
        args.usage_error(
            f"expected {'DOMAIN' if is_resolving else 'HOST' if args.all else 'DOMAIN HOST'}"
        )
    for name in ONLY_AT_START if is_resolving else ("peer_lost",):
        if getattr(args, name):
            fit = "does not go with" if is_resolving else "goes only with"
            args.usage_error(f"--{name.replace('_', '-')} {fit} --resume or --abort")
    if args.via_secrets and not args.via:
        args.usage_error("--via-secrets goes only with --via")
    if args.parallel and not args.all:
        args.usage_error("--parallel goes only with --all")
    if args.via and (args.parallel or 1) > 1:
        args.usage_error("--via has one LUN, so guests cannot move in parallel")


def _options(args: argparse.Namespace) -> options.Options:
    return options.Options(
        options.host_of(args.names[-1]),
        args.vg,
        list(options.lun_of(args.via, args.via_secrets)) if args.via else None,
        args.bandwidth,
        args.suspend,
        args.keep_source,
        args.link_timeout or options.LINK_TIMEOUT,
        options.mappings_of(args.map or []),
        args.max_downtime,
        args.timeout or options.TIMEOUT,
        args.trim,
        args.wipe_source,
        not args.no_encryption,
    )
