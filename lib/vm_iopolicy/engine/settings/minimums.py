"""Works out what a guest's minimum requires: a reservation on each physical disk beneath it."""

from __future__ import annotations

from vm_iopolicy.engine.findings import ENFORCED, NOT_APPLICABLE, UNENFORCEABLE
from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.qos.qos_targets import ReservationValue
from vm_iopolicy.engine.settings import weights
from vm_iopolicy.engine.settings.disk_controllers import BFQ, HostDisks, physical_disks
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.host.block import cost_models
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import limit_rates
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy

# The fraction of a disk's model, or of a group's limit, that can be reserved. The rest is left for
# the host and for guests without a minimum.
RESERVABLE = 0.9
NO_SERVICE = "vm-iopolicy.service is not running, and minimums need it"


def iops_of(policy: Policy) -> int:
    return policy.settings.get("io", {}).get("minimum", {}).get("iops", 0)


def assess(guest: Guest, policy: Policy, host: HostDisks) -> list[Requirement]:
    iops = iops_of(policy)
    if not iops:
        return []

    def reservation(capacity: float) -> ReservationValue:
        reservable = int(RESERVABLE * capacity)
        return {"name": guest.name, "cgroup": guest.scope, "iops": iops, "of": reservable}

    beneath, obstacles = physical_disks(guest)
    targets: list[Target] = []
    means = []
    for disk in beneath:
        control, model = host.control(disk), host.model(disk)
        if control.obstacle:
            obstacles.append(control.obstacle)
        elif control.controller == BFQ:
            obstacles.append(f"{disk.name} uses BFQ, which is too imprecise for a minimum")
        elif not model:
            obstacles.append(f"{disk.name} has no model; run: vm-iopolicy calibrate {disk.name}")
        else:
            value = reservation(cost_models.small_requests(model))
            targets += [
                *control.targets,
                Target(qos_targets.Reservation.of(disk), value),
            ]
            means.append(weights.describe_control(disk, control))
    if limits := limit_rates.as_iops(policy.group_limit).values():
        group = policy.settings["group"]
        knob = qos_targets.Reservation(f"the group {group}", hierarchy.slice_of(group))
        targets.append(Target(knob, reservation(min(limits))))
    if guest.process and not guest.scope:
        obstacles.append(weights.NO_SCOPE)
    if not qos_targets.is_governed():
        obstacles.append(NO_SERVICE)
    setting = Requirement("io.minimum", spelling.limit({"iops": iops}), targets)
    if obstacles:
        return [setting.with_state(UNENFORCEABLE, "; ".join(obstacles))]
    if not beneath:
        return [setting.with_state(NOT_APPLICABLE, "the guest has no disk")]
    return [setting.with_state(ENFORCED, ", ".join(means))]
