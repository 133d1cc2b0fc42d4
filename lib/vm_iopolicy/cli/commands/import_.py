"""`vm-iopolicy import` writes policy files from the settings that guests have now."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from vm_iopolicy.cli.output import print_json, printable, warn
from vm_iopolicy.policy import store
from vm_iopolicy.util.errors import Error, cause
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain
    from vm_iopolicy.importer.procedure import Importer

WRITTEN, DRAFTED, SKIPPED, FAILED = "written", "would-write", "has-policy", "failed"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "domains", nargs="*", metavar="DOMAIN", help="a name or a UUID (default: all domains)"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print the files instead of writing them"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.hypervisors.inventory import Inventory
    from vm_iopolicy.importer.procedure import Importer

    policies, inventory = store.preview(paths), Inventory.connect()
    domains = inventory.domains(policies.host)
    importer = Importer(domains, policies, paths)
    chosen = inventory.select(domains, args.domains)
    warnings = [] if args.domains else inventory.warnings(policies)
    for warning in warnings:
        warn(f"warning: {warning}")
    reports = []
    for domain in chosen:
        reports.append(_import(importer, domain, args.dry_run))
        if reports[-1]["error"]:
            warn(f"{domain.name}: not imported: {reports[-1]['error']}")
        elif not args.json:
            _print(reports[-1], args.dry_run)
    if args.json:
        print_json({"domains": reports, "warnings": warnings})
    elif not reports:
        warn(f"{inventory.title} has no domains")
    return int(any(report["error"] for report in reports))


def _import(importer: Importer, domain: Domain, dry_run: bool) -> dict[str, Any]:
    from vm_iopolicy.importer.procedure import save

    report: dict[str, Any] = {"name": domain.name, "uuid": domain.uuid, "result": SKIPPED}
    report |= {"path": None, "text": None, "imported": [], "left_out": [], "error": None}
    try:
        if own := importer.own_files(domain):
            return report | {"path": own[-1]}
        draft = importer.draft(domain)
        if not dry_run:
            save(draft)
    except PermissionError:
        raise
    except (Error, OSError) as error:
        return report | {"result": FAILED, "error": cause(error)}
    for setting in draft.settings:
        described = {"key": setting.key, "value": setting.shown}
        if setting.obstacle:
            report["left_out"].append(described | {"reason": setting.obstacle})
        else:
            report["imported"].append(described)
    return report | {
        "result": DRAFTED if dry_run else WRITTEN,
        "path": draft.path,
        "text": draft.text,
    }


def _print(report: dict[str, Any], dry_run: bool) -> None:
    name, path, count = report["name"], report["path"], len(report["imported"])
    if report["result"] == SKIPPED:
        # In a dry run, standard output carries only the text of the files.
        (warn if dry_run else _say)(f"{name}: has a policy already, in {path}")
    elif dry_run:
        _say(f"# {path}\n{report['text']}")
    else:
        _say(f"{name}: wrote {path}, with {count or 'no'} setting{'s' * (count != 1)}")
        for each in report["left_out"]:
            _say(f"  left out {each['key']}: {each['value']} ({each['reason']})")


def _say(text: str) -> None:
    print(printable(text), flush=True)
