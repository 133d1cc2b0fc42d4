"""Decides which of a domain's devices can be given an iothread."""

from __future__ import annotations

import re
from xml.etree.ElementTree import Element

from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child

VIRTIO_SCSI = ("virtio-scsi", "virtio-transitional", "virtio-non-transitional")
DISKS_PER_CONTROLLER = 7
NO_IOEVENTFD = r"ioeventfd(,value)?=(off|no|false|n)\b"
THREAD_NAME = r'\bid(?:=|"\s*:\s*")iothread([1-9][0-9]{0,8})(?:[,"]|$)'


def of_disk(definition: Definition, name: str) -> str | None:
    """Return the slot that gives this disk its iothread: its own, or its SCSI controller's."""
    disk = definition.disks[name]
    bus = definition.bus(name)
    if bus == "virtio" and disk.get("type") != "vhostuser" and _is_capable(definition, disk):
        return f"disk/{name}/iothread"
    if bus != "scsi":
        return None
    position = 0
    for letter in name[2:].rstrip("0123456789"):
        position = position * 26 + ord(letter) - ord("a") + 1
    address = child(disk, "address")
    by_name = str((position - 1) // DISKS_PER_CONTROLLER)
    index = by_name if address is None else address.get("controller", "0")
    return of_controller(definition, index)


def of_controller(definition: Definition, index: str) -> str | None:
    controller = definition.scsi.get(index)
    if controller is None or controller.get("model") not in VIRTIO_SCSI:
        return None
    return f"scsi/{index}/iothread" if _is_capable(definition, controller) else None


def on_command_line(definition: Definition) -> set[int]:
    """Return the iothread ids that <qemu:commandline> uses. QEMU refuses a duplicate id."""
    return {
        int(found)
        for argument in _arguments(definition)
        for found in re.findall(THREAD_NAME, argument)
    }


def _arguments(definition: Definition) -> list[str]:
    sections = (element for element in definition.root if element.tag.endswith(":commandline"))
    return [argument.get("value", "") for section in sections for argument in section]


def _is_capable(definition: Definition, device: Element) -> bool:
    on_capable_bus = attribute(device, "address", "type") in (None, "pci", "ccw")
    return on_capable_bus and _has_ioeventfd(definition, device)


def _has_ioeventfd(definition: Definition, device: Element) -> bool:
    """libvirt accepts an iothread on a device without ioeventfd, but QEMU then fails to start."""
    if attribute(device, "driver", "ioeventfd") == "off":
        return False
    # Such an argument can affect any device, so no device is given an iothread.
    if any(re.search(NO_IOEVENTFD, argument) for argument in _arguments(definition)):
        return False
    alias = attribute(device, "alias", "name")
    for section in definition.root:
        if section.tag.endswith(":override"):
            entries = (entry for entry in section if entry.get("alias") == alias)
            own = (element for entry in entries for element in entry.iter())
            if any(
                (element.get("name"), element.get("value")) == ("ioeventfd", "false")
                for element in own
            ):
                return False
    return True
