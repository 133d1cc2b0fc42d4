"""What applying the files would do to the domains and to the host. Changes nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vm_iopolicy.engine import assess, shares
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.transaction import Change, cause
from vm_iopolicy.errors import Error, Gone
from vm_iopolicy.host import queues, weights
from vm_iopolicy.host.disks import Disk
from vm_iopolicy.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.driver import Domain, Survey
    from vm_iopolicy.hypervisors.inventory import Inventory
    from vm_iopolicy.policy.store import PolicySet


def forecast(
    inventory: Inventory, names: list[str], policies: PolicySet, paths: Paths
) -> dict[str, Any]:
    domains = inventory.domains(policies.host)
    chosen = inventory.select(domains, names)
    ledger = Ledger(paths)
    surveys: dict[Domain, Survey] = {}
    reports, effects = [], []
    for domain in domains:
        report: dict[str, Any] = {"name": domain.name, "uuid": domain.uuid, "running": False}
        report |= {"changes": [], "warnings": [], "error": None}
        policy = None
        try:
            with domain.access():
                report["running"] = domain.is_running()
                policy = policies.resolve(domain.name, domain.uuid)
                # Every domain competes for the disks, so every one is looked at.
                surveys[domain] = domain.survey(policy, policies.host, paths)
                if domain in chosen:
                    effects += _foresee(surveys[domain], ledger, report)
        except Gone:
            continue
        except (Error, OSError) as error:
            report["error"] = cause(error)
        if domain in chosen and (policy or report["changes"] or report["error"]):
            reports.append(report)

    host = assess.Host(policies.host, paths)
    selected = [surveys[domain] for domain in chosen if domain in surveys]
    unmatched = [line for survey in selected for line in _unmatched(survey)]
    if not names:
        missed = policies.unmatched([(domain.name, domain.uuid or "") for domain in domains])
        unmatched += [f"{path}: no domain is {pattern}" for path, pattern in missed]
        unmatched += [f"host.yaml: no disk is {path}" for path in host.unmatched]
    return {
        "domains": reports,
        "shares": _shares(list(surveys.values()), selected, host),
        "host_effects": list(dict.fromkeys(effects)),
        "unmatched": unmatched,
        "warnings": [] if names else inventory.warnings(policies),
    }


def _foresee(survey: Survey, ledger: Ledger, report: dict[str, Any]) -> list[str]:
    """Fills in the report, and returns the host-wide effects."""
    survey.check()
    report["warnings"] = survey.warnings() + [
        each.describe() for each in survey.findings(ledger) if each.state == UNENFORCEABLE
    ]
    steps, on_host, warnings = survey.foresee(ledger)
    report["warnings"] += warnings
    report["changes"] = [step._asdict() for step in steps]
    return [_effect(change) for change in on_host if change.knob.host_wide]


def _effect(change: Change) -> str:
    knob, _, after, _ = change
    if isinstance(knob, queues.CostControl) and after.startswith("enable=1"):
        return (
            f"iocost on {knob.address[0]} holds all of its users, the host included, to the "
            "model's rate, and turns off its writeback throttling"
        )
    if isinstance(knob, queues.Scheduler):
        return f"{knob.describe()} becomes {after}, for all of its users"
    return change.describe()


def _unmatched(survey: Survey) -> list[str]:
    if not survey.policy:
        return []
    keys = survey.policy.unmatched_devices(*survey.devices())
    return [f"{survey.guest.name} has no {key}" for key in keys]


def _shares(surveys: list[Survey], chosen: list[Survey], host: assess.Host) -> list[dict[str, Any]]:
    users: dict[Disk, list[Survey]] = {}
    for survey in surveys:
        if survey.running or survey.policy:
            for disk in assess.physical_disks(survey.guest)[0]:
                users.setdefault(disk, []).append(survey)
    report = []
    for disk, guests in sorted(users.items()):
        weighted = any(each.policy and assess.is_weighted(each.policy) for each in guests)
        if not weighted or not any(each in chosen for each in guests):
            continue
        control = host.control(disk)
        competitors = [_competitor(each, control.controller) for each in guests]
        rows = [
            {
                "domain": each.name,
                "weight": each.weight,
                "group": each.group,
                "running": survey.running,
                "percent": round(share, 2) if control.controller else None,
            }
            for each, survey, share in zip(
                competitors, guests, shares.divide(competitors), strict=True
            )
        ]
        described = {"controller": control.controller, "obstacle": control.obstacle}
        report.append({"disk": disk.name, **described, "guests": rows})
    return report


def _competitor(survey: Survey, controller: str | None) -> shares.Competitor:
    policy = survey.policy
    if not policy:
        return shares.Competitor(survey.guest.name, weights.DEFAULT)
    own = policy.settings.get("io", {}).get("weight", weights.DEFAULT)
    common = policy.group_weight or weights.DEFAULT
    if controller == assess.BFQ:
        own, common = min(own, weights.BFQ_HIGHEST), min(common, weights.BFQ_HIGHEST)
    return shares.Competitor(survey.guest.name, own, policy.settings.get("group"), common)
