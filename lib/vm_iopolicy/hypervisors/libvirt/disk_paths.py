"""Finds the disks of libvirt's domains in libvirt's own files, without asking libvirtd.

On a Xen dom0, libvirtd may be stopped, and starting it would stop the guests of xendomains.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import images
from vm_iopolicy.hypervisors.libvirt import daemon, volumes
from vm_iopolicy.hypervisors.libvirt.xml import tree
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, text

FOLDERS = (daemon.DEFINITIONS, "/etc/libvirt/libxl")
POOLS = "/etc/libvirt/storage"


def of_all_domains() -> Iterator[tuple[str, str]]:
    """Yield a domain's name with each path that its disks use. Raise if a file is unreadable."""
    for folder in FOLDERS:
        for path in (
            f"{folder}/{name}" for name in kernel_files.entries(folder) if name.endswith(".xml")
        ):
            definition = Definition(kernel_files.read(path), path)
            yield from ((definition.name, found) for found in paths_in(definition))


def paths_in(definition: Definition) -> Iterator[str]:
    """Yield the path of the UEFI variables, of each disk, and of the backing images beneath it."""
    nvram = child(definition.root, "os", "nvram")
    in_source = attribute(nvram, "source", "file") or attribute(nvram, "source", "dev")
    yield from filter(None, [in_source or text(nvram)])
    for disk in definition.disks.values():
        for source in disk.iter("source"):
            if path := source.get("dev") or source.get("file") or _path_in_pool(source):
                yield path
                # A stored definition seldom lists the backing images.
                if source is child(disk, "source"):
                    yield from images.backing_files(path, attribute(disk, "driver", "type"))


def _path_in_pool(source: Element) -> str | None:
    """The pool's stored definition is used if the pool is not started."""
    if path := volumes.path_of(source):
        return path
    file, volume = f"{POOLS}/{source.get('pool')}.xml", source.get("volume")
    if not volume or not (xml := kernel_files.read_optional(file)):
        return None
    folder = text(child(tree.parse(xml, file), "pool", "target", "path"))
    return os.path.join(folder, volume) if folder else None
