"""Checks whether a disk can have a cache mode.

QEMU opens every file of the disk's backing chain in that mode, so all of them are checked.
"""

from __future__ import annotations

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from vm_iopolicy.engine.guest import GuestDisk
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import direct_io, disks, images
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child


def direct_obstacle(element: Element, disk: GuestDisk) -> str | None:
    """Return why `cache: none` or `directsync` would stop the guest's start or risk its data."""
    return next(filter(None, _direct_obstacles(element, disk)), None)


def cached_obstacle(element: Element, disk: GuestDisk) -> str | None:
    """Return why the disk cannot have a mode that uses the host's page cache."""
    if child(element, "shareable") is not None:
        return "a host cache would corrupt a disk that is shared"
    device = disks.locate(disk.path).device if disk.path and disk.kind == "block" else None
    zoned = device and kernel_files.read_optional(f"{disks.BLOCK}/{device.name}/queue/zoned")
    if zoned not in (None, "none"):
        return "QEMU opens a zoned device only with direct I/O"
    return None


def checksum_risk(element: Element, disk: GuestDisk) -> str | None:
    """Return the risk to the data of a disk whose own definition already has direct I/O."""
    return next(filter(None, map(direct_io.write_obstacle, _written_files(element, disk))), None)


def direct_remark(element: Element, disk: GuestDisk) -> str:
    """Return what an administrator should know about this disk's direct I/O, if anything."""
    is_cached = any(map(direct_io.writes_are_cached, _written_files(element, disk)))
    return direct_io.CACHED_BY_BTRFS if is_cached else ""


def _direct_obstacles(element: Element, disk: GuestDisk) -> Iterator[str | None]:
    own = _own_files(element, disk.path, disk.format)
    yield from map(direct_io.read_obstacle, own + _backing_files(element, disk))
    if _is_written(element):
        yield from map(direct_io.write_obstacle, own)
        # QEMU may grow an image of any other format, so its size need not be aligned.
        if disk.format == "raw":
            yield direct_io.size_obstacle(disk.path)


def _is_written(element: Element) -> bool:
    return child(element, "readonly") is None and element.get("device") != "cdrom"


def _written_files(element: Element, disk: GuestDisk) -> list[str]:
    return _own_files(element, disk.path, disk.format) if _is_written(element) else []


def _own_files(layer: Element, path: str | None, image_format: str | None) -> list[str]:
    """Return one image of a backing chain, and its external data file if it has one."""
    data_file = _source(child(layer, "source", "dataStore"))
    return list(filter(None, (path, data_file or images.header(path, image_format).data_file)))


def _backing_files(element: Element, disk: GuestDisk) -> list[str]:
    """Return the files behind the disk's top image.

    Where the chain in the XML stops, libvirt reads the rest from the images. An empty
    <backingStore/> ends the chain.
    """
    found: list[str] = []
    path, image_format = disk.path, disk.format
    while (layer := child(element, "backingStore")) is not None:
        if layer.get("type") is None:
            return found
        element, path = layer, _source(layer)
        image_format = attribute(layer, "format", "type") or "raw"
        found += _own_files(layer, path, image_format)
    return found + images.backing_files(path, image_format)


def _source(layer: Element | None) -> str | None:
    return attribute(layer, "source", "file") or attribute(layer, "source", "dev")
