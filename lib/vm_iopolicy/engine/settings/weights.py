"""Works out what the weights of a guest, of its disks and of its group require of the host."""

from __future__ import annotations

from vm_iopolicy.engine.findings import (
    ENFORCED,
    NOT_APPLICABLE,
    PENDING,
    UNENFORCEABLE,
    ReasonCode,
    State,
)
from vm_iopolicy.engine.guest import LOWEST_SAFE_WEIGHT, Guest, GuestDisk
from vm_iopolicy.engine.settings.disk_controllers import BFQ, Control, HostDisks, physical_disks
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.host.block import queues
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import io_weight
from vm_iopolicy.util.knob import Target, Value
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy

NO_SCOPE = "the guest has no systemd scope; run: apt install systemd-container"
NOT_JOINED = "the guest joins the group at its next start"


def by_disk(guest: Guest, policy: Policy) -> dict[Disk, tuple[int, str]]:
    """Return the weight on each physical disk, with the name of the guest's disk that sets it.

    A cgroup has only one weight on a physical disk, so the highest is used.
    """
    found: dict[Disk, tuple[int, str]] = {}
    for disk, weight in _of_disks(guest, policy):
        for each in physical_disks(guest._replace(disks=[disk]))[0]:
            if weight > found.get(each, (0, ""))[0]:
                found[each] = weight, disk.name
    return found


def slice_of(guest: Guest, group: str) -> str | None:
    """Return the group's slice if the guest is in it, and None otherwise."""
    return guest.scope.rpartition("/")[0] if guest.scope and guest.group == group else None


def assess(guest: Guest, policy: Policy, host: HostDisks) -> list[Requirement]:
    on_bfq = [d.number for d in physical_disks(guest)[0] if host.control(d).controller == BFQ]
    settings = _own(guest, policy, host, on_bfq)
    if group := policy.settings.get("group"):
        weight, joined = policy.group_weight or io_weight.DEFAULT, slice_of(guest, group)
        # Members share the slice but use different disks, so keep the other members' BFQ weights.
        value = io_weight.value_of(weight, on_bfq + [disk.number for disk in host.on_bfq(joined)])
        found = _setting("group.weight", weight, guest, host, joined, value)
        if guest.process and not joined and found.state == ENFORCED:
            found = found.with_state(PENDING, NOT_JOINED, ReasonCode.NEEDS_RESTART)
        settings.append(found)
    return settings


def describe_control(disk: Disk, control: Control) -> str:
    """Describe the disk's controller, for the reason of a finding."""
    both = control.controller != BFQ and queues.Scheduler.of(disk).read().startswith(BFQ)
    caveat = " (its BFQ scheduler may skew the shares)" if both else ""
    return f"{control.controller} on {disk.name}{caveat}"


def _of_disks(guest: Guest, policy: Policy) -> list[tuple[GuestDisk, int]]:
    if not policy.disk_weights:
        return []
    with_settings = ((disk, policy.disk(disk.name, disk.removable)) for disk in guest.disks)
    return [(disk, each["weight"]) for disk, each in with_settings if "weight" in each]


def _own(guest: Guest, policy: Policy, host: HostDisks, on_bfq: list[str]) -> list[Requirement]:
    """Return the requirements of `io.weight` and the disks' weights, which share one knob."""
    own, chosen = policy.settings.get("io", {}).get("weight"), by_disk(guest, policy)
    # On these disks systemd would also write a BFQ weight, which would look like one of ours.
    skewed = [
        disk
        for disk in chosen
        if disk.number not in on_bfq and queues.Scheduler.of(disk).read().startswith(BFQ)
    ]
    # The kernel refuses a weight for a disk that has no controller.
    usable = [disk for disk in chosen if disk not in skewed and host.control(disk).controller]
    special = {disk.number: chosen[disk][0] for disk in usable}
    value = io_weight.value_of(own or io_weight.DEFAULT, on_bfq, special)
    is_low = min([own or io_weight.DEFAULT, *special.values()]) < LOWEST_SAFE_WEIGHT
    is_raised = bool(is_low and guest.process and guest.sleeps_with_requests())
    if is_raised:
        value = io_weight.at_least(LOWEST_SAFE_WEIGHT, value)

    def setting(key: str, weight: int, one_disk: Guest) -> Requirement:
        found = _setting(key, weight, one_disk, host, guest.scope, value)
        if is_raised and weight < LOWEST_SAFE_WEIGHT and found.state == ENFORCED:
            why = (
                f"raised to {LOWEST_SAFE_WEIGHT} until the next start: less would freeze the guest"
            )
            return found.with_state(PENDING, why, ReasonCode.NEEDS_RESTART)
        return found

    settings = [setting("io.weight", own, guest)] if own else []
    if settings and usable and settings[0].state == ENFORCED:
        replaced = "; ".join(
            f"on {d.name}, {chosen[d][1]}'s weight applies instead" for d in usable
        )
        state: State = ENFORCED if len(usable) < len(physical_disks(guest)[0]) else NOT_APPLICABLE
        settings[0] = settings[0].with_state(state, replaced)
    for disk, weight in _of_disks(guest, policy):
        one_disk = guest._replace(disks=[disk])
        found, beneath = (
            setting(f"disks.{disk.name}.weight", weight, one_disk),
            physical_disks(one_disk)[0],
        )
        causes = [
            f"it shares {each.name} with {chosen[each][1]}, whose weight {chosen[each][0]} applies"
            for each in beneath
            if chosen[each][0] != weight
        ]
        causes += [
            f"{each.name} has the BFQ scheduler; change that, or set controller: bfq"
            for each in beneath
            if each in skewed
        ]
        if causes and found.state != UNENFORCEABLE:
            found = found.with_state(UNENFORCEABLE, "; ".join(causes))
        settings.append(found)
    return settings


def _setting(
    key: str, weight: int, guest: Guest, host: HostDisks, cgroup: str | None, value: Value
) -> Requirement:
    beneath, obstacles = physical_disks(guest)
    controls = {disk: host.control(disk) for disk in beneath}
    obstacles += [control.obstacle for control in controls.values() if control.obstacle]
    if guest.process and not guest.scope:
        obstacles.append(NO_SCOPE)
    if weight > io_weight.BFQ_HIGHEST and any(each.controller == BFQ for each in controls.values()):
        obstacles.append(f"BFQ's highest weight is {io_weight.BFQ_HIGHEST}")
    targets = [target for control in controls.values() for target in control.targets]
    if cgroup:
        targets.append(Target(io_weight.of(cgroup), value))
    if obstacles:
        return Requirement(key, str(weight), targets, UNENFORCEABLE, "; ".join(obstacles))
    if not beneath:
        return Requirement(key, str(weight), targets, NOT_APPLICABLE, "the guest has no disk")
    means = ", ".join(describe_control(disk, control) for disk, control in controls.items())
    return Requirement(key, str(weight), targets, ENFORCED, means)
