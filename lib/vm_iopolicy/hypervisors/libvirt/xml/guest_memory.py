"""Works out from a domain's XML the guest's memory: its parts, hugepages and host NUMA nodes."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from vm_iopolicy.engine.guest import PageRequirement
from vm_iopolicy.host import cpus, hugepages
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, in_bytes, members, number
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, children, text
from vm_iopolicy.util.light_typing import NamedTuple
from vm_iopolicy.util.units import MIB, round_up

BINDING_MODES = ("strict", "restrictive")
LARGEST_SMALL_PAGE = 64 << 10


class _MemoryPart(NamedTuple):
    """A part of the guest's memory: one NUMA cell, or one memory module."""

    cell: int | None
    size: int
    # A memory module may have a page size and host nodes of its own.
    page: int = 0
    nodes: list[int] | None = None


def memory_parts(definition: Definition) -> list[tuple[int | None, int]]:
    """Return the guest NUMA node and the size in bytes of each part of the guest's memory.

    QEMU allocates each part separately. Modules that have their own page size are left out, because
    <hugepages> does not apply to them.
    """
    return [(part.cell, part.size) for part in _parts(definition) if not part.page]


def page_requirements(definition: Definition) -> list[PageRequirement]:
    """Return the hugepages that the host must have free for the guest to start."""
    sizes = definition.get("hugepages")
    requirements = []
    for cell, amount, own_page, own_nodes in _parts(definition):
        page = own_page or _page_size(sizes, cell or 0)
        if page > LARGEST_SMALL_PAGE and amount > 0:
            requirements.append(
                _page_requirement(definition, cell, page, -(-amount // page), own_nodes)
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


def is_left_to_numad(definition: Definition, cell: int | None) -> bool:
    """Return whether the memory is bound to nodes that are chosen only after the `prepare` hook."""
    tuning = _tuning(definition, cell)
    placement = tuning.get("placement") or attribute(definition.root, "vcpu", "placement")
    binds = tuning.get("mode", "strict") in BINDING_MODES
    return binds and placement == "auto" and not tuning.get("nodeset")


def pinned_cpus(definition: Definition, vcpus: list[int] | None = None) -> list[list[int]]:
    """Return the host CPUs of these vCPUs, or of all. An unpinned vCPU has an empty list."""
    pins = {
        number(pin.get("vcpu")): members(pin.get("cpuset"))
        for pin in children(child(definition.root, "cputune"), "vcpupin")
    }
    is_static = attribute(definition.root, "vcpu", "placement") != "auto"
    default = members(attribute(definition.root, "vcpu", "cpuset")) if is_static else []
    if vcpus is not None:
        return [pins.get(vcpu, default) for vcpu in vcpus]
    count = number(text(child(definition.root, "vcpu")) or None, 1)
    return [*pins.values(), *([default] if len(pins) < count else [])]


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


def _page_requirement(
    definition: Definition, cell: int | None, size: int, pages: int, own_nodes: list[int] | None
) -> PageRequirement:
    """Return where one guest cell needs its pages. `own_nodes` are those of a memory module."""
    tuning = _tuning(definition, cell)
    nodes = own_nodes or members(tuning.get("nodeset"))
    mode = tuning.get("mode", "strict")
    if nodes and mode == "preferred":
        return PageRequirement(size, pages, None, preferred=tuple(nodes))
    if nodes:
        return PageRequirement(size, pages, nodes, interleaved=mode == "interleave")
    if is_left_to_numad(definition, cell):
        return PageRequirement(size, pages, None, undecided=True)
    return PageRequirement(size, pages, None, preferred=_nodes_of_vcpus(definition, cell))


def _tuning(definition: Definition, cell: int | None) -> Element:
    """Return the element of <numatune> that applies to the cell."""
    section = child(definition.root, "numatune")
    own = [
        memnode for memnode in children(section, "memnode") if number(memnode.get("cellid")) == cell
    ]
    return next(iter(own + children(section, "memory")), Element("memory"))


def _nodes_of_vcpus(definition: Definition, cell: int | None) -> tuple[int, ...]:
    """Return the nodes that the cell's vCPUs are pinned to, or none if they may use all nodes."""
    cells = children(child(definition.root, "cpu", "numa"), "cell")
    own = (
        element
        for position, element in enumerate(cells)
        if number(element.get("id"), position) == cell
    )
    pinned = pinned_cpus(definition, next((members(element.get("cpus")) for element in own), None))
    if not (pinned and all(pinned)):
        return ()
    used, nodes = set().union(*pinned), hugepages.nodes()
    near = tuple(node for node in nodes if used.intersection(cpus.of_node(node)))
    return near if len(near) < len(nodes) else ()
