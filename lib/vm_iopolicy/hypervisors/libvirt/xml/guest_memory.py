"""Works out on which of the host's NUMA nodes a domain's XML puts the guest's memory."""

from __future__ import annotations

from xml.etree.ElementTree import Element

from vm_iopolicy.engine.guest import PageRequirement
from vm_iopolicy.host import cpus, hugepages
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, members, number
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, children, text

BINDING_MODES = ("strict", "restrictive")


def page_requirement(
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
