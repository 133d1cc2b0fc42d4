"""vm-iopolicy status"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vm_iopolicy.cli.output import print_columns, print_json, printable
from vm_iopolicy.engine import hostwide, notes, terms
from vm_iopolicy.engine.findings import DRIFTED, PENDING, UNENFORCEABLE, Finding
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.errors import Error, Gone
from vm_iopolicy.host import disks
from vm_iopolicy.paths import Paths
from vm_iopolicy.policy import store
from vm_iopolicy.storage.migration import journal, unit

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.driver import Domain

NOT_AS_WANTED = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("domains", nargs="*", metavar="DOMAIN", help="default: all")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.hypervisors.inventory import Inventory

    inventory = Inventory.connect()
    policies = store.load(paths)
    domains = inventory.select(inventory.domains(policies.host), args.domains)
    reports = [report for domain in domains if (report := _examine(domain, policies, paths))]
    chosen = {domain.key for domain in domains}
    incidents = [i for i in notes.incidents(paths) if not args.domains or notes.key_of(i) in chosen]
    own = [] if args.domains else _of_host(policies, paths)
    report = {
        "domains": [each for each in reports if each["managed"]],
        "host": own,
        "disks": _paced(),
        "unmanaged": [each["name"] for each in reports if not each["managed"]],
        "refused": [each for each in incidents if each["refused"]],
        "failures": [each for each in incidents if not each["refused"]],
        "problems": [
            {"path": each.path, "message": str(each), "last_valid_in_use": each.last_valid_in_use}
            for each in policies.problems
        ],
        "migrations": list(_migrations(paths, args.domains)),
        "waiting": policies.waiting,
        "leftovers": [knob.describe() for knob in Ledger(paths).leftovers()],
        "warnings": [] if args.domains else inventory.warnings(policies),
    }
    if args.json:
        print_json(report)
    else:
        _print(report, inventory.title)
    states = {setting["state"] for each in reports for setting in each["settings"]}
    states |= {setting["state"] for setting in own}
    return NOT_AS_WANTED if states & {DRIFTED, UNENFORCEABLE} else 0


def _examine(domain: Domain, policies: store.PolicySet, paths: Paths) -> dict[str, Any] | None:
    reverted = notes.is_reverted(paths, domain.key)
    findings: list[Finding] = []
    warnings = []
    running = False
    try:
        with domain.access():
            running = domain.is_running()
            policy = policies.resolve(domain.name, domain.uuid)
            if policy or not domain.is_untouched(paths):
                survey = domain.survey(policy, policies.host, paths)
                warnings = survey.warnings()
                survey.check()
                book = Ledger(paths)
                findings = survey.findings(book) + survey.residue(book)
                if survey.busy:
                    warnings.append(f"changes wait while the domain {survey.busy}")
    except Gone:
        return None
    except (Error, OSError) as error:
        policy = None
        findings = [Finding("policy", "-", UNENFORCEABLE, cause(error))]
    if reverted:
        why = "reverted until the next apply"
        findings = [
            each._replace(state=PENDING, reason=why) if each.state in (DRIFTED, PENDING) else each
            for each in findings
        ]
    return {
        "name": domain.name,
        "uuid": domain.uuid,
        "running": running,
        "managed": bool(policy or findings),
        "reverted": reverted,
        "settings": [finding._asdict() for finding in findings],
        "warnings": warnings,
    }


def _of_host(policies: store.PolicySet, paths: Paths) -> list[dict[str, Any]]:
    try:
        found = hostwide.findings(policies, paths)
    except (Error, OSError) as error:
        found = [("host.yaml", Finding("policy", "-", UNENFORCEABLE, cause(error)))]
    return [{"name": name, **finding._asdict()} for name, finding in found]


def _paced() -> list[dict[str, Any]]:
    seen = terms.report()
    paced = [disk for disk in disks.physical() if disk.number in seen] if seen else []
    return [{"name": disk.name, "percent_of_model": seen[disk.number]["rate"]} for disk in paced]


def _migrations(paths: Paths, names: list[str]) -> Iterator[dict[str, Any]]:
    for each in journal.everything(paths):
        if not names or each.name in names:
            is_running = unit.running(each.name) is not None
            under_way = f"is being migrated to {each.peer}, at the step {each.step}"
            yield {
                "domain": each.name,
                "role": each.role,
                "peer": each.peer,
                "running": is_running,
                "message": under_way if is_running else each.describe(),
            }


def _print(report: dict[str, Any], hypervisor: str) -> None:
    rows = [{"name": d["name"], **each} for d in report["domains"] for each in d["settings"]]
    print_columns(
        (row["name"], row["key"], row["wanted"], row["state"], row["reason"])
        for row in rows + report["host"]
    )
    lines = [f"{d['name']}: warning: {w}" for d in report["domains"] for w in d["warnings"]]
    lines += [
        f"{d['name']}: its policy sets nothing" for d in report["domains"] if not d["settings"]
    ]
    lines += [
        f"{disk['name']} is run at {disk['percent_of_model']}% of its model, to follow its speed"
        for disk in report["disks"]
        if disk["percent_of_model"] != 100
    ]
    if report["unmanaged"]:
        lines.append(f"unmanaged: {', '.join(report['unmanaged'])}")
    for each in report["refused"] + report["failures"]:
        what = "start refused" if each["refused"] else "failed"
        lines.append(f"{each['domain']}: {what} at {each['time']}: {each['message']}")
    lines += [f"{each['domain']}: {each['message']}" for each in report["migrations"]]
    lines += [f"not put back yet: {what}" for what in report["leftovers"]]
    lines += [f"warning: {warning}" for warning in report["warnings"]]
    for problem in report["problems"]:
        lines.append(problem["message"])
        if problem["last_valid_in_use"]:
            lines.append(f"the last valid version of {problem['path']} is in use")
    if report["waiting"]:
        lines.append("edited files are waiting for: vm-iopolicy apply")
    if lines or not report["domains"]:
        print(printable("\n".join(lines) or f"{hypervisor} has no domains"))
