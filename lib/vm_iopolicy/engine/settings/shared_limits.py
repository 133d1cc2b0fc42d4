"""Works out what a limit requires when the kernel enforces it for several disks or guests.

io.max applies to one device and one direction at a time. So each physical disk gets the whole limit
in each direction, as an outer limit that is always in force. Within that, the governor divides the
limit among the disks, directions and guests.
"""

from __future__ import annotations

from collections.abc import Sequence

from vm_iopolicy.engine.findings import ENFORCED, NOT_APPLICABLE, PENDING, UNENFORCEABLE, ReasonCode
from vm_iopolicy.engine.guest import Bypass, Guest, GuestDisk
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.settings import weights
from vm_iopolicy.engine.settings.disk_controllers import physical_disks
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.host.block import disks, sizes
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import limit_rates
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.light_typing import TYPE_CHECKING
from vm_iopolicy.util.units import round_up

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.settings import Limit

IO_MAX = {
    "iops": ("riops", "wiops"),
    "read_iops": ("riops",),
    "write_iops": ("wiops",),
    "bandwidth": ("rbps", "wbps"),
    "read_bandwidth": ("rbps",),
    "write_bandwidth": ("wbps",),
}
NO_CONTROLLER = "this kernel has no io controller, or cgroup v2 is not in use"
TOO_LOW = f"the kernel's lowest limit is {hierarchy.LOWEST_LIMIT}"
AS_BANDWIDTH = "large requests are limited by their bandwidth"
UNGOVERNED = (
    "while vm-iopolicy.service is not running, it applies to each disk and direction separately"
)


def sized(limit: Limit, of: Sequence[GuestDisk]) -> tuple[dict[str, int], str | None]:
    """Return the limit's rates for these disks together, and why rates per GiB are missing."""
    if not limit.get("per_gib"):
        return limit_rates.rates(limit, None), None
    found = {disk.name: sizes.of(disk.path, disk.format) for disk in of}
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


def io_max(rates: dict[str, int]) -> dict[str, int]:
    """Return the fields of io.max for these rates."""
    found: dict[str, int] = {}
    for key, value in for_kernel(rates).items():
        for field in IO_MAX[key]:
            found[field] = max(hierarchy.LOWEST_LIMIT, min(value, found.get(field, value)))
    return found


def limit_target(cgroup: str, device: Disk, limits: dict[str, int]) -> Target:
    kept = {key: n for key, n in limits.items() if "bps" in key or n < hierarchy.UNLIMITED_IOPS}
    return Target(hierarchy.IoMax(cgroup, device.name, device.number, device.sequence), kept)


def targets_for(
    title: str,
    cgroup: str,
    rates: dict[str, int],
    beneath: Sequence[Disk],
    member: Guest | None = None,
) -> list[Target]:
    """Return the shared limit for the governor, and the outer limit on each physical disk."""
    paths = [disk.data.path for disk in counted(member.disks) if disk.data.path] if member else []
    stacks = {each.device: each.disks for each in map(disks.locate, paths) if each.device}
    # A request is counted on every device that it passes.
    is_nested = any(top in under for top in stacks for at, under in stacks.items() if at != top)
    value: qos_targets.SharedLimitValue = {
        "limit": for_kernel(rates),
        "member": member.scope if member else None,
        "devices": sorted(disk.number for disk in (beneath if is_nested else stacks)),
        "disks": [disk.number for disk in beneath],
    }
    outer = [limit_target(cgroup, disk, _outer_limit(rates, disk)) for disk in beneath]
    return [Target(qos_targets.SharedLimit(title, cgroup), value), *outer]


def _outer_limit(rates: dict[str, int], disk: Disk) -> dict[str, int]:
    """Round up, or the kernel would round down by more than the governor can make up for."""
    step, limits = hierarchy.iops_step(disk.number), io_max(rates)
    for field in limits.keys() & IO_MAX["iops"]:
        _, limits[field] = hierarchy.iops_around(round_up(limits[field], hierarchy.IOPS_STEP), step)
    return limits


def escaping(bypasses: Sequence[Bypass]) -> str:
    """Return the reason of a finding for a limit that does not cover this storage."""
    titles = ", ".join(each.title for each in bypasses)
    return f"it applies to the guest's disks, but not to {titles}"


def _is_on(bypass: Bypass, beneath: Sequence[Disk]) -> bool:
    """Return whether the limit covers the storage: io.max counts all of the cgroup's I/O."""
    storage = disks.locate(bypass.path) if bypass.path else None
    return bool(storage and not storage.obstacle and set(storage.disks) <= set(beneath))


def of_group(guest: Guest, policy: Policy) -> list[Requirement]:
    if not policy.group_limit:
        return []
    group, rates = policy.settings["group"], limit_rates.rates(policy.group_limit, None)
    joined = weights.slice_of(guest, group)
    found = _setting("group.limit", group, joined, rates, guest)
    if guest.process and not joined and found.state == ENFORCED:
        found = found.with_state(PENDING, weights.NOT_JOINED, ReasonCode.NEEDS_RESTART)
    return [found]


def of_domain(guest: Guest, policy: Policy) -> list[Requirement]:
    io, found = policy.settings.get("io", {}), []
    rates, unsized = sized(io.get("limit", {}), counted(guest.disks))
    if rates or io.get("limit") == {}:
        found.append(_setting("io.limit", guest.name, guest.scope, rates, guest))
    if unsized:
        wanted = spelling.limit(io["limit"]["per_gib"])
        found.append(Requirement("io.limit.per_gib", wanted, (), UNENFORCEABLE, unsized))
    if burst := io.get("burst"):
        why = "the kernel enforces this guest's io.limit, and does not support bursts"
        found.append(Requirement("io.burst", spelling.limit(burst), (), NOT_APPLICABLE, why))
    return found


def _setting(
    key: str, title: str, cgroup: str | None, rates: dict[str, int], guest: Guest
) -> Requirement:
    setting = Requirement(key, spelling.limit(rates))
    if not rates:
        return setting
    if not hierarchy.has_io():
        return setting.with_state(UNENFORCEABLE, NO_CONTROLLER)
    beneath, obstacles = physical_disks(guest)
    if cgroup:
        setting = setting._replace(targets=targets_for(title, cgroup, rates, beneath, guest))
    if guest.process and not guest.scope:
        obstacles.append(weights.NO_SCOPE)
    if escapes := [each for each in guest.bypasses if not _is_on(each, beneath)]:
        obstacles.append(escaping(escapes))
    if obstacles:
        return setting.with_state(UNENFORCEABLE, "; ".join(obstacles))
    if not beneath:
        return setting.with_state(NOT_APPLICABLE, "the guest has no disk")
    if cached := [disk.name for disk in counted(guest.disks) if not disk.direct]:
        why = f"for {', '.join(cached)} it counts what leaves the host's page cache"
        setting = setting._replace(reason=why)
    return qualified(setting, rates)


def qualified(setting: Requirement, rates: dict[str, int]) -> Requirement:
    """Add to the requirement how the kernel's limit differs from these rates."""
    if min(rates.values()) < hierarchy.LOWEST_LIMIT:
        return setting.with_state(UNENFORCEABLE, TOO_LOW)
    caveats = [] if qos_targets.is_governed() else [UNGOVERNED]
    caveats += [AS_BANDWIDTH] if "request_size" in rates else []
    return setting._replace(reason="; ".join(filter(None, [*caveats, setting.reason])))
