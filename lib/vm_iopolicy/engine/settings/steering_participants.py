"""Makes the ledger entries by which guests and host jobs take part in steered datastores."""

from __future__ import annotations

from collections.abc import Callable

from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.qos.steered_datastores import (
    DiskValue,
    GroupValue,
    Participant,
    SteeringValue,
)
from vm_iopolicy.engine.settings import host_datastores
from vm_iopolicy.engine.settings.disk_controllers import (
    ALWAYS,
    BY_REQUEST,
    INSTEAD_OF_IOCOST,
    NEVER,
    THROTTLE,
    Control,
    HostDisks,
    SharedStorage,
)
from vm_iopolicy.engine.settings.guest_images import Cap, CapFinder, Image, SteeredImage
from vm_iopolicy.host import datastores, kernel_files
from vm_iopolicy.host.block.disks import BLOCK
from vm_iopolicy.host.cgroup import hierarchy, io_weight, jobs
from vm_iopolicy.host.datastores import Datastore, Location
from vm_iopolicy.policy.runtime import limit_rates
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import Limit
    from vm_iopolicy.policy.store import PolicySet


def steer(
    images: list[Image],
    guest: Guest,
    policy: Policy | None,
    host: HostDisks,
    find_cap: CapFinder,
    needs_steering: Callable[[Image], bool],
) -> list[Image]:
    """Return the images, with `steering` set for those that are on a steered datastore."""
    found = {
        image: _locate(image.layer.source, image, host) for image in images if image.layer.source
    }
    # Only the top of a backing chain is written.
    misleading = {
        each.id
        for image in found
        if not (image.depth or image.obstacle) and needs_steering(image)
        for each in found[image].datastores
        if each.has_one_writer and host.when_steered(each) == INSTEAD_OF_IOCOST
    }

    def has_only_steering(image: Image) -> bool:
        """Every guest on a disk leaves iocost with the first, so that it has one controller."""
        return image.lacks_controller(host) or any(
            (each.id in misleading or each.id in host.steered_ids)
            and host.when_steered(each) == INSTEAD_OF_IOCOST
            for each in (() if image.obstacle else found[image].datastores)
        )

    # A guest's cap covers all of a disk's requests, so a backing image alone is no reason for one.
    suited = list(filter(has_only_steering, found))
    tops = [image for image in suited if not image.depth]
    by_auto = [image for image in suited if any(top.disk is image.disk for top in tops)]
    needed = misleading | {
        each.id
        for image in by_auto
        if needs_steering(image) and image.lacks_controller(host)
        for each in found[image].datastores
    }

    def is_steered(image: Image, datastore: Datastore) -> bool:
        when = host.when_steered(datastore)
        if when == BY_REQUEST:
            return True
        is_wanted = datastore.id in needed or host.is_steered(datastore)
        return is_wanted and image in by_auto and when != NEVER

    steered = {at: [each for each in found[at].datastores if is_steered(at, each)] for at in found}
    caps = {image: find_cap(image, found[image].device) for image in found if steered[image]}
    shared = {}
    for datastore in datastores.merged(each for image in caps for each in steered[image]):
        listed: list[DiskValue] = []
        has_unseen_disks = False
        for image, cap in caps.items():
            here = [each for each in steered[image] if each.id == datastore.id]
            sharing = [other.disk.name for other in caps if caps[other] == cap]
            disk = _disk(image.disk.name, sharing, cap, guest, policy)
            if here and (cap.throttle or disk["cgroup"]):
                has_unseen_disks |= not any(each.devices or each.nfs_servers for each in here)
                listed += [] if disk in listed else [disk]
        members = [_participant(guest, policy, listed)] if guest.running and listed else []
        is_active = datastore.id in needed or (
            host.when_steered(datastore) == BY_REQUEST and _has_weight_or_limit(policy)
        )
        shared[datastore.id] = _shared(datastore, host, members, not is_active, has_unseen_disks)

    def steering_of(image: Image) -> SteeredImage:
        beneath = found[image].datastores
        own = [shared[each.id] for each in beneath if each.id in shared]
        return SteeredImage(own, caps[image], [each for each in beneath if each.id not in shared])

    return [each._replace(steering=steering_of(each)) if each in caps else each for each in images]


def of_host(
    policies: PolicySet, groups: list[str], host: HostDisks
) -> dict[Datastore, SharedStorage]:
    """Return the steered datastores that are named or local, with these groups' jobs in them."""
    devices = kernel_files.entries(BLOCK) if host.steered_ids else ()
    local = (each for name in devices for each in datastores.of_device(name))
    steered = [*filter(host.is_steered, host.named_datastores)]
    steered += [each for each in local if each.id in host.steered_ids]
    found = {}
    for datastore in datastores.merged(steered):
        members: list[Participant] = []
        for group in groups if datastore.devices else ():
            io = policies.group(group)
            for unit in jobs.of_group(group):
                cgroup = f"{hierarchy.slice_of(group)}/{unit}"
                members.append(
                    Participant(
                        name=unit,
                        key=cgroup,
                        cgroup=cgroup,
                        weight=io_weight.DEFAULT,
                        group=_group(group, io.get("weight"), io.get("limit", {})),
                        disks=[
                            DiskValue(
                                name=each.name, weight=None, device=each.number, cgroup=cgroup
                            )
                            for each in datastore.devices
                        ],
                    )
                )
        is_passive = host.when_steered(datastore) not in ALWAYS
        found[datastore] = _shared(datastore, host, members, is_passive)
    return found


def _locate(source: str, image: Image, host: HostDisks) -> Location:
    found = host.datastores.locate(source)
    beneath = image.storage.disks if image.storage else ()
    if not (
        host.lacks_controller(beneath) or (not image.obstacle and host.may_leave_iocost(beneath))
    ):
        return found
    on_disks = (host_datastores.as_its_disk(each) or each for each in found.datastores)
    return found._replace(datastores=datastores.merged(on_disks))


def _has_weight_or_limit(policy: Policy | None) -> bool:
    """An io.limit counts too, because the service may have to divide it among the disks."""
    return bool(policy and (policy.is_weighted or policy.settings.get("io", {}).get("limit")))


def _disk(
    name: str, sharing: list[str], cap: Cap, guest: Guest, policy: Policy | None
) -> DiskValue:
    """`sharing` names the disks that have this cap. They all get the highest of their weights."""
    weight = None
    if policy:
        own = (policy.disk(each, False).get("weight") for each in sharing)
        weight = max(own, key=lambda each: each or _weight_of(policy))
    disk: DiskValue = {
        "name": name,
        "weight": weight,
        "device": cap.device and cap.device.number,
        "cgroup": cap.device and guest.scope,
    }
    if weight and sharing[0] != name:
        disk["competes_as"] = sharing[0]
    return disk


def _weight_of(policy: Policy) -> int:
    return policy.settings.get("io", {}).get("weight", io_weight.DEFAULT)


def _participant(guest: Guest, policy: Policy | None, disks: list[DiskValue]) -> Participant:
    weight, group = io_weight.DEFAULT, None
    if policy:
        weight = _weight_of(policy)
        if guest.group and guest.group == policy.settings.get("group"):
            group = _group(guest.group, policy.group_weight, policy.group_limit)
    return Participant(
        name=guest.name, key=guest.uuid, cgroup=guest.scope, weight=weight, group=group, disks=disks
    )


def _group(name: str, weight: int | None, limit: Limit) -> GroupValue:
    rates = limit_rates.rates(limit, None)
    return {"name": name, "weight": weight or io_weight.DEFAULT, "limit": rates}


def _shared(
    datastore: Datastore,
    host: HostDisks,
    participants: list[Participant],
    is_passive: bool,
    has_unseen_disks: bool = False,
) -> SharedStorage:
    settings = host.datastore_settings(datastore)
    value: SteeringValue = {
        "datastore": {
            "devices": [device.number for device in datastore.devices],
            "nfs_servers": list(datastore.nfs_servers),
            "latency": settings.get("latency"),
            "capacity": settings.get("capacity", {}),
        },
        "participants": participants,
        "is_passive": is_passive,
    }
    if has_unseen_disks:
        value["datastore"]["has_unseen_disks"] = True
    address = datastore.name, qos_targets.DATASTORE + datastore.id
    control = Control(THROTTLE, [Target(qos_targets.Steering(*address), value)])
    return SharedStorage(
        datastore.name, control, qos_targets.Reservation(*address), None, datastore
    )
