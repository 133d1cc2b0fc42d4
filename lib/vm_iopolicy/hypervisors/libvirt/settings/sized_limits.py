"""Keeps a limit that follows the size of a network disk while that size is not known.

Only a running QEMU knows the size, and a hook must not ask libvirt. Without this, every shutdown,
restore and migration would put the limit back to its ceiling.
"""

from __future__ import annotations

from vm_iopolicy.engine.findings import PENDING, ReasonCode
from vm_iopolicy.engine.guest import GuestDisk
from vm_iopolicy.engine.settings import shared_limits
from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.settings import iotune, limits
from vm_iopolicy.hypervisors.libvirt.settings.slot_requirements import XmlRequirements
from vm_iopolicy.hypervisors.libvirt.xml import originals
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.util.knob import Value

NOT_KNOWN_YET = (
    "a network disk's size is known only while the guest runs and has no job, such as a backup; "
    "until then the disk keeps its last limit, or has the ceiling"
)


def keep(current: Definition, required: XmlRequirements) -> None:
    """Make each `per_gib` that waits for a size pending, and keep the limit that we last wrote."""
    disks = guest_description.disks_of(current)
    covered = {f"disks.{disk.name}.limit.per_gib": [disk] for disk in disks}
    covered["io.limit.per_gib"] = shared_limits.counted(disks)
    for position, setting in enumerate(required.settings):
        if any(disk.is_remote and not disk.size for disk in covered.get(setting.key, ())):
            is_shared = setting.key == "io.limit.per_gib"
            kept = _written(current, covered[setting.key], required.slots(), is_shared)
            for other in required.settings:
                other.slots.update({slot: kept[slot] for slot in other.slots.keys() & kept.keys()})
            required.settings[position] = setting._replace(
                slots=kept,
                state=PENDING,
                reason=NOT_KNOWN_YET,
                follows_size=True,
                code=ReasonCode.NOT_RUNNING,
            )


def _written(
    current: Definition, disks: list[GuestDisk], ceilings: dict[str, Value], is_shared: bool
) -> dict[str, Value]:
    """Return the disks' limits if all of them are ours and within the ceiling, or else none."""
    entries, found = originals.read(current), {}
    for slot in (f"disk/{disk.name}/iotune" for disk in disks):
        value, ceiling = current.get(slot), ceilings.get(slot) or {}
        if not (value and slot in entries and entries[slot].written == value):
            return {}
        needs_group = is_shared or limits.is_in_our_group(ceiling)
        # A small disk has a burst that the ceiling lacks, so only the sustained rates are compared.
        rates = {field: n for field, n in value.items() if "_max" not in field}
        if limits.is_in_our_group(value) != needs_group or not iotune.implies(rates, ceiling):
            return {}
        found[slot] = value
    return found
