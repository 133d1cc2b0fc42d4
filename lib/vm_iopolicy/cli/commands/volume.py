"""`vm-iopolicy volume` creates, lists, grows, removes and converts two-tier disks."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from vm_iopolicy.cli import quantities
from vm_iopolicy.cli.output import print_columns, print_json, printable, warn
from vm_iopolicy.hypervisors import detect
from vm_iopolicy.migration import journal, locks
from vm_iopolicy.storage import conversion, lvm, volumes
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.units import MIB, round_size


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)

    def add(name: str, summary: str, **domain: Any) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        action.add_argument("domain", metavar="DOMAIN", **domain)
        action.add_argument("--json", action="store_true", help="print the result as JSON")
        return action

    create = add("create", "make a two-tier disk, and print its path")
    add("list", "show the two-tier disks, and the old copies that migrations have kept", nargs="?")
    grow = add("grow", "enlarge a disk, also while its guest runs")
    remove = add("remove", "delete a disk and its data")
    adopt = add("adopt", "copy a stopped guest's disks into two-tier disks, and switch to them")
    release = add("release", "copy a stopped guest's two-tier disks into plain LVs, and switch")
    for action in (create, grow):
        action.add_argument("name", metavar="NAME")
    create.add_argument("size", metavar="SIZE", type=quantities.size, help="such as 20G")
    grow.add_argument("size", metavar="[+]SIZE", type=_growth, help="the new size, or what to add")
    remove.set_defaults(usage_error=remove.error)
    remove.add_argument("names", metavar="NAME", nargs="*")
    remove.add_argument(
        "--old", action="store_true", help="delete the copies kept by --keep-source"
    )
    remove.add_argument("--yes", action="store_true", help="do not ask")
    for action in (adopt, release):
        action.add_argument("disks", nargs="*", metavar="DISK", help="such as vda; default: all")
    release.add_argument("--vg", help="default: the one that holds the two-tier disks")
    for action in (create, adopt):
        action.add_argument("--vg", help="the host's volume group, for the domain's first disk")
        action.add_argument("--extent-size", type=_extent, metavar="SIZE", help="default: 4M")
        action.add_argument("--read-ahead", type=_read_ahead, metavar="SIZE", help="0 turns it off")
        action.add_argument("--thin", metavar="POOL", help="a thin pool, created if it is missing")


def run(args: argparse.Namespace, paths: Paths) -> int:
    if args.action == "remove" and len(args.names) + args.old != 1:
        args.usage_error("expected one NAME, or --old")
    if os.geteuid():
        raise Refused("volume needs root", "run it with sudo")
    if args.action == "list":
        _list(args)
        return 0
    actions = {"create": _create, "grow": _grow, "remove": _remove}
    with _locked(paths, args.domain):
        actions.get(args.action, _convert)(args, paths)
    if args.action in ("create", "grow", "adopt") and (text := volumes.pool_warning(args.domain)):
        warn(text)
    return 0


@contextmanager
def _locked(paths: Paths, domain: str) -> Iterator[None]:
    if found := journal.load(paths, domain):
        raise Refused(f"{domain}: {found.describe()}")
    with locks.of_domain(paths, domain):
        yield


def _create(args: argparse.Namespace, _: Paths) -> None:
    made = volumes.create(args.domain, args.name, args.size, _placement(args), args.read_ahead)
    _report(args, [{"name": made.name, "path": made.path, "size": made.size}])


def _grow(args: argparse.Namespace, paths: Paths) -> None:
    outer = volumes.owned(args.domain)
    disk, (is_relative, size) = volumes.disk(outer, args.name), args.size
    disk = volumes.grow(outer, disk, size + (disk.size if is_relative else 0))
    if disk.is_open:
        detect.connect_for_migration(paths).notify_resize(args.domain, disk.path, disk.size)
    _report(args, [{"name": disk.name, "path": disk.path, "size": disk.size}])


def _remove(args: argparse.Namespace, paths: Paths) -> None:
    if args.old:
        to_delete = volumes.old_copies(args.domain)
        volumes.check_no_snapshots(to_delete)
        _check_no_domain_uses(paths, to_delete)
        _confirm(args, to_delete)
        lvm.HOST.run("lvremove", "--yes", *(volume.full_name for volume in to_delete))
    else:
        outer = volumes.owned(args.domain)
        to_delete = [volumes.disk(outer, args.names[0])]
        _check_no_domain_uses(paths, to_delete)
        _confirm(args, to_delete)
        volumes.remove(outer, to_delete[0])
    if args.json:
        print_json({"domain": args.domain, "removed": [volume.path for volume in to_delete]})
    else:
        print("\n".join(f"removed {volume.path}" for volume in to_delete))


def _check_no_domain_uses(paths: Paths, to_delete: list[lvm.Volume]) -> None:
    if detect.is_any_installed():
        for name, path in detect.connect_for_migration(paths).named_disks():
            if any(volume.is_named_by(path) for volume in to_delete):
                raise Refused(f"{name} has the disk {path}", "detach the disk from it first")


def _confirm(args: argparse.Namespace, to_delete: list[lvm.Volume]) -> None:
    what = ", ".join(f"{volume.path} ({round_size(volume.size)})" for volume in to_delete)
    if args.yes:
        return
    if not sys.stdin.isatty():
        raise Refused(f"this would delete {what}", "add --yes")
    print(f"Delete {what} and all its data? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Refused("nothing was deleted")


def _convert(args: argparse.Namespace, paths: Paths) -> None:
    common = detect.connect_for_migration(paths), paths, args.domain, args.disks
    if args.action == "adopt":
        converted = conversion.adopt(*common, _placement(args), args.read_ahead, warn)
    else:
        converted = conversion.release(*common, args.vg, warn)
    done = []
    for disk in converted:
        warn(f"{args.domain}: {disk.disk} is now {disk.path}; the original {disk.original} is kept")
        done.append(disk._asdict())
    _report(args, done)


def _list(args: argparse.Namespace) -> None:
    found = [outer for outer in volumes.listing() if args.domain in (None, outer["domain"])]
    if args.json:
        print_json({"volumes": found})
    elif not found:
        print(printable(f"{args.domain or 'this host'} has no two-tier volumes"))
    else:
        print_columns(_rows(found))


def _rows(found: list[dict[str, Any]]) -> Iterator[list[str]]:
    for outer in found:
        for disk in outer["disks"] or [{"path": "-", "size": outer["size"], "open": False}]:
            state = "in use" if disk["open"] else outer["error"] or outer["state"]
            yield [
                outer["domain"],
                disk["path"],
                round_size(disk["size"]),
                outer["outer"],
                state,
            ]


def _report(args: argparse.Namespace, disks: Iterable[dict[str, Any]]) -> None:
    if args.json:
        print_json({"domain": args.domain, "disks": list(disks)})
    else:
        print("\n".join(disk["path"] for disk in disks))


def _placement(args: argparse.Namespace) -> volumes.VolumePlacement:
    return volumes.VolumePlacement(args.vg, args.extent_size, args.thin)


def _growth(text: str) -> tuple[bool, int]:
    """Return whether the size is to be added to the present one, and the size in bytes."""
    return text.startswith("+"), quantities.size(text.removeprefix("+"))


def _extent(text: str) -> int:
    size = quantities.size(text)
    if size.bit_count() != 1 or not MIB <= size <= 1024 * MIB:
        raise argparse.ArgumentTypeError(f"{text} is not a power of two from 1M to 1G")
    return size


def _read_ahead(text: str) -> int:
    size = 0 if text == "0" else quantities.size(text)
    if size % 4096 or size > 1024 * MIB:
        raise argparse.ArgumentTypeError(f"{text} is not a multiple of 4K, up to 1G")
    return size
