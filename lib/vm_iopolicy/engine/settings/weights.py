"""Works out what the weights of a guest, of its disks and of its group require of the host."""

from __future__ import annotations

from collections.abc import Sequence

from vm_iopolicy.engine.findings import (
    ENFORCED,
    NOT_APPLICABLE,
    PENDING,
    UNENFORCEABLE,
    ReasonCode,
    State,
)
from vm_iopolicy.engine.guest import LOWEST_SAFE_WEIGHT, Guest, GuestDisk
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.settings.disk_controllers import BFQ, has_bfq
from vm_iopolicy.engine.settings.guest_images import physical_disks
from vm_iopolicy.engine.settings.guest_storage import Beneath, GuestStorage
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import io_weight
from vm_iopolicy.util.knob import Target, Value
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy

NOT_JOINED = "the guest joins the group at its next start"


def by_disk(guest: Guest, policy: Policy) -> dict[Disk, tuple[int, str]]:
    """Return the weight on each physical disk, with the name of the guest's disk that sets it.

    A cgroup has only one weight on a physical disk, so the highest is used.
    """
    found: dict[Disk, tuple[int, str]] = {}
    for disk, weight in _of_disks(guest, policy):
        for each in physical_disks(guest._replace(disks=[disk]), with_backing=False)[0]:
            if weight > found.get(each, (0, ""))[0]:
                found[each] = weight, disk.name
    return found


def slice_of(guest: Guest, group: str) -> str | None:
    """Return the group's slice if the guest is in it, and None otherwise."""
    return guest.scope.rpartition("/")[0] if guest.scope and guest.group == group else None


def assess(storage: GuestStorage, policy: Policy) -> list[Requirement]:
    guest, beneath = storage.guest, storage.beneath()
    on_bfq = [d.disk.number for d in beneath.with_backing if d.disk and d.control.controller == BFQ]
    settings = _own(storage, beneath, policy, on_bfq)
    if group := policy.settings.get("group"):
        weight, joined = policy.group_weight or io_weight.DEFAULT, slice_of(guest, group)
        # Members share the slice but use different disks, so keep the other members' BFQ weights.
        on_bfq = on_bfq + [disk.number for disk in storage.host.on_bfq(joined)]
        found = _setting(
            "group.weight", weight, beneath, joined, io_weight.value_of(weight, on_bfq)
        )
        if guest.process and not joined and found.state == ENFORCED:
            found = found.with_state(PENDING, NOT_JOINED, ReasonCode.NEEDS_RESTART)
        settings.append(found if policy.group_weight else unless_unenforceable(found))
    return settings


def unless_unenforceable(setting: Requirement) -> Requirement:
    """Keep the default weight of a group from counting as a fault, since nobody asked for it."""
    if setting.state != UNENFORCEABLE:
        return setting
    return setting.with_state(NOT_APPLICABLE, f"the group sets no weight, and {setting.reason}")


def by_default(storage: GuestStorage, targets: Sequence[Target] = ()) -> list[Requirement]:
    """Have the guest take part in the steered datastores that these targets leave out.

    A guest that could not be capped would take whatever the guests with weights give up.
    """
    beneath, keys = storage.steered(), {target.knob.key for target in targets}
    if all(target.knob.key in keys for target in beneath.targets()):
        return []
    why = f"it is not set, so the default applies with {beneath.describe()}"
    setting = Requirement("io.weight", str(io_weight.DEFAULT), beneath.targets())
    return [setting.with_state(NOT_APPLICABLE, why, ReasonCode.NOT_SET)]


def stack_caveats(guest: Guest, setting: Requirement) -> list[str]:
    """Return why iocost holds this weight only in part, such as for LVs on one LUKS device."""
    from vm_iopolicy.host import datastores

    on_iocost = {k.scope for k, _ in setting.targets if isinstance(k, qos_targets.AdaptiveRate)}
    named = [disk for disk in guest.disks if setting.key == f"disks.{disk.name}.weight"]
    paths = [disk.data.path for disk in named or guest.disks if not disk.removable]
    found = (each for path in paths if path for each in datastores.locate(path).datastores)
    return [
        each.caveat
        for each in datastores.merged(found)
        if each.caveat and any(disk.number in on_iocost for disk in each.disks)
    ]


def _of_disks(guest: Guest, policy: Policy) -> list[tuple[GuestDisk, int]]:
    if not policy.disk_weights:
        return []
    with_settings = ((disk, policy.disk(disk.name, disk.removable)) for disk in guest.disks)
    return [(disk, each["weight"]) for disk, each in with_settings if "weight" in each]


def _own(
    storage: GuestStorage, whole: Beneath, policy: Policy, on_bfq: list[str]
) -> list[Requirement]:
    """Return the requirements of `io.weight` and the disks' weights, which share one knob."""
    guest, own = storage.guest, policy.settings.get("io", {}).get("weight")
    chosen = {disk: each for disk, each in by_disk(guest, policy).items() if disk in whole.disks}
    # On these disks systemd would also write a BFQ weight, which would look like one of ours.
    skewed = [disk for disk in chosen if disk.number not in on_bfq and has_bfq(disk)]
    # The kernel refuses a weight for a disk that has no controller.
    usable = [d for d in chosen if d not in skewed and storage.host.control(d).controller]
    special = {disk.number: chosen[disk][0] for disk in usable}
    value = io_weight.value_of(own or io_weight.DEFAULT, on_bfq, special)
    is_low = min([own or io_weight.DEFAULT, *special.values()]) < LOWEST_SAFE_WEIGHT
    is_raised = bool(is_low and guest.process and guest.sleeps_with_requests())
    if is_raised:
        value = io_weight.at_least(LOWEST_SAFE_WEIGHT, value)

    def setting(key: str, weight: int, beneath: Beneath) -> Requirement:
        found = _setting(key, weight, beneath, guest.scope, value)
        if is_raised and beneath.disks and weight < LOWEST_SAFE_WEIGHT and found.state == ENFORCED:
            why = (
                f"raised to {LOWEST_SAFE_WEIGHT} until the next start: less would freeze the guest"
            )
            return found.with_state(PENDING, why, ReasonCode.NEEDS_RESTART)
        return found

    settings = [setting("io.weight", own, whole)] if own else []
    if settings and usable and settings[0].state == ENFORCED:
        replaced = [f"on {d.name}, {chosen[d][1]}'s weight applies instead" for d in usable]
        state: State = ENFORCED if len(usable) < len(whole.with_backing) else NOT_APPLICABLE
        settings[0] = settings[0].with_state(state, "; ".join(replaced + whole.caveats))
    of_disks = _of_disks(guest, policy)
    all_weights = {each.name: own or io_weight.DEFAULT for each in guest.disks}
    all_weights |= {each.name: weight for each, weight in of_disks}
    for disk, weight in of_disks:
        beneath = storage.beneath(disk)
        # On a backing image's physical disk, the guest's other weights apply.
        beneath = beneath._replace(backing=[each for each in beneath.backing if each.steered])
        found = setting(f"disks.{disk.name}.weight", weight, beneath)
        causes = [
            f"it shares {each.name} with {chosen[each][1]}, whose weight {chosen[each][0]} applies"
            for each in beneath.disks
            if chosen[each][0] != weight
        ]
        causes += [
            f"{each.name} has the BFQ scheduler; change that, or set controller: bfq"
            for each in beneath.disks
            if each in skewed
        ]
        causes += [
            f"it shares its cap with {other.name}, whose weight {higher} applies"
            for other in guest.disks
            if (higher := all_weights[other.name]) > weight
            and storage.caps(other) & storage.caps(disk)
        ]
        if causes and found.state != UNENFORCEABLE:
            found = found.with_state(UNENFORCEABLE, "; ".join(causes), beneath.code)
        settings.append(found)
    return settings


def _setting(
    key: str, weight: int, beneath: Beneath, cgroup: str | None, value: Value
) -> Requirement:
    obstacles, targets = [*beneath.obstacles], beneath.targets()
    if weight > io_weight.BFQ_HIGHEST and any(d.control.controller == BFQ for d in beneath.shared):
        obstacles.append(f"BFQ's highest weight is {io_weight.BFQ_HIGHEST}")
    if cgroup:
        # On a steered datastore this weight still divides a group's limit among its members.
        targets.append(Target(io_weight.of(cgroup), value))
    if obstacles:
        why = "; ".join(obstacles)
        return Requirement(key, str(weight), targets, UNENFORCEABLE, why, code=beneath.code)
    if not beneath.shared:
        return Requirement(key, str(weight), targets, NOT_APPLICABLE, "the guest has no disk")
    return Requirement(key, str(weight), targets, ENFORCED, beneath.describe())
