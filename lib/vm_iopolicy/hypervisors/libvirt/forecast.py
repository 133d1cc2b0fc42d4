"""What applying the files would do to libvirt's domains and to the host. Changes nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vm_iopolicy.engine import assess, shares
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.transaction import Change, cause
from vm_iopolicy.errors import Error
from vm_iopolicy.host import queues, weights
from vm_iopolicy.host.disks import Disk
from vm_iopolicy.hypervisors.libvirt import describe, reconcile
from vm_iopolicy.hypervisors.libvirt.connection import Connection, Gone, translated
from vm_iopolicy.hypervisors.libvirt.survey import Survey
from vm_iopolicy.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.store import PolicySet


def forecast(
    connection: Connection, names: list[str], policies: PolicySet, paths: Paths
) -> dict[str, Any]:
    chosen = {domain.uuid for domain in connection.select(names)}
    domains = connection.domains()
    ledger = Ledger(paths)
    surveys, reports, effects = [], [], []
    for domain in domains:
        report: dict[str, Any] = {"name": domain.name, "uuid": domain.uuid, "running": False}
        report |= {"changes": [], "warnings": [], "error": None}
        policy = None
        try:
            with translated():
                report["running"] = bool(domain.handle.isActive())
                policy = policies.resolve(domain.name, domain.uuid)
                # Every domain competes for the disks, so every one is looked at.
                surveys.append(Survey(domain, policy, policies.host, paths))
                if domain.uuid in chosen:
                    effects += _foresee(surveys[-1], ledger, report)
        except Gone:
            continue
        except (Error, OSError) as error:
            report["error"] = cause(error)
        if domain.uuid in chosen and (policy or report["changes"] or report["error"]):
            reports.append(report)

    host = assess.Host(policies.host, paths)
    unmatched = [line for s in surveys if s.domain.uuid in chosen for line in _unmatched(s)]
    if not names:
        missed = policies.unmatched([(domain.name, domain.uuid) for domain in domains])
        unmatched += [f"{path}: no domain is {pattern}" for path, pattern in missed]
        unmatched += [f"host.yaml: no disk is {path}" for path in host.unmatched]
    return {
        "domains": reports,
        "shares": _shares(surveys, chosen, host),
        "host_effects": list(dict.fromkeys(effects)),
        "unmatched": unmatched,
    }


def _foresee(survey: Survey, ledger: Ledger, report: dict[str, Any]) -> list[str]:
    """Fills in the report, and returns the host-wide effects."""
    survey.check()
    report["warnings"] = survey.warnings() + [
        each.describe() for each in survey.findings(ledger) if each.state == UNENFORCEABLE
    ]
    steps = reconcile.steps_of(survey.live_changes() + survey.stored_changes())
    on_host = ledger.plan(survey.guest, assess.wants_of(survey.host_settings)).changes
    steps += reconcile.steps_of(on_host, reconcile.NOW if survey.live else reconcile.NEXT_START)
    pages: list[Change] = []
    if not survey.live and survey.policy and survey.policy.settings.get("hugepages"):
        definition = survey.definition.copy()
        for revision in survey.revisions:
            revision.write_to(definition)
        try:
            pages = ledger.plan(survey.guest, [], describe.page_demands(definition)).changes
        except Error as error:
            report["warnings"].append(f"a start now would be refused: {error.message}")
        steps += reconcile.steps_of(pages, reconcile.NEXT_START)
    report["changes"] = [step._asdict() for step in steps]
    return [_effect(change) for change in on_host + pages if change.knob.host_wide]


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
    nics = [describe.nic_names(*each) for each in survey.definition.nics.items()]
    keys = survey.policy.unmatched_devices(list(survey.definition.disks), nics)
    return [f"{survey.domain.name} has no {key}" for key in keys]


def _shares(surveys: list[Survey], chosen: set[str], host: assess.Host) -> list[dict[str, Any]]:
    users: dict[Disk, list[Survey]] = {}
    for survey in surveys:
        if survey.live or survey.policy:
            for disk in assess.physical_disks(survey.guest)[0]:
                users.setdefault(disk, []).append(survey)
    report = []
    for disk, guests in sorted(users.items()):
        weighted = any(each.policy and assess.is_weighted(each.policy) for each in guests)
        if not weighted or not any(each.domain.uuid in chosen for each in guests):
            continue
        control = host.control(disk)
        competitors = [_competitor(each, control.controller) for each in guests]
        rows = [
            {
                "domain": each.name,
                "weight": each.weight,
                "group": each.group,
                "running": bool(survey.live),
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
        return shares.Competitor(survey.domain.name, weights.DEFAULT)
    own = policy.settings.get("io", {}).get("weight", weights.DEFAULT)
    common = policy.group_weight or weights.DEFAULT
    if controller == assess.BFQ:
        own, common = min(own, weights.BFQ_HIGHEST), min(common, weights.BFQ_HIGHEST)
    return shares.Competitor(survey.domain.name, own, policy.settings.get("group"), common)
