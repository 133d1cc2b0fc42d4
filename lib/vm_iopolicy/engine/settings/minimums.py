"""Works out what a guest's minimum requires: a reservation on the storage that it writes to."""

from __future__ import annotations

from vm_iopolicy.engine.findings import ENFORCED, NOT_APPLICABLE, UNENFORCEABLE
from vm_iopolicy.engine.qos import governor_status, qos_targets
from vm_iopolicy.engine.qos.qos_targets import ReservationValue
from vm_iopolicy.engine.settings.disk_controllers import (
    BFQ,
    BY_REQUEST,
    INSTEAD_OF_IOCOST,
    HostDisks,
)
from vm_iopolicy.engine.settings.guest_storage import NOT_STEERED, GuestStorage
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.host.block import cost_models
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import limit_rates
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.host.datastores import Datastore
    from vm_iopolicy.policy.runtime.resolved import Policy

# The fraction of a datastore's capacity, or of a group's limit, that can be reserved. The rest is
# left for the host and for guests without a minimum.
RESERVABLE = 0.9
NO_CAPACITY = (
    "has no known capacity, so too many minimums cannot be refused; state its capacity in host.yaml"
)
NO_SERVICE = "vm-iopolicy.service is not running, and minimums need it"


def iops_of(policy: Policy) -> int:
    return policy.settings.get("io", {}).get("minimum", {}).get("iops", 0)


def capacity_of(datastore: Datastore, host: HostDisks) -> float | None:
    """Return the IOPS that minimums can count on: as stated, as calibrated, or as learnt."""
    from vm_iopolicy.engine.qos import steered_datastores

    if stated := host.datastore_settings(datastore).get("capacity", {}).get("iops"):
        return stated
    when = host.when_steered(datastore)
    if when == INSTEAD_OF_IOCOST:
        # The same minimums fit as under iocost, which reserves each on every disk.
        models = filter(None, map(host.model, datastore.disks))
        return min(map(cost_models.small_requests, models))
    # An estimate must not refuse a start on a host whose administrator has not asked for steering.
    if when != BY_REQUEST:
        return None
    if len(datastore.disks) == 1 and (model := host.model(datastore.disks[0])):
        return cost_models.small_requests(model)
    seen = steered_datastores.report().get(datastore.id)
    return seen["capacity"] if seen else None


def assess(storage: GuestStorage, policy: Policy) -> list[Requirement]:
    guest, host, iops = storage.guest, storage.host, iops_of(policy)
    if not iops:
        return []

    def reservation(capacity: float) -> ReservationValue:
        reservable = int(RESERVABLE * capacity)
        return {"name": guest.name, "cgroup": guest.scope, "iops": iops, "of": reservable}

    beneath = storage.beneath()
    obstacles = [*beneath.obstacles]
    caveats = [
        f"nothing is reserved on {each.name} for a backing image" for each in beneath.backing
    ]
    targets: list[Target] = []
    for name, control, knob, disk, steered in beneath.shared:
        if control.obstacle:
            continue
        if steered:
            if not (capacity := capacity_of(steered, host)):
                capacity = limit_rates.QEMU_MAXIMUM
                caveats.append(f"{name} {NO_CAPACITY}")
        elif control.controller == BFQ:
            obstacles.append(f"{name} uses BFQ, which is too imprecise for a minimum")
            continue
        elif disk and (model := host.model(disk)):
            capacity = cost_models.small_requests(model)
        else:
            obstacles.append(f"{name} has no model; run: vm-iopolicy calibrate {name}")
            continue
        targets += [*control.targets, Target(knob, reservation(capacity))]
    if limits := limit_rates.as_iops(policy.group_limit).values():
        group = policy.settings["group"]
        knob = qos_targets.Reservation(f"the group {group}", hierarchy.slice_of(group))
        targets.append(Target(knob, reservation(min(limits))))
    if not governor_status.is_governed() and NOT_STEERED not in obstacles:
        obstacles.append(NO_SERVICE)
    setting = Requirement("io.minimum", spelling.limit({"iops": iops}), targets)
    if obstacles:
        return [setting.with_state(UNENFORCEABLE, "; ".join(obstacles))]
    if not beneath.shared:
        return [setting.with_state(NOT_APPLICABLE, "the guest has no disk")]
    means = beneath._replace(backing=()).describe()
    return [setting.with_state(ENFORCED, "; ".join([means, *caveats]))]
