"""Describes a libvirt guest to the engine, from its XML and libvirt's files under /run.

Nothing here calls libvirt, so hooks can use it.
"""

from __future__ import annotations

from xml.etree.ElementTree import Element

from vm_iopolicy.engine.guest import Guest, GuestDisk, Layer
from vm_iopolicy.host import kernel_files, processes
from vm_iopolicy.hypervisors.libvirt import non_disk_storage, volumes
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child

DIRECT = ("none", "directsync")
# libvirt escapes the name of a pid file as if it were XML.
IN_PID_FILE = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "'": "&apos;", '"': "&quot;"})


def partition_of(group: str) -> str:
    return f"/machine/{group}"


def guest_of(definition: Definition, running: bool) -> Guest:
    pid_file = f"/run/libvirt/qemu/{definition.name.translate(IN_PID_FILE)}.pid"
    process = processes.from_pid_file(pid_file) if running else None
    if process and definition.uuid not in (
        kernel_files.read_optional(f"/proc/{process.pid}/cmdline") or ""
    ):
        process = None
    partition = definition.get("partition") or ""
    group_prefix = partition_of("")
    return Guest(
        definition.name,
        definition.uuid,
        disks_of(definition),
        process,
        _scope(process.cgroup()) if process else None,
        partition.removeprefix(group_prefix) if partition.startswith(group_prefix) else None,
        pid_file,
        lambda: _can_freeze(definition),
        bypasses=non_disk_storage.of(definition),
    )


def disks_of(definition: Definition) -> list[GuestDisk]:
    return [_disk(definition, name, disk) for name, disk in definition.disks.items()]


def nic_names(key: str, nic: Element) -> list[str]:
    """Return all the names by which a policy can select this interface."""
    position, _, mac = key.partition(",")
    sources = [attribute(nic, "source", name) for name in ("network", "bridge")]
    return [name for name in (f"net{position}", mac, *sources) if name]


def _can_freeze(definition: Definition) -> bool:
    from vm_iopolicy.hypervisors.libvirt import low_weight_freeze

    return low_weight_freeze.can_freeze(definition)


def _scope(cgroup: str | None) -> str | None:
    """Return the machine's systemd scope that contains this cgroup."""
    parts = (cgroup or "").split("/")
    for depth, part in enumerate(parts):
        if part.startswith("machine-") and part.endswith(".scope"):
            return "/".join(parts[: depth + 1])
    return None


def _disk(definition: Definition, name: str, disk: Element) -> GuestDisk:
    top, image_format = _layer(disk), attribute(disk, "driver", "type") or "raw"
    backing, last_path, last_format = [], top.path, image_format
    image = child(disk, "backingStore")
    while image is not None and image.get("type"):
        layer = _layer(image)
        backing.append(_data_store(image) or layer)
        last_path, last_format = layer.path, attribute(image, "format", "type") or "raw"
        image = child(image, "backingStore")
    return GuestDisk(
        name,
        top.path,
        top.kind,
        disk.get("device") in ("cdrom", "floppy"),
        definition.get(f"disk/{name}/cache") in DIRECT,
        disk.get("device") == "lun" and attribute(disk, "target", "bus") != "virtio",
        image_format,
        _data_store(disk),
        read_only=child(disk, "readonly") is not None,
        uri=top.uri,
        size=None if top.path else definition.sizes.get(name),
        backing=tuple(backing),
        # An empty <backingStore/> ends the chain, whatever the last image's header says.
        continues_in=(last_path, last_format) if image is None and last_path else None,
    )


def _data_store(image: Element) -> Layer | None:
    element = child(image, "source", "dataStore")
    return None if element is None else _layer(element)


def _layer(image: Element) -> Layer:
    """`image` is a <disk>, a <backingStore> or a <dataStore>."""
    kind, source = image.get("type", "file"), child(image, "source")
    if source is None:
        return Layer(None, kind)
    if kind == "volume":
        path = volumes.path_of(source)
        return Layer(path, kind, None if path else volumes.uri_of(source))
    if kind == "network":
        return Layer(None, kind, volumes.server_of(source.get("protocol", ""), source))
    if kind in ("file", "block"):
        return Layer(source.get("file" if kind == "file" else "dev") or None, kind)
    return Layer(None, kind)
