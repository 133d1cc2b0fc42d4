"""What applying the files would do to the domains and to the host. Changes nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vm_iopolicy.engine import expected_shares, host_wide
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.settings import disk_controllers
from vm_iopolicy.engine.transaction import Change, cause
from vm_iopolicy.host.block import queues
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.util.errors import Error, Gone
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain, Inspection
    from vm_iopolicy.hypervisors.detect import Inventory
    from vm_iopolicy.policy.store import PolicySet


def make_plan(
    inventory: Inventory, names: list[str], policies: PolicySet, paths: Paths
) -> dict[str, Any]:
    domains = inventory.domains(policies.host)
    chosen = inventory.select(domains, names)
    ledger = Ledger(paths)
    surveys: dict[Domain, Inspection] = {}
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
                surveys[domain] = domain.inspect(policy, policies.host, paths)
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
    own = ledger.plan(host_wide.CLAIMANT, host_wide.targets(policies, paths)).changes
    effects += map(_effect, own)

    host = disk_controllers.Host(policies.host, paths)
    selected = [surveys[domain] for domain in chosen if domain in surveys]
    unmatched = [line for inspection in selected for line in _unmatched(inspection)]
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


def _foresee(inspection: Inspection, ledger: Ledger, report: dict[str, Any]) -> list[str]:
    """Fills in the report, and returns the host-wide effects."""
    inspection.check()
    report["warnings"] = inspection.warnings() + [
        each.describe() for each in inspection.findings(ledger) if each.state == UNENFORCEABLE
    ]
    steps, on_host, warnings = inspection.plan_changes(ledger)
    report["warnings"] += warnings
    report["changes"] = [step._asdict() for step in steps]
    return [_effect(change) for change in on_host if change.knob.host_wide]


def _overdrafts(surveys: dict[Domain, Inspection], ledger: Ledger) -> Iterator[tuple[Domain, str]]:
    """As if all were started. Those that have been given their promise come first."""
    promised = {
        domain: [
            want
            for want in inspection.host_targets()
            if isinstance(want.knob, qos_targets.Reservation)
        ]
        for domain, inspection in surveys.items()
    }

    def is_new(domain: Domain) -> bool:
        claim = surveys[domain].guest.uuid
        return any(ledger.value_for(knob, claim) != value for knob, value in promised[domain])

    made: dict[str, list[qos_targets.ReservationValue]] = {}
    for domain in sorted(surveys, key=lambda each: (is_new(each), not surveys[each].running)):
        if why := qos_targets.overbooking(lambda knob: made.get(knob.key, ()), promised[domain]):
            yield domain, why
            continue
        for knob, value in promised[domain]:
            made.setdefault(knob.key, []).append(value)


def _rivalries(
    surveys: list[Inspection], chosen: list[Inspection], host: disk_controllers.Host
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


def _is_weighted(inspection: Inspection) -> bool:
    return bool(inspection.policy and disk_controllers.is_weighted(inspection.policy))


def _users(surveys: list[Inspection]) -> dict[Disk, list[Inspection]]:
    users: dict[Disk, list[Inspection]] = {}
    for inspection in surveys:
        if inspection.running or inspection.policy:
            for disk in disk_controllers.physical_disks(inspection.guest)[0]:
                users.setdefault(disk, []).append(inspection)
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


def _unmatched(inspection: Inspection) -> list[str]:
    if not inspection.policy:
        return []
    keys = inspection.policy.unmatched_devices(*inspection.devices())
    return [f"{inspection.guest.name} has no {key}" for key in keys]


def _shares(
    surveys: list[Inspection], chosen: list[Inspection], host: disk_controllers.Host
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
                "running": inspection.running,
                "percent": round(share, 2) if control.controller else None,
            }
            for each, inspection, share in zip(
                competitors, guests, expected_shares.divide(competitors), strict=True
            )
        ]
        described = {"controller": control.controller, "obstacle": control.obstacle}
        report.append({"disk": disk.name, **described, "guests": rows})
    return report
