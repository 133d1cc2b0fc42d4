"""Finds a domain's storage that is not a <disk>, and that an <iotune> therefore cannot limit."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

from vm_iopolicy.engine.guest import Bypass
from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors import redact
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, pci_address
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, children, text

WHOLE_VALUE_OPTIONS = ("hda", "hdb", "hdc", "hdd")
STORAGE_OPTIONS = ("drive", "blockdev", "virtfs", "fsdev", *WHOLE_VALUE_OPTIONS)
# CD-ROMs do not count towards `io.limit`, as with <disk> elements. Firmware does not count either.
NO_HARD_DISK = r"(^|,)(media=cdrom|if=pflash|if=floppy)(,|$)"
# Matches a file's name, in QEMU's own syntax or in JSON.
FILE = r'(?:^|[,.])(?:file|filename|path)=([^,]+)|"filename" *: *"([^"]+)"'
# A -blockdev that matches this only refers to another -blockdev, which has the file.
FORMAT_NODE = r'(^|,)file=|"file" *: *"'
PCI_STORAGE_CLASSES = ("0x01", "0x0c04")


def of(definition: Definition) -> tuple[Bypass, ...]:
    return (*_in_arguments(definition), *_in_devices(definition))


def _in_arguments(definition: Definition) -> Iterator[Bypass]:
    """Yield the storage that <qemu:commandline> adds."""
    words = [
        argument.get("value", "")
        for element in definition.root
        if element.tag.endswith(":commandline")
        for argument in element
        if argument.tag.endswith(":arg")
    ]
    for option, value in pairwise(words):
        name = option.lstrip("-")
        if name == option or name not in STORAGE_OPTIONS or re.search(NO_HARD_DISK, value):
            continue
        if name == "blockdev" and re.search(FORMAT_NODE, value):
            continue
        target = value if name in WHOLE_VALUE_OPTIONS else _file_in(value)
        title = " ".join(
            filter(None, (option, redact.disk_target(target), "in <qemu:commandline>"))
        )
        yield Bypass(title, target if target.startswith("/") else None)


def _file_in(options: str) -> str:
    found = re.search(FILE, options)
    return (found[1] or found[2]) if found else ""


def _in_devices(definition: Definition) -> Iterator[Bypass]:
    """Yield shared folders, memory devices on files, and storage that is passed through."""
    for share in children(definition.devices, "filesystem"):
        kind = "virtiofs" if attribute(share, "driver", "type") == "virtiofs" else "9p"
        title = f"the {kind} share {attribute(share, 'target', 'dir')}"
        yield Bypass(title, attribute(share, "source", "dir"))
    for module in children(definition.devices, "memory"):
        if path := text(child(module, "source", "path")):
            yield Bypass(f"the {module.get('model')} device on {path}", path)
    for device in children(definition.devices, "hostdev"):
        address = child(device, "source", "address")
        if device.get("type") in ("scsi", "scsi_host"):
            yield Bypass("a SCSI <hostdev>")
        elif device.get("type") == "pci" and address is not None:
            slot = pci_address(address)
            kind = kernel_files.read_optional(f"/sys/bus/pci/devices/{slot}/class") or ""
            if kind.startswith(PCI_STORAGE_CLASSES):
                yield Bypass(f"the storage controller {slot}")
