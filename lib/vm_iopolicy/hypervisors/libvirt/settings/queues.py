"""Translates a disk's `queues` into slots of the XML: their number, and their iothreads.

A virtio-blk disk has queues of its own. A SCSI disk uses those of its controller.
"""

from __future__ import annotations

from contextlib import suppress

from vm_iopolicy.engine.findings import ENFORCED, NOT_APPLICABLE
from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.settings.slot_requirements import XmlRequirements
from vm_iopolicy.hypervisors.libvirt.xml import iothread_devices
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, number
from vm_iopolicy.hypervisors.libvirt.xml.tree import child, text
from vm_iopolicy.util import cpulist
from vm_iopolicy.util.knob import Value
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy

# libvirt lists here what it and each QEMU can do together. A hook must not ask libvirt itself.
CAPABILITIES = "/var/cache/libvirt/qemu/capabilities"
FLAGS = {"disk": "virtio-blk.iothread-mapping", "scsi": "virtio-scsi.iothread-mapping"}


def require_queues(
    base: Definition, policy: Policy, threads: list[int], required: XmlRequirements
) -> None:
    """`threads` are the iothreads that the guest will have."""
    asked = {
        disk.name: settings["queues"]
        for disk in guest_description.disks_of(base)
        if "queues" in (settings := policy.disk(disk.name, disk.removable))
    }
    devices = {
        name: (iothread_devices.of_disk(base, name) or "").rpartition("/")[0] for name in asked
    }
    for name, device in devices.items():
        key, wanted = f"disks.{name}.queues", str(asked[name])
        if not device:
            required.leave_out(key, wanted, NOT_APPLICABLE, "it needs virtio, with ioeventfd")
            continue
        numbers = (asked[other] for other in asked if devices[other] == device)
        count = max((each for each in numbers if isinstance(each, int)), default=0)
        slots: dict[str, Value] = {f"{device}/queues": str(count)} if count else {}
        notes = [f"its controller has {count}"] if count and wanted != str(count) else []
        count = count or number(base.get(f"{device}/queues")) or _vcpus(base)
        if min(count, len(threads)) > 1 and not base.get(f"{device}/iothreads"):
            if _can_spread(device.partition("/")[0]):
                spread = cpulist.to_text(threads[:count])
                slots |= {f"{device}/iothreads": spread, f"{device}/iothread": None}
                _release(f"{device}/iothread", required)
                notes.append(f"spread over the iothreads {spread}")
            else:
                notes.append("this QEMU or libvirt keeps all of them on one iothread")
        if slots:
            required.require(key, wanted, slots, "; ".join(notes))
        else:
            required.leave_out(key, wanted, ENFORCED, "; ".join(notes))


def _release(slot: str, required: XmlRequirements) -> None:
    """libvirt refuses a device that has both one iothread and several."""
    for setting in required.settings:
        if setting.key == "iothreads.count":
            setting.slots.pop(slot, None)


def _vcpus(definition: Definition) -> int:
    return number(text(child(definition.root, "vcpu")), 1)


def _can_spread(kind: str) -> bool:
    flag = f"<flag name='{FLAGS[kind]}'/>"
    with suppress(OSError):
        files = kernel_files.entries(CAPABILITIES)
        return any(flag in kernel_files.read(f"{CAPABILITIES}/{name}") for name in files)
    return False
