"""What applying the files would do to the domains and to the host. Changes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vm_iopolicy.engine import host_wide
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.qos import expected_shares, qos_targets
from vm_iopolicy.engine.settings import disk_controllers
from vm_iopolicy.engine.transaction import Change, cause
from vm_iopolicy.host.block import queues
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.util.errors import Error, Gone
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain, Survey
    from vm_iopolicy.hypervisors.detect import Inventory
    from vm_iopolicy.policy.store import PolicySet


def forecast(
    inventory: Inventory, names: list[str], policies: PolicySet, paths: Paths
) -> dict[str, Any]:
    domains = inventory.domains(policies.host)
    chosen = inventory.select(domains, names)
    ledger = Ledger(paths)
    surveys: dict[Domain, Survey] = {}
    reports: dict[Domain, dict[str, Any]] = {}
    effects = []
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
            reports[domain] = report
    for domain, why in _overdrafts(surveys, ledger):
        if domain in reports:
            reports[domain]["error"] = reports[domain]["error"] or why
    own = ledger.plan(host_wide.CLAIMANT, host_wide.wants(policies, paths)).changes
    effects += map(_effect, own)

    host = disk_controllers.Host(policies.host, paths)
    selected = [surveys[domain] for domain in chosen if domain in surveys]
    unmatched = [line for survey in selected for line in _unmatched(survey)]
    if not names:
        missed = policies.unmatched([(domain.name, domain.uuid or "") for domain in domains])
        unmatched += [f"{path}: no domain is {pattern}" for path, pattern in missed]
        unmatched += [f"host.yaml: no disk is {path}" for path in host.unmatched]
    return {
        "domains": list(reports.values()),
        "shares": _shares(list(surveys.values()), selected, host),
        "host_effects": list(dict.fromkeys(effects)),
        "unmatched": unmatched,
        "warnings": _rivalries(list(surveys.values()), selected, host)
        + ([] if names else inventory.warnings(policies) + host_wide.warnings(policies, paths)),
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


def _overdrafts(surveys: dict[Domain, Survey], ledger: Ledger) -> Iterator[tuple[Domain, str]]:
    """As if all were started. Those that have been given their promise come first."""
    promised = {
        domain: [want for want in survey.wants() if isinstance(want.knob, qos_targets.Promise)]
        for domain, survey in surveys.items()
    }

    def is_new(domain: Domain) -> bool:
        claim = surveys[domain].guest.uuid
        return any(ledger.wish(knob, claim) != value for knob, value in promised[domain])

    made: dict[str, Any] = {}
    for domain in sorted(surveys, key=lambda each: (is_new(each), not surveys[each].running)):
        if why := qos_targets.overdraft(made, promised[domain]):
            yield domain, why
            continue
        for knob, value in promised[domain]:
            made.setdefault(knob.key, {"wants": {}})["wants"][domain.key] = value


def _rivalries(
    surveys: list[Survey], chosen: list[Survey], host: disk_controllers.Host
) -> list[str]:
    """A class that holds today, and that another guest's start will take the effect from."""
    found = []
    for disk, guests in _users(surveys).items():
        weighted = [each.guest.name for each in guests if _is_weighted(each) and not each.running]
        if weighted and host.control(disk).controller and not host.shares_by_weight(disk):
            found += [
                f"{each.guest.name}: io.class ranks nothing on {disk.name} once {weighted[0]} "
                "runs, whose weight turns iocost on; give it an io.weight"
                for each in guests
                if each in chosen and each.policy and not _is_weighted(each)
                if each.policy.settings.get("io", {}).get("io_class") in ("realtime", "idle")
            ]
    return found


def _is_weighted(survey: Survey) -> bool:
    return bool(survey.policy and disk_controllers.is_weighted(survey.policy))


def _users(surveys: list[Survey]) -> dict[Disk, list[Survey]]:
    users: dict[Disk, list[Survey]] = {}
    for survey in surveys:
        if survey.running or survey.policy:
            for disk in disk_controllers.physical_disks(survey.guest)[0]:
                users.setdefault(disk, []).append(survey)
    return users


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


def _shares(
    surveys: list[Survey], chosen: list[Survey], host: disk_controllers.Host
) -> list[dict[str, Any]]:
    report = []
    for disk, guests in sorted(_users(surveys).items()):
        if not any(map(_is_weighted, guests)) or not any(each in chosen for each in guests):
            continue
        control = host.control(disk)
        competitors = [
            expected_shares.competitor(each.guest, each.policy, disk, host) for each in guests
        ]
        rows = [
            {
                "domain": each.name,
                "weight": each.weight,
                "group": each.group,
                "running": survey.running,
                "percent": round(share, 2) if control.controller else None,
            }
            for each, survey, share in zip(
                competitors, guests, expected_shares.divide(competitors), strict=True
            )
        ]
        described = {"controller": control.controller, "obstacle": control.obstacle}
        report.append({"disk": disk.name, **described, "guests": rows})
    return report
