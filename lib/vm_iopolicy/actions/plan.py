"""Works out what applying the policy files would do to the domains and the host."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vm_iopolicy.engine import expected_shares, host_wide
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.settings import (
    disk_controllers,
    guest_images,
    minimums,
)
from vm_iopolicy.engine.settings.disk_controllers import THROTTLE, Control
from vm_iopolicy.engine.settings.host_datastores import HostDatastores
from vm_iopolicy.engine.transaction import Change
from vm_iopolicy.host import datastores
from vm_iopolicy.host.block import disk_knobs
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.datastores import Datastore
from vm_iopolicy.util.errors import Error, Gone, cause
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.engine.qos.steered_datastores import Participant
    from vm_iopolicy.hypervisors.base import Domain, Inspection
    from vm_iopolicy.hypervisors.inventory import Inventory
    from vm_iopolicy.policy.store import PolicySet

    # Each datastore with its guests, and the names of their disks on it.
    _ByDatastore = list[tuple[Datastore, dict[Inspection, list[str]]]]


def make_plan(
    inventory: Inventory, names: list[str], policies: PolicySet, paths: Paths
) -> dict[str, Any]:
    """Return the report that `plan --json` prints. This changes nothing."""
    domains = inventory.domains(policies.host)
    chosen = inventory.select(domains, names)
    ledger = Ledger(paths)
    inspections: dict[Domain, Inspection] = {}
    reports: dict[Domain, dict[str, Any]] = {}
    effects = []
    for domain in domains:
        report: dict[str, Any] = {"name": domain.name, "uuid": domain.uuid, "running": False}
        report |= {"changes": [], "warnings": [], "error": None}
        policy = None
        try:
            with domain.access():
                report["running"] = domain.is_running()
                policy = policies.resolve(domain.id)
                # Every domain competes for the disks, so all are inspected.
                inspections[domain] = domain.inspect(policy, policies.host, paths)
                if domain in chosen:
                    effects += _plan_domain(inspections[domain], ledger, report)
        except Gone:
            continue
        except (Error, OSError) as error:
            report["error"] = cause(error)
        if domain in chosen and (policy or report["changes"] or report["error"]):
            reports[domain] = report
    for domain, why in _overbooked(inspections, ledger):
        if domain in reports:
            reports[domain]["error"] = reports[domain]["error"] or why
    host_changes = ledger.plan(host_wide.CLAIMANT, host_wide.targets(policies, paths)).changes
    effects += map(_describe_effect, host_changes)

    targets = (target for each in inspections.values() for target in each.host_targets())
    host = disk_controllers.HostDisks(policies.host, paths, qos_targets.steered_ids(targets))
    selected = [inspections[domain] for domain in chosen if domain in inspections]
    stores = host.datastores
    by_datastore = guests_by_datastore(list(inspections.values()), stores)
    unmatched = [line for inspection in selected for line in _unmatched(inspection)]
    if not names:
        unused_patterns = policies.unmatched([domain.id for domain in domains])
        unmatched += [f"{path}: no domain is {pattern}" for path, pattern in unused_patterns]
        unmatched += [f"host.yaml: no disk is {path}" for path in host.unmatched]
        every_disk = (disk for each in inspections.values() for disk in each.guest.disks)
        unmatched += [
            f"host.yaml: datastores.{entry}: no guest's disk is on {source}"
            for entry, source in (
                stores.unmatched(every_disk) if host.has_datastore_entries else ()
            )
        ]
    return {
        "domains": list(reports.values()),
        "shares": _shares(list(inspections.values()), selected, host, by_datastore),
        "datastore_shares": _datastore_shares(by_datastore, selected, host),
        "host_effects": list(dict.fromkeys(effects)),
        "unmatched": unmatched,
        "warnings": _class_warnings(list(inspections.values()), selected, host)
        + ([] if names else inventory.warnings(policies) + host_wide.warnings(policies, paths)),
    }


def _plan_domain(inspection: Inspection, ledger: Ledger, report: dict[str, Any]) -> list[str]:
    """Fill in the domain's report, and return the effects on the whole host."""
    inspection.check()
    report["warnings"] = inspection.warnings() + [
        finding.describe()
        for finding in inspection.findings(ledger)
        if finding.state == UNENFORCEABLE
    ]
    steps, on_host, warnings = inspection.plan_changes(ledger)
    report["warnings"] += warnings
    report["changes"] = [step._asdict() for step in steps]
    return [_describe_effect(change) for change in on_host if change.knob.host_wide]


def _overbooked(
    inspections: dict[Domain, Inspection], ledger: Ledger
) -> Iterator[tuple[Domain, str]]:
    """Yield each domain whose minimum would not fit if all domains ran, and why.

    Domains that already hold their reservation come first, and then those that run.
    """
    reservations = {
        domain: [
            target
            for target in inspection.host_targets()
            if isinstance(target.knob, qos_targets.Reservation)
        ]
        for domain, inspection in inspections.items()
    }

    def is_new(domain: Domain) -> bool:
        claim = inspections[domain].guest.uuid
        return any(ledger.value_for(knob, claim) != value for knob, value in reservations[domain])

    granted: dict[str, list[qos_targets.ReservationValue]] = {}
    for domain in sorted(
        inspections, key=lambda domain: (is_new(domain), not inspections[domain].running)
    ):
        if why := qos_targets.overbooking(
            lambda knob: granted.get(knob.key, ()), reservations[domain]
        ):
            yield domain, why
            continue
        for knob, value in reservations[domain]:
            granted.setdefault(knob.key, []).append(value)


def _class_warnings(
    inspections: list[Inspection], chosen: list[Inspection], host: disk_controllers.HostDisks
) -> list[str]:
    """Warn of each io.class that works today, but will not once a weighted guest starts."""
    found = []
    for disk, guests in _guests_by_disk(inspections).items():
        weighted = [user.guest.name for user in guests if _is_weighted(user) and not user.running]
        if weighted and host.control(disk).controller and not host.shares_by_weight(disk):
            found += [
                f"{user.guest.name}: io.class ranks nothing on {disk.name} once {weighted[0]} "
                "runs, whose weight turns iocost on; give it an io.weight"
                for user in guests
                if user in chosen and user.policy and not _is_weighted(user)
                if user.policy.settings.get("io", {}).get("io_class") in ("realtime", "idle")
            ]
    return found


def _is_weighted(inspection: Inspection) -> bool:
    return bool(inspection.policy and inspection.policy.is_weighted)


def _guests_by_disk(inspections: list[Inspection]) -> dict[Disk, list[Inspection]]:
    by_disk: dict[Disk, list[Inspection]] = {}
    for inspection in inspections:
        if inspection.running or inspection.policy:
            for disk in guest_images.physical_disks(inspection.guest, with_backing=False)[0]:
                by_disk.setdefault(disk, []).append(inspection)
    return by_disk


def _describe_effect(change: Change) -> str:
    knob, _, after, _ = change
    if isinstance(knob, disk_knobs.CostControl) and after.startswith("enable=1"):
        return (
            f"iocost on {knob.address[0]} holds all of its users, the host included, to the "
            "model's rate, and turns off its writeback throttling"
        )
    if isinstance(knob, disk_knobs.Scheduler):
        return f"{knob.describe()} becomes {after}, for all of its users"
    return change.describe()


def _unmatched(inspection: Inspection) -> list[str]:
    if not inspection.policy:
        return []
    keys = inspection.policy.unmatched_devices(*inspection.devices())
    return [f"{inspection.guest.name} has no {key}" for key in keys]


def guests_by_datastore(inspections: list[Inspection], stores: HostDatastores) -> _ByDatastore:
    found: dict[str, tuple[Datastore, dict[Inspection, list[str]]]] = {}
    for inspection in (each for each in inspections if each.running or each.policy):
        for disk in inspection.guest.disks:
            for each in stores.of_disks([disk]):
                earlier, users = found.get(each.id, (each, {}))
                users.setdefault(inspection, []).append(disk.name)
                found[each.id] = datastores.merged([earlier, each])[0], users
    return sorted(found.values(), key=lambda pair: pair[0].name)


def _shares(
    inspections: list[Inspection],
    chosen: list[Inspection],
    host: disk_controllers.HostDisks,
    by_datastore: _ByDatastore,
) -> list[dict[str, Any]]:
    """Return the expected shares of each disk that a chosen domain uses and that has weights."""
    steered = {
        (disk, user)
        for datastore, users in by_datastore
        if host.is_steered(datastore)
        for disk in datastore.disks
        for user in users
    }
    report = []
    for disk, users in sorted(_guests_by_disk(inspections).items()):
        guests = [user for user in users if (disk, user) not in steered]
        if _is_of_interest(guests, chosen):
            competitors = {
                user: expected_shares.competitor(user.guest, user.policy, disk, host)
                for user in guests
            }
            report.append({"disk": disk.name, **_divided(host.control(disk), competitors)})
    return report


def _datastore_shares(
    by_datastore: _ByDatastore, chosen: list[Inspection], host: disk_controllers.HostDisks
) -> list[dict[str, Any]]:
    """Like `_shares`, for the datastores that no controller of a physical disk shares."""
    report = []
    for datastore, users in by_datastore:
        is_steered = host.is_steered(datastore)
        if not (is_steered or datastore.obstacle) or not _is_of_interest([*users], chosen):
            continue
        control = Control(THROTTLE) if is_steered else Control(None, (), datastore.obstacle or "")
        capacity = minimums.capacity_of(datastore, host) if is_steered else None
        competitors = {
            user: expected_shares.on_datastore(
                user.guest.name, user.policy, disks, capacity, _participants(user, datastore)
            )
            for user, disks in users.items()
        }
        named = {"datastore": datastore.name, "id": datastore.id, "kind": datastore.kind}
        report.append(named | _divided(control, competitors))
    return report


def _participants(user: Inspection, datastore: Datastore) -> Iterator[Participant]:
    """Yield the guest as the service would steer it on this datastore, if it is running."""
    for knob, value in user.host_targets():
        if isinstance(knob, qos_targets.Steering) and knob.id == datastore.id:
            yield from value["participants"]


def _is_of_interest(guests: list[Inspection], chosen: list[Inspection]) -> bool:
    return any(map(_is_weighted, guests)) and any(user in chosen for user in guests)


def _divided(
    control: Control, competitors: dict[Inspection, expected_shares.Competitor]
) -> dict[str, Any]:
    shares = expected_shares.divide([*competitors.values()])
    rows = [
        {
            "domain": competitor.name,
            "weight": competitor.weight,
            "group": competitor.group,
            "running": inspection.running,
            "percent": round(share, 2) if control.controller else None,
        }
        for (inspection, competitor), share in zip(competitors.items(), shares, strict=True)
    ]
    return {"controller": control.controller, "obstacle": control.obstacle, "guests": rows}
