"""Translates a policy's `hugepages` key into slots of the XML."""

from __future__ import annotations

from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.host import hugepages
from vm_iopolicy.hypervisors.libvirt.settings.slot_requirements import XmlRequirements
from vm_iopolicy.hypervisors.libvirt.xml import guest_memory
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, children
from vm_iopolicy.util import units
from vm_iopolicy.util.knob import Value


def require_hugepages(
    base: Definition, size: int, required: XmlRequirements, for_this_host: bool
) -> None:
    """`size` is the page size in bytes, or 0 for `off`."""
    before, source = base.get("hugepages"), base.get("memory-source")
    slots: dict[str, Value] = {"hugepages": {"": str(size >> 10)} if size else None}
    if not size:
        # Without memfd, libvirt would keep shared memory in a file on the host's disk.
        if before is not None and source is None and _has_shared_memory(base):
            slots["memory-source"] = "memfd"
        required.require("hugepages", "off", slots)
        return
    wanted = units.size(size)
    # Only the default size has a hugetlbfs mount, and libvirt sees a new mount only after it
    # restarts. Other sizes need memfd.
    mounted = size == hugepages.default_size() or str(size >> 10) in (before or {}).values()
    if conflict := conflict_with_hugepages(base):
        obstacle = conflict
    elif any(amount % size for _, amount in guest_memory.memory_parts(base)):
        obstacle = f"the guest's memory is not a whole number of {wanted} pages"
    elif (guest_memory.smallest_block(base) or size) < size:
        obstacle = f"a virtio-mem device has blocks smaller than {wanted}"
    elif for_this_host and not hugepages.supported(size):
        obstacle = f"this host has no {wanted} hugepages"
    elif for_this_host and before is None and _outgrows_chosen_node(base):
        obstacle = (
            "numad chooses the guest's nodes after its pages are reserved, and it does not fit "
            "on every node; give <numatune> a nodeset"
        )
    elif source == "file" and not mounted:
        obstacle = f"{wanted} pages need memfd, and the definition asks for memory in a file"
    else:
        if source is None and not mounted:
            slots["memory-source"] = "memfd"
        required.require("hugepages", wanted, slots)
        return
    required.leave_out("hugepages", wanted, UNENFORCEABLE, obstacle)


def conflict_with_hugepages(definition: Definition) -> str | None:
    """Return the definition's memory setting that excludes hugepages, if it has one."""
    if definition.get("memory-source") == "anonymous":
        return "the definition asks for anonymous memory"
    if attribute(child(definition.root, "memoryBacking"), "allocation", "mode") == "ondemand":
        return "the definition asks for memory on demand"
    return None


def format_hugepages(sizes: dict[str, str] | None) -> str:
    if sizes is None:
        return "off"
    formatted = sorted({units.size(int(size) << 10) for size in sizes.values()})
    return " and ".join(formatted) or "the default size"


def _outgrows_chosen_node(base: Definition) -> bool:
    """Return whether numad may choose a NUMA node that is too small for the guest's memory."""
    parts = guest_memory.memory_parts(base)
    undecided = sum(amount for cell, amount in parts if guest_memory.is_left_to_numad(base, cell))
    nodes = hugepages.nodes() if undecided else []
    return len(nodes) > 1 and any(0 < hugepages.total_memory(node) < undecided for node in nodes)


def _has_shared_memory(base: Definition) -> bool:
    cells = children(child(base.root, "cpu", "numa"), "cell")
    modes = [attribute(child(base.root, "memoryBacking"), "access", "mode")]
    return "shared" in modes + [cell.get("memAccess") for cell in cells]
