"""Works out what a guest's I/O class and priority require, including the disks' scheduler."""

from __future__ import annotations

from vm_iopolicy.engine.findings import (
    AT_NEXT_START,
    ENFORCED,
    NOT_APPLICABLE,
    PENDING,
    UNENFORCEABLE,
    ReasonCode,
    State,
)
from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.engine.settings.disk_controllers import BFQ, HostDisks
from vm_iopolicy.engine.settings.guest_images import physical_disks
from vm_iopolicy.engine.settings.guest_storage import GuestStorage
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.host import ioprio
from vm_iopolicy.host.block import deadline_aging, disk_knobs
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy

# Guests without a policy have this class too, so it needs nothing of the disks.
ORDINARY = "best-effort"


def assess(storage: GuestStorage, policy: Policy) -> list[Requirement]:
    guest, host, io = storage.guest, storage.host, policy.settings["io"]
    io_class = io.get("io_class", ORDINARY)
    if not ioprio.supported():
        why = f"there is no support for I/O classes on {ioprio.ARCHITECTURE}"
        return [Requirement("io.class", io_class, (), UNENFORCEABLE, why)]
    value = [ioprio.encode(io_class, io.get("priority"))]
    on_threads = [Target(ioprio.IoPriority.of(worker), value) for worker in guest.workers]

    is_ranked = io_class != ORDINARY
    beneath, obstacles = physical_disks(guest, with_backing=False) if is_ranked else ([], [])
    setting = Requirement("io.class", io_class)
    of_priority = "set on every thread, but it has no effect between guests"
    has_weight = any(policy.has_weight_for(d.name) for d in guest.disks if not d.removable)
    is_steered = has_weight and host.lacks_controller(beneath)
    if by_weight := [d.name for d in beneath if is_steered or _has_weights(d, policy, host)]:
        # mq-deadline obeys classes even beneath iocost, and would keep guests from their shares.
        on_threads = []
        why = of_priority = f"not set, because weights rank the guests on {', '.join(by_weight)}"
        setting = setting.with_state(NOT_APPLICABLE, why)
        if not policy.is_weighted:
            obstacles.append(f"{why}; give this guest an io.weight")
    else:
        setting = _ranked(setting, beneath, host)
        setting = setting._replace(targets=[*setting.targets, *on_threads])
        obstacles += [setting.reason] if setting.state == UNENFORCEABLE else []
    if obstacles:
        setting = setting.with_state(UNENFORCEABLE, "; ".join(obstacles))
    elif setting.state == ENFORCED and is_ranked:
        setting = _unless_cached(setting, guest)
        if setting.state == ENFORCED:
            setting = _unless_steered(setting, storage)

    settings = [setting] if "io_class" in io else []
    if "priority" in io:
        wanted = str(io["priority"])
        settings.append(Requirement("io.priority", wanted, on_threads, NOT_APPLICABLE, of_priority))
    return settings


def _unless_cached(setting: Requirement, guest: Guest) -> Requirement:
    """A class does not apply to cached writes, which the kernel's own threads write out."""
    written = [disk for disk in guest.disks if not (disk.removable or disk.read_only)]
    cached = [disk for disk in written if not disk.direct]
    if always_cached := [disk.name for disk in cached if not disk.direct_at_next_start]:
        names = ", ".join(always_cached)
        why = f"the host's page cache does the writes of {names}; it needs cache: none"
        return setting.with_state(UNENFORCEABLE, why)
    if cached and guest.running:
        why = f"the guest's writes are cached by the host; {AT_NEXT_START}"
        return setting.with_state(PENDING, why, ReasonCode.NEEDS_RESTART)
    return setting


def _unless_steered(setting: Requirement, storage: GuestStorage) -> Requirement:
    """The class stays set, because it still ranks the guests while none of them has a cap."""
    shared, steered_ids = storage.steered().shared, storage.host.steered_ids
    if names := [each.name for each in shared if each.steered and each.steered.id in steered_ids]:
        why = (
            f"it is set, but weights rank the guests on {', '.join(names)} during congestion;"
            " give this guest an io.weight"
        )
        return setting.with_state(UNENFORCEABLE, why, ReasonCode.OUTWEIGHED)
    return setting


def _has_weights(disk: Disk, policy: Policy, host: HostDisks) -> bool:
    return bool(
        disk_knobs.iocost_is_on(disk)
        or host.choice(disk) == BFQ
        or disk_knobs.Scheduler.of(disk).read().startswith(BFQ)
        or (policy.is_weighted and host.control(disk).controller)
    )


def _ranked(setting: Requirement, beneath: list[Disk], host: HostDisks) -> Requirement:
    """Require mq-deadline on each disk, and bound how long a realtime guest delays the others."""
    targets, obstacles, waits = [], [], []
    for disk in beneath:
        scheduler, may_change = disk_knobs.Scheduler.of(disk), host.choice(disk) != "off"
        if may_change:
            targets.append(Target(scheduler, disk_knobs.DEADLINE))
        elif scheduler.read() != disk_knobs.DEADLINE:
            obstacles.append(f"{disk.name} is not on mq-deadline, and host.yaml says off")
        if setting.wanted == "realtime":
            knob = deadline_aging.ClassWait.of(disk)
            wait = knob.read()
            if may_change:
                wait = min(wait, deadline_aging.suited_to(disk, host.model(disk)))
                targets.append(Target(knob, wait))
            waits.append(f"it can keep others on {disk.name} waiting for {knob.format(wait)}")
    state: State = UNENFORCEABLE if obstacles else ENFORCED
    return setting._replace(targets=targets, state=state, reason="; ".join(obstacles or waits))
