"""Works out what a limit requires when the kernel enforces it for several disks or guests.

io.max applies to one device and one direction at a time. So each physical disk gets the whole limit
in each direction, as an outer limit that is always in force. Within that, the governor divides the
limit among the disks, directions and guests. Where a guest's requests do not reach a physical disk
as its own, as on RAID 5, the outer limit is on the guest's own device.

A disk's outer limit counts each piece of a request that the disk splits. The governor counts the
guests' requests on their volumes, and raises that outer limit for as long as it does so.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from vm_iopolicy.engine.findings import ENFORCED, NOT_APPLICABLE, PENDING, UNENFORCEABLE, ReasonCode
from vm_iopolicy.engine.guest import Bypass, GuestDisk
from vm_iopolicy.engine.qos import governor_status, qos_targets
from vm_iopolicy.engine.settings import weights
from vm_iopolicy.engine.settings.guest_images import Cap, Image
from vm_iopolicy.engine.settings.guest_storage import (
    CACHED_WRITES,
    NO_SCOPE,
    NOT_STEERED,
    GuestStorage,
    may_escape,
)
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.host import hung_storage, kernel_files
from vm_iopolicy.host.block import disks, mounts
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import hierarchy, io_max
from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import limit_rates
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.light_typing import TYPE_CHECKING, NamedTuple
from vm_iopolicy.util.units import round_up

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import Limit

IO_MAX = {
    "iops": ("riops", "wiops"),
    "read_iops": ("riops",),
    "write_iops": ("wiops",),
    "bandwidth": ("rbps", "wbps"),
    "read_bandwidth": ("rbps",),
    "write_bandwidth": ("wbps",),
}
LARGEST_REQUEST_KIB = 1024  # The kernel puts at most 256 pages into one request of a process.
NO_CONTROLLER = "this kernel has no io controller, or cgroup v2 is not in use"
TOO_LOW = f"the kernel's lowest limit is {io_max.LOWEST_LIMIT}"
AS_BANDWIDTH = "large requests are limited by their bandwidth"
UNGOVERNED = (
    "while vm-iopolicy.service is not running, it applies to each disk and direction separately"
)


def sized(limit: Limit, of: Sequence[GuestDisk]) -> tuple[dict[str, int], str | None]:
    """Return the limit's rates for these disks together, and why rates per GiB are missing."""
    if not limit.get("per_gib"):
        return limit_rates.rates(limit, None), None
    from vm_iopolicy.host.block import image_sizes

    found = {disk.name: disk.size or image_sizes.of(disk.path, disk.format) for disk in of}
    if unknown := [name for name, size in found.items() if not size]:
        why = f"the size of {', '.join(unknown)} cannot be read here"
        return limit_rates.rates(limit, None), why
    return limit_rates.rates(limit, sum(filter(None, found.values()))), None


def counted(guest_disks: Sequence[GuestDisk]) -> list[GuestDisk]:
    """Return the disks that share `io.limit`."""
    return [disk for disk in guest_disks if not disk.removable]


def for_kernel(rates: dict[str, int]) -> dict[str, int]:
    """Replace `request_size`, which the kernel lacks, with a bandwidth limit.

    The two have the same effect as long as all requests have one size.
    """
    found = limit_rates.ceilings(rates)
    for key, value in rates.items() if "request_size" in rates else ():
        if "iops" in key:
            bandwidth_key, most = key.replace("iops", "bandwidth"), value * rates["request_size"]
            found[bandwidth_key] = min(most, found.get(bandwidth_key, limit_rates.QEMU_MAXIMUM))
    return found


def io_max_fields(rates: dict[str, int]) -> dict[str, int]:
    """Return the fields of io.max for these rates."""
    found: dict[str, int] = {}
    for key, value in for_kernel(rates).items():
        for field in IO_MAX[key]:
            found[field] = max(io_max.LOWEST_LIMIT, min(value, found.get(field, value)))
    return found


def limit_target(cgroup: str, device: Disk, limits: dict[str, int]) -> Target:
    kept = {key: n for key, n in limits.items() if "bps" in key or n < io_max.UNLIMITED_IOPS}
    return Target(io_max.IoMax(cgroup, device.name, device.number, device.sequence), kept)


class Devices(NamedTuple):
    """The block devices on which a member's part of a limit is counted and bounded."""

    physical: Sequence[Disk]
    counted: Sequence[Disk] = ()  # The member's own devices, such as its LVs.
    bounded: Sequence[Disk] = ()  # Those of them that have no physical disk for the outer limit.
    # The physical disks beneath its volumes that split large requests, and into how many pieces.
    splitting: Mapping[str, int] = {}


def targets_for(
    title: str, cgroup: str, rates: dict[str, int], devices: Devices, member: str | None = None
) -> list[Target]:
    """Return the shared limit for the governor, and the outer limit on each device."""
    value: qos_targets.SharedLimitValue = {
        "limit": for_kernel(rates),
        "member": member,
        "devices": sorted(disk.number for disk in devices.counted),
        "disks": [disk.number for disk in devices.physical or devices.counted],
    }
    if devices.splitting:
        value["pieces"] = dict(devices.splitting)
    outer = [
        limit_target(cgroup, disk, _outer_limit(rates, disk))
        for disk in dict.fromkeys([*devices.physical, *devices.bounded])
    ]
    return [Target(qos_targets.SharedLimit(title, cgroup), value), *outer]


def _pieces(disk: Disk) -> int:
    """Return into how many requests this device splits the largest request of a guest."""
    if _is_volume(disk) or not hung_storage.answers(disk.number):
        return 1
    largest = int(disks.attribute(disk.name, "queue/max_sectors_kb") or 0)
    return -(-LARGEST_REQUEST_KIB // largest) if largest else 1


def _is_volume(device: Disk) -> bool:
    """Return whether it is a mapped device that passes requests on without a queue of its own."""
    return device.name.startswith("dm-") and not kernel_files.exists(
        f"{disks.BLOCK}/{device.name}/mq"
    )


def _outer_limit(rates: dict[str, int], disk: Disk) -> dict[str, int]:
    """Round up, or the kernel would round down by more than the governor can make up for."""
    step, limits = io_max.iops_step(disk.number), io_max_fields(rates)
    for field in limits.keys() & IO_MAX["iops"]:
        _, limits[field] = io_max.iops_around(round_up(limits[field], io_max.IOPS_STEP), step)
    return limits


def escaping(bypasses: Sequence[Bypass]) -> str:
    """Return the reason of a finding for a limit that does not cover this storage."""
    titles = ", ".join(each.title for each in bypasses)
    return f"it applies to the guest's disks, but not to {titles}"


def _is_on(bypass: Bypass, beneath: Sequence[Disk]) -> bool:
    """Return whether the limit covers the storage: io.max counts all of the cgroup's I/O."""
    storage = disks.locate(bypass.path) if bypass.path else None
    return bool(storage and not storage.obstacle and set(storage.disks) <= set(beneath))


def of_group(storage: GuestStorage, policy: Policy) -> list[Requirement]:
    if not policy.group_limit:
        return []
    group, rates = policy.settings["group"], limit_rates.rates(policy.group_limit, None)
    joined = weights.slice_of(storage.guest, group)
    found = _setting("group.limit", group, joined, rates, storage)
    if storage.guest.process and not joined and found.state == ENFORCED:
        found = found.with_state(PENDING, weights.NOT_JOINED, ReasonCode.NEEDS_RESTART)
    return [found]


def of_domain(storage: GuestStorage, policy: Policy) -> list[Requirement]:
    guest, io, found = storage.guest, policy.settings.get("io", {}), []
    rates, unsized = sized(io.get("limit", {}), counted(guest.disks))
    if rates or io.get("limit") == {}:
        found.append(_setting("io.limit", guest.name, guest.scope, rates, storage))
    if unsized:
        wanted = spelling.limit(io["limit"]["per_gib"])
        found.append(Requirement("io.limit.per_gib", wanted, (), UNENFORCEABLE, unsized))
    if burst := io.get("burst"):
        why = "the kernel enforces this guest's io.limit, and does not support bursts"
        found.append(Requirement("io.burst", spelling.limit(burst), (), NOT_APPLICABLE, why))
    return found


def _setting(
    key: str, title: str, cgroup: str | None, rates: dict[str, int], storage: GuestStorage
) -> Requirement:
    setting, guest = Requirement(key, spelling.limit(rates)), storage.guest
    if not rates:
        return setting
    if not hierarchy.has_io():
        return setting.with_state(UNENFORCEABLE, NO_CONTROLLER)
    throttled = {d.name for d in guest.disks if any(cap.throttle for cap in storage.caps(d))}
    devices, missed = _devices(storage, throttled)
    obstacles = [image.obstacle or "" for image in missed if not image.depth]
    obstacles += filter(None, [storage.how_to_steer(i) for i in missed if not i.depth][:1])
    counts_requests = any("iops" in name for name in rates)
    # The governor does not count what bypasses the guest's disks, so that needs the exact bound.
    if counts_requests and not guest.bypasses and any(map(_is_volume, devices.counted)):
        pieces = {d.number: _pieces(d) for d in devices.physical if d not in devices.counted}
        devices = devices._replace(splitting={number: n for number, n in pieces.items() if n > 1})
    if cgroup:
        targets = targets_for(title, cgroup, rates, devices, guest.scope)
        # The service finds the disks that it counts in QEMU among those that it steers.
        targets = [*storage.steered().targets(), *targets] if throttled else targets
        setting = setting._replace(targets=targets)
    # A disk on a block device keeps its outer limit while the service is not running.
    unbounded = [i for i in storage.images if i.disk.name in throttled and not _own_device(i)]
    if any(not image.depth for image in unbounded) and not governor_status.is_governed():
        obstacles.append(NOT_STEERED)
    if guest.process and not guest.scope:
        obstacles.append(NO_SCOPE)
    if escapes := [each for each in guest.bypasses if not _is_on(each, devices.physical)]:
        obstacles.append(escaping(escapes))
    if obstacles:
        return setting.with_state(UNENFORCEABLE, "; ".join(obstacles))
    if not storage.images:
        return setting.with_state(NOT_APPLICABLE, "the guest has no disk")
    # As with weights, a backing image that many guests read must not refuse their starts.
    caveats = [f"reads from {i.title} are not limited: {i.obstacle}" for i in missed]
    if cached := [d.name for d in counted(guest.disks) if not (d.direct or d.name in throttled)]:
        caveats.append(f"for {', '.join(cached)} it counts what leaves the host's page cache")
        caveats += [CACHED_WRITES] if any(map(may_escape, storage.images)) else []
    if counts_requests:
        allowed = devices.splitting if governor_status.is_governed() else {}
        caveats += [
            f"{device.name} splits large requests, and each of the pieces counts"
            for device in dict.fromkeys([*devices.counted, *devices.physical])
            if device.number not in allowed and _pieces(device) > 1
        ]
    return qualified(setting._replace(reason="; ".join(dict.fromkeys(caveats))), rates)


def _devices(storage: GuestStorage, throttled: set[str]) -> tuple[Devices, list[Image]]:
    """Return the devices beneath all the guest's images, and the images that a limit misses.

    The service counts the disks in `throttled` in QEMU, so they are not counted on a device too.
    """
    physical: list[Disk] = []
    stacks: dict[Disk, tuple[Disk, ...]] = {}
    bounded, missed = [], []
    for image in storage.images:
        beneath = image.storage.disks if image.storage and not image.obstacle else ()
        physical += beneath
        if device := _own_device(image):
            bounded += [] if beneath else [device]
            if image.disk.name not in throttled:
                stacks[device] = beneath
        elif image.disk.name not in throttled and not _awaits_device(image):
            missed.append(image)
    # A request is counted on every device that it passes.
    if any(top in under for top in stacks for at, under in stacks.items() if at != top):
        stacks = {disk: () for top, under in stacks.items() for disk in under or (top,)}
    return Devices([*dict.fromkeys(physical)], [*stacks], bounded), missed


def _own_device(image: Image) -> Disk | None:
    """Return the first block device that the image's requests reach. io.max needs no queue."""
    storage = image.storage
    if image.disk.passthrough:
        return None
    if storage and storage.device:
        # A btrfs with parity has only its members, which it writes from its own threads.
        is_suspect = storage.obstacle and storage.kind == "file"
        mount = mounts.mount_of(image.layer.path or "") if is_suspect else None
        if not mount or len(disks.btrfs_members(mount)) < 2:
            return storage.device
    return image.steering.cap.device if image.steering else None


def _awaits_device(image: Image) -> bool:
    return bool(image.steering and image.steering.cap == Cap())


def qualified(setting: Requirement, rates: dict[str, int]) -> Requirement:
    """Add to the requirement how the kernel's limit differs from these rates."""
    if min(rates.values()) < io_max.LOWEST_LIMIT:
        return setting.with_state(UNENFORCEABLE, TOO_LOW)
    caveats = [] if governor_status.is_governed() else [UNGOVERNED]
    caveats += [AS_BANDWIDTH] if "request_size" in rates else []
    return setting._replace(reason="; ".join(filter(None, [*caveats, setting.reason])))
