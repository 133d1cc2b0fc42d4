"""Translates a policy's limits and bursts into <iotune> elements.

Each disk gets its own limit, or all the disks share one throttle group that enforces `io.limit`.
"""

from __future__ import annotations

from vm_iopolicy.engine.findings import ENFORCED, UNENFORCEABLE
from vm_iopolicy.engine.guest import GuestDisk
from vm_iopolicy.engine.settings import shared_limits
from vm_iopolicy.hypervisors.libvirt import guest_description, non_disk_storage
from vm_iopolicy.hypervisors.libvirt.settings import iotune
from vm_iopolicy.hypervisors.libvirt.settings.burst_length import QemuBurst, common_seconds
from vm_iopolicy.hypervisors.libvirt.settings.iotune import (
    IOTUNE,
    REQUEST_SIZE,
    Iotune,
    bursts_in,
    rates_in,
)
from vm_iopolicy.hypervisors.libvirt.settings.slot_requirements import (
    SlotRequirement,
    XmlRequirements,
)
from vm_iopolicy.hypervisors.libvirt.xml import originals
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, number
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child
from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import limit_rates
from vm_iopolicy.util.knob import Value
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import DiskSettings, Io

GROUP = "vm-iopolicy"
KINDS_OUTSIDE_QEMU = ("vhostuser", "vhostvdpa")
NOT_SERVED_BY_QEMU = "another process serves this disk, not QEMU"
MERGED_WITH_IO_LIMIT = "in one throttle with io.limit; the lower of the two holds"
MERGED_WITH_OWN_LIMIT = "in one throttle with the disk's own limit; the lower of the two holds"
FOR_EACH_DISK = "while a job is open, it applies to each disk separately, and leaves the job out"
# A finding mentions a burst that QEMU's rounding makes this many times longer than was asked.
NOTICEABLY_LONGER = 1.1


def require_limits(base: Definition, policy: Policy, required: XmlRequirements) -> None:
    disks, throttle = guest_description.disks_of(base), _shared_throttle(base, policy)
    slots = _separate_throttles(base, policy) if throttle is None else {}
    members = shared_limits.counted(disks) if slots or throttle is not None else []
    if throttle is not None:
        shared = throttle | {"group_name": GROUP} if throttle else None
        slots = {f"disk/{disk.name}/iotune": shared for disk in members}
    for disk in disks:
        settings = policy.disk(disk.name, disk.removable)
        if "limit" in settings and disk not in members:
            _require_own_limit(base, disk, settings, required)
        elif settings.get("limit"):
            place, slot = f"disks.{disk.name}", f"disk/{disk.name}/iotune"
            own = _iotune(place, settings, [disk], required)
            required.settings += _limit_and_burst(
                place, settings, own, {slot: slots[slot]}, MERGED_WITH_IO_LIMIT
            )
    if members:
        io = policy.settings["io"]
        io_limit = _iotune("io", io, members, required)
        note = "" if io_limit == throttle else MERGED_WITH_OWN_LIMIT
        note = FOR_EACH_DISK if throttle is None else note
        found = _limit_and_burst("io", io, io_limit, slots, note)
        if io_limit and (escapes := non_disk_storage.of(base)):
            found[0] = found[0]._replace(
                state=UNENFORCEABLE, reason=shared_limits.escaping(escapes)
            )
        required.settings += found
    elif (io := policy.settings.get("io", {})).get("limit") and io.get("burst"):
        if causes := _why_not_shared(base, policy):
            required.warnings.append(
                f"io.burst has no effect, because the kernel has to enforce io.limit: {causes}"
            )


def qemu_enforces_io_limit(definition: Definition, policy: Policy) -> bool:
    """If this is false, the host's kernel has to enforce `io.limit`."""
    is_shared = _shared_throttle(definition, policy) is not None
    return is_shared or bool(_separate_throttles(definition, policy))


def _separate_throttles(definition: Definition, policy: Policy) -> dict[str, Value]:
    """During a job, return a throttle for each disk that has both its own limit and `io.limit`.

    The kernel would count the job's requests against the guest's limit, and QEMU does not. The
    result is empty if there is no job, or if QEMU cannot do this.
    """
    disks = shared_limits.counted(guest_description.disks_of(definition))
    if not (definition.has_jobs and policy.settings.get("io", {}).get("limit")):
        return {}
    io_limit = _iotune("io", policy.settings["io"], disks, XmlRequirements())
    slots: dict[str, Value] = {}
    for disk in disks:
        own = _own_limit(definition, policy, disk)
        merged = iotune.both(io_limit, own)
        if not merged or "group_name" in own or throttle_obstacle(definition, disk):
            return {}
        slots[f"disk/{disk.name}/iotune"] = merged
    return slots


def _shared_throttle(definition: Definition, policy: Policy) -> Iotune | None:
    """Return one throttle that enforces `io.limit` and the disks' own limits, if that is possible.

    In QEMU a disk has only one throttle: its own, or that of a group. A guest with one disk can
    have both limits in that throttle. Several disks can share `io.limit` only if that also keeps
    each of them within its own limit, if necessary with a slower burst.
    """
    if not policy.settings.get("io", {}).get("limit"):
        return None
    disks = shared_limits.counted(guest_description.disks_of(definition))
    if not disks or any(throttle_obstacle(definition, disk) for disk in disks):
        return None
    io_limit = _iotune("io", policy.settings["io"], disks, XmlRequirements())
    own = [_own_limit(definition, policy, disk) for disk in disks]
    if not any(own):
        return io_limit
    groups = [limit["group_name"] for limit in own if "group_name" in limit]
    if not io_limit or len(set(groups)) < len(groups):
        return None
    for shared in (io_limit, iotune.with_bursts_within(io_limit, own)):
        if len(disks) == 1 and (merged := iotune.both(shared, own[0])):
            return merged
        if all(iotune.implies(shared, limit) for limit in own):
            return shared
    return None


def _why_not_shared(definition: Definition, policy: Policy) -> str:
    """Return what keeps the disks from sharing one throttle."""
    disks = shared_limits.counted(guest_description.disks_of(definition))
    causes = [
        f"{disk.name}: {why}" for disk in disks if (why := throttle_obstacle(definition, disk))
    ]
    if limited := ", ".join(disk.name for disk in disks if _own_limit(definition, policy, disk)):
        causes.append(
            f"QEMU cannot combine it with the limit of {limited}; "
            "set limit: {} there to keep the burst"
        )
    return "; ".join(causes)


def _own_limit(definition: Definition, policy: Policy, disk: GuestDisk) -> Iotune:
    """Return the disk's limit apart from `io.limit`: the policy's, or else the administrator's."""
    settings = policy.disk(disk.name, False)
    if "limit" in settings:
        iotune = _iotune("", settings, [disk], XmlRequirements())
        if _written_keys(settings, iotune):
            return iotune
    slot = f"disk/{disk.name}/iotune"
    found, entry = definition.get(slot), originals.read(definition).get(slot)
    theirs = (
        entry.original if entry and (found == entry.written or is_in_our_group(found)) else found
    )
    return {} if is_in_our_group(theirs) else theirs or {}


def is_in_our_group(iotune: Value) -> bool:
    """Return whether this <iotune> belongs to the throttle group that we made for `io.limit`."""
    return bool(iotune and iotune.get("group_name") == GROUP)


def edited(original: Value, written: Value, found: Value) -> Value:
    """Apply to the original <iotune> the edits that turned `written` into `found`.

    The fields for requests are taken together, and so are those for bytes, because libvirt refuses
    most mixtures within either set.
    """

    def part(iotune: Value, unit: str) -> dict[str, str]:
        return {field: n for field, n in (iotune or {}).items() if f"_{unit}_" in field}

    if not found or "group_name" in (original or {}) | found:
        return found
    own: dict[str, str] = {}
    for unit in ("iops", "bytes"):
        is_untouched = part(found, unit) == part(written, unit) != {}
        own |= part(original if is_untouched else found, unit)
    return own or None


def format_limit(iotune: dict[str, str] | None, burst: bool) -> str:
    """Format the limit or the burst of an <iotune> in the policy's words."""
    fields = iotune or {}
    found = rates_in(fields, "_max" if burst else "")
    if found and burst:
        bursts = bursts_in(fields).values()
        found["for"] = common_seconds(bursts) or max(each.seconds for each in bursts)
    elif found and (size := number(fields.get(REQUEST_SIZE))):
        found["request_size"] = size
    return spelling.limit(found)


def _require_own_limit(
    base: Definition, disk: GuestDisk, settings: DiskSettings, required: XmlRequirements
) -> None:
    """Add the requirements for a disk that has a throttle of its own."""
    slot = f"disk/{disk.name}/iotune"
    iotune = _iotune(f"disks.{disk.name}", settings, [disk], required)
    before = base.get(slot) or {}
    # QEMU refuses a request size without a limit on requests.
    if REQUEST_SIZE in before and any("iops" in field for field in iotune):
        iotune.setdefault(REQUEST_SIZE, before[REQUEST_SIZE])
    group = before.get("group_name")
    if iotune and group:
        iotune["group_name"] = group
    obstacle = throttle_obstacle(base, disk)
    if not obstacle and base.throttle_group(disk.name):
        obstacle = f"the disk shares the throttle group {group} with others"
    for setting in _limit_and_burst(f"disks.{disk.name}", settings, iotune, {slot: iotune or None}):
        if obstacle:
            required.leave_out(setting.key, setting.wanted, UNENFORCEABLE, obstacle)
        else:
            required.settings.append(setting)


def _limit_and_burst(
    place: str, settings: DiskSettings | Io, iotune: Iotune, slots: dict[str, Value], note: str = ""
) -> list[SlotRequirement]:
    """Return the requirements for a limit, and for its burst if it has one.

    `iotune` is what these two keys ask for, before it is combined with other limits.
    """
    found = []
    for name in _written_keys(settings, iotune):
        wanted, reason = format_limit(iotune, burst=False), note
        if name == "burst":
            seconds = settings["burst"]["for"]
            wanted = spelling.limit(rates_in(iotune, "_max") | {"for": seconds})
            longest = max(each.seconds for each in bursts_in(iotune).values())
            if longest > NOTICEABLY_LONGER * seconds:
                reason = note or f"QEMU's nearest length lets it last for {longest}s"
        follows_size = "per_gib" in settings["limit"]
        found.append(
            SlotRequirement(f"{place}.{name}", wanted, slots, ENFORCED, reason, follows_size)
        )
    return found


def _written_keys(settings: DiskSettings | Io, iotune: dict[str, str]) -> list[str]:
    """Return which of `limit` and `burst` are written.

    If the disk's size is unknown, a limit may have no rate left. The disk then keeps what it has.
    """
    if settings["limit"].get("per_gib") and not iotune:
        return []
    return ["limit", "burst"] if any(field.endswith("_max") for field in iotune) else ["limit"]


def _iotune(
    place: str, settings: DiskSettings | Io, disks: list[GuestDisk], required: XmlRequirements
) -> dict[str, str]:
    """Return the <iotune> fields for the limit and the burst in `settings`."""
    limit = settings["limit"]
    rates, unsized = shared_limits.sized(limit, disks)
    if unsized:
        wanted = spelling.limit(limit["per_gib"])
        required.leave_out(f"{place}.limit.per_gib", wanted, UNENFORCEABLE, unsized)
    burst = limit_rates.burst_above(settings.get("burst", {}), limit, rates)
    iotune = {field: str(rates[key]) for key, field in IOTUNE.items() if key in rates}
    for key, field in IOTUNE.items():
        if key in burst:
            length = QemuBurst.lasting(rates.get(key, 0), burst[key], burst["for"]).length
            iotune |= {f"{field}_max": str(burst[key]), f"{field}_max_length": str(length)}
    if "request_size" in rates:
        iotune[REQUEST_SIZE] = str(rates["request_size"])
    return iotune


def throttle_obstacle(base: Definition, disk: GuestDisk) -> str | None:
    """Return why QEMU cannot limit this disk, or None if it can."""
    element = base.disks[disk.name]
    if disk.kind in KINDS_OUTSIDE_QEMU:
        return NOT_SERVED_BY_QEMU
    if attribute(element, "target", "bus") == "sd":
        return "QEMU cannot limit an SD card"
    if disk.passthrough:
        return "a LUN's SCSI commands pass by QEMU's limits"
    if child(element, "throttlefilters") is not None:
        return "the disk has <throttlefilters>, which exclude a limit of its own"
    return None
