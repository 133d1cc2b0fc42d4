"""Describes a libvirt guest to the engine, from its XML and libvirt's files under /run.

Nothing here calls libvirt, so hooks can use it.
"""

from __future__ import annotations

from xml.etree.ElementTree import Element

from vm_iopolicy.engine.guest import Guest, GuestDisk, Layer, PageRequirement
from vm_iopolicy.host import hugepages, kernel, processes
from vm_iopolicy.hypervisors.libvirt import non_disk_storage, volumes
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, in_bytes, members, number
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, children, text
from vm_iopolicy.util.light_typing import NamedTuple
from vm_iopolicy.util.units import MIB, round_up

DIRECT = ("none", "directsync")
LARGEST_SMALL_PAGE = 64 << 10
# libvirt escapes the name of a pid file as if it were XML.
IN_PID_FILE = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "'": "&apos;", '"': "&quot;"})


class _MemoryPart(NamedTuple):
    """A part of the guest's memory: one NUMA cell, or one memory module."""

    cell: int | None
    size: int
    # A memory module may have a page size and host nodes of its own.
    page: int = 0
    nodes: list[int] | None = None


def partition_of(group: str) -> str:
    return f"/machine/{group}"


def guest_of(definition: Definition, running: bool) -> Guest:
    pid_file = f"/run/libvirt/qemu/{definition.name.translate(IN_PID_FILE)}.pid"
    process = processes.from_pid_file(pid_file) if running else None
    if process and definition.uuid not in (
        kernel.read_optional(f"/proc/{process.pid}/cmdline") or ""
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


def memory_parts(definition: Definition) -> list[tuple[int | None, int]]:
    """Return the guest NUMA node and the size in bytes of each part of the guest's memory.

    QEMU allocates each part separately. Modules that have their own page size are left out, because
    <hugepages> does not apply to them.
    """
    return [(part.cell, part.size) for part in _parts(definition) if not part.page]


def page_requirements(definition: Definition) -> list[PageRequirement]:
    """Return the hugepages that the host must have free for the guest to start."""
    from vm_iopolicy.hypervisors.libvirt.xml import guest_memory

    sizes = definition.get("hugepages")
    requirements = []
    for cell, amount, own_page, own_nodes in _parts(definition):
        page = own_page or _page_size(sizes, cell or 0)
        if page > LARGEST_SMALL_PAGE and amount > 0:
            requirements.append(
                guest_memory.page_requirement(definition, cell, page, -(-amount // page), own_nodes)
            )
    return requirements


def smallest_block(definition: Definition) -> int | None:
    """Return the smallest block size of the virtio-mem devices that <hugepages> applies to.

    QEMU refuses a page that is larger than the block.
    """
    blocks = (
        _size(child(device, "target", "block"))
        for device in children(definition.devices, "memory")
        if device.get("model") == "virtio-mem" and child(device, "source", "pagesize") is None
    )
    return min(blocks, default=None)


def _can_freeze(definition: Definition) -> bool:
    from vm_iopolicy.hypervisors.libvirt import low_weight_freeze

    return low_weight_freeze.can_freeze(definition)


def _parts(definition: Definition) -> list[_MemoryPart]:
    root = definition.root
    modules = []
    plugged = 0
    for device in children(definition.devices, "memory"):
        size = _size(child(device, "target", "size"))
        plugged += size
        if device.get("model") == "dimm":
            node = text(child(device, "target", "node"))
            page = _size(child(device, "source", "pagesize"))
            nodes = members(text(child(device, "source", "nodemask")))
            modules.append(_MemoryPart(None if node is None else number(node), size, page, nodes))
    cells = [
        _MemoryPart(
            number(cell.get("id"), position), in_bytes(cell.get("memory"), cell.get("unit"))
        )
        for position, cell in enumerate(children(child(root, "cpu", "numa"), "cell"))
    ]
    parts = (cells or [_MemoryPart(None, _size(child(root, "memory")) - plugged)]) + modules
    # libvirt rounds each part up to a whole MiB when the guest starts.
    return [part._replace(size=round_up(part.size, MIB)) for part in parts]


def _page_size(sizes: dict[str, str] | None, cell: int) -> int:
    if sizes is None:
        return 0
    named = (size for nodes, size in sizes.items() if cell in members(nodes))
    return number(next(named, sizes.get(""))) << 10 if sizes else hugepages.default_size()


def _size(element: Element | None) -> int:
    return 0 if element is None else in_bytes(text(element), element.get("unit"))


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
