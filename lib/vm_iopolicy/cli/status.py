"""vm-iopolicy status"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from vm_iopolicy.cli.output import print_columns, print_json, printable
from vm_iopolicy.engine import notes
from vm_iopolicy.engine.findings import DRIFTED, PENDING, UNENFORCEABLE, Finding
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.errors import Error
from vm_iopolicy.paths import Paths
from vm_iopolicy.policy import store

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.libvirt.connection import Domain

NOT_AS_WANTED = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("domains", nargs="*", metavar="DOMAIN", help="default: all")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace, paths: Paths) -> int:
    from vm_iopolicy.hypervisors.libvirt.connection import Connection

    domains = Connection().select(args.domains)
    policies = store.load(paths)
    reports = [report for domain in domains if (report := _examine(domain, policies, paths))]
    chosen = {domain.uuid for domain in domains}
    incidents = [i for i in notes.incidents(paths) if not args.domains or i["uuid"] in chosen]
    report = {
        "domains": [each for each in reports if each["managed"]],
        "unmanaged": [each["name"] for each in reports if not each["managed"]],
        "refused": [each for each in incidents if each["refused"]],
        "failures": [each for each in incidents if not each["refused"]],
        "problems": [
            {"path": each.path, "message": str(each), "last_valid_in_use": each.last_valid_in_use}
            for each in policies.problems
        ],
        "waiting": policies.waiting,
        "leftovers": [knob.describe() for knob in Ledger(paths).leftovers()],
    }
    if args.json:
        print_json(report)
    else:
        _print(report)
    states = {setting["state"] for each in reports for setting in each["settings"]}
    return NOT_AS_WANTED if states & {DRIFTED, UNENFORCEABLE} else 0


def _examine(domain: Domain, policies: store.PolicySet, paths: Paths) -> dict[str, Any] | None:
    from vm_iopolicy.hypervisors.libvirt import reconcile
    from vm_iopolicy.hypervisors.libvirt.connection import Gone, translated
    from vm_iopolicy.hypervisors.libvirt.survey import Survey

    reverted = notes.is_reverted(paths, domain.uuid)
    findings: list[Finding] = []
    warnings = []
    running = False
    try:
        with translated():
            running = bool(domain.handle.isActive())
            policy = policies.resolve(domain.name, domain.uuid)
            if policy or not reconcile.is_untouched(domain, paths):
                survey = Survey(domain, policy, policies.host, paths)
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


def _print(report: dict[str, Any]) -> None:
    print_columns(
        (domain["name"], setting["key"], setting["wanted"], setting["state"], setting["reason"])
        for domain in report["domains"]
        for setting in domain["settings"]
    )
    lines = [f"{d['name']}: warning: {w}" for d in report["domains"] for w in d["warnings"]]
    lines += [
        f"{d['name']}: its policy sets nothing" for d in report["domains"] if not d["settings"]
    ]
    if report["unmanaged"]:
        lines.append(f"unmanaged: {', '.join(report['unmanaged'])}")
    for each in report["refused"] + report["failures"]:
        what = "start refused" if each["refused"] else "failed"
        lines.append(f"{each['domain']}: {what} at {each['time']}: {each['message']}")
    lines += [f"not put back yet: {what}" for what in report["leftovers"]]
    for problem in report["problems"]:
        lines.append(problem["message"])
        if problem["last_valid_in_use"]:
            lines.append(f"the last valid version of {problem['path']} is in use")
    if report["waiting"]:
        lines.append("edited files are waiting for: vm-iopolicy apply")
    if lines or not report["domains"]:
        print(printable("\n".join(lines) or "libvirt has no domains"))
