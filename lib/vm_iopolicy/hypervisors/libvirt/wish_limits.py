"""Limits, as <iotune>: each disk's own, or one throttle group for them all."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vm_iopolicy.engine import totals
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.engine.guest import GuestDisk
from vm_iopolicy.hypervisors.libvirt import describe, originals
from vm_iopolicy.hypervisors.libvirt.definition import Definition, number
from vm_iopolicy.hypervisors.libvirt.wishes import Wishes
from vm_iopolicy.hypervisors.libvirt.xmltree import attribute, child
from vm_iopolicy.knob import Value
from vm_iopolicy.policy import spelling, tiers

if TYPE_CHECKING:
    from vm_iopolicy.policy.resolved import Policy
    from vm_iopolicy.policy.settings import DiskSettings, Io

IOTUNE = {
    "bandwidth": "total_bytes_sec",
    "read_bandwidth": "read_bytes_sec",
    "write_bandwidth": "write_bytes_sec",
    "iops": "total_iops_sec",
    "read_iops": "read_iops_sec",
    "write_iops": "write_iops_sec",
}
REQUEST_SIZE = "size_iops_sec"
GROUP = "vm-iopolicy"
PAST_QEMU = ("vhostuser", "vhostvdpa")
NOT_SERVED_BY_QEMU = "another process serves this disk, not QEMU"


def wish_limits(base: Definition, policy: Policy, wishes: Wishes) -> None:
    disks = describe.disks_of(base)
    together = totals.counted(disks) if holds_total(base, policy) else []
    for disk in disks:
        settings = policy.disk(disk.name, disk.removable)
        if "limit" in settings and disk not in together:
            _own(base, disk, settings, wishes)
    if together:
        io = policy.settings["io"]
        iotune = _iotune("io", io, together, wishes)
        shared = iotune | {"group_name": GROUP} if iotune else None
        for name in _named(io, iotune):
            slots = {f"disk/{disk.name}/iotune": shared for disk in together}
            wanted = spell_limit(iotune, name == "burst")
            wishes.limit(f"io.{name}", wanted, slots, "per_gib" in io["limit"])


def holds_total(definition: Definition, policy: Policy) -> bool:
    """Whether QEMU can hold `io.limit`. A disk has one throttle, its own or a common one."""
    if not policy.settings.get("io", {}).get("limit"):
        return False
    recorded, disks = originals.read(definition), totals.counted(describe.disks_of(definition))
    for disk in disks:
        slot, settings = f"disk/{disk.name}/iotune", policy.disk(disk.name, False)
        found = definition.get(slot)
        is_ours = slot in recorded and (found == recorded[slot].written or is_common(found))
        theirs: Value = recorded[slot].original if is_ours else found
        if _obstacle(definition, disk) or settings.get("limit", theirs and not is_common(theirs)):
            return False
    return bool(disks)


def is_common(iotune: Value) -> bool:
    return bool(iotune and iotune.get("group_name") == GROUP)


def edited(original: Value, written: Value, found: Value) -> Value:
    """The original <iotune>, with the edits that have made `found` of what we wrote.

    Requests and bytes each go as a whole, since libvirt refuses most mixtures within them.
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


def rates_in(iotune: dict[str, str], form: str = "") -> dict[str, int]:
    """By the policy's keys. `form` is _max for the bursts, and _max_length for their seconds."""
    return {key: n for key, field in IOTUNE.items() if (n := number(iotune.get(field + form)))}


def spell_limit(iotune: dict[str, str] | None, burst: bool) -> str:
    """An <iotune> in the policy's words."""
    fields = iotune or {}
    found = rates_in(fields, "_max" if burst else "")
    if found and burst:
        lengths = rates_in(fields, "_max_length")
        found["for"] = max(lengths.get(key, 1) for key in found)
    elif found and (size := number(fields.get(REQUEST_SIZE))):
        found["request_size"] = size
    return spelling.limit(found)


def _own(base: Definition, disk: GuestDisk, settings: DiskSettings, wishes: Wishes) -> None:
    slot = f"disk/{disk.name}/iotune"
    iotune = _iotune(f"disks.{disk.name}", settings, [disk], wishes)
    before = base.get(slot) or {}
    # QEMU refuses a request size without a limit on requests.
    if REQUEST_SIZE in before and any("iops" in field for field in iotune):
        iotune.setdefault(REQUEST_SIZE, before[REQUEST_SIZE])
    group = before.get("group_name")
    if iotune and group:
        iotune["group_name"] = group
    obstacle = _obstacle(base, disk)
    if not obstacle and base.throttle_group(disk.name):
        obstacle = f"the disk shares the throttle group {group} with others"
    for name in _named(settings, iotune):
        key, wanted = f"disks.{disk.name}.{name}", spell_limit(iotune, name == "burst")
        if obstacle:
            wishes.forgo(key, wanted, UNENFORCEABLE, obstacle)
        else:
            wishes.limit(key, wanted, {slot: iotune or None}, "per_gib" in settings["limit"])


def _named(settings: DiskSettings | Io, iotune: dict[str, str]) -> list[str]:
    """Where no rate is left of a limit, the disk keeps what it has."""
    if settings["limit"].get("per_gib") and not iotune:
        return []
    return ["limit", "burst"] if any(field.endswith("_max") for field in iotune) else ["limit"]


def _iotune(
    place: str, settings: DiskSettings | Io, disks: list[GuestDisk], wishes: Wishes
) -> dict[str, str]:
    limit = settings["limit"]
    rates, unsized = totals.sized(limit, disks)
    if unsized:
        wanted = spelling.limit(limit["per_gib"])
        wishes.forgo(f"{place}.limit.per_gib", wanted, UNENFORCEABLE, unsized)
    burst = tiers.burst_above(settings.get("burst", {}), limit, rates)
    iotune = {field: str(rates[key]) for key, field in IOTUNE.items() if key in rates}
    for key, field in IOTUNE.items():
        if key in burst:
            iotune |= {f"{field}_max": str(burst[key]), f"{field}_max_length": str(burst["for"])}
    if "request_size" in rates:
        iotune[REQUEST_SIZE] = str(rates["request_size"])
    return iotune


def _obstacle(base: Definition, disk: GuestDisk) -> str | None:
    element = base.disks[disk.name]
    if disk.kind in PAST_QEMU:
        return NOT_SERVED_BY_QEMU
    if attribute(element, "target", "bus") == "sd":
        return "QEMU cannot limit an SD card"
    if disk.passthrough:
        return "a LUN's SCSI commands pass by QEMU's limits"
    if child(element, "throttlefilters") is not None:
        return "the disk has <throttlefilters>, which exclude a limit of its own"
    return None
