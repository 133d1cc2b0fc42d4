"""A policy's hugepages, as slots."""

from __future__ import annotations

from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.host import hugepages
from vm_iopolicy.hypervisors.libvirt import describe
from vm_iopolicy.hypervisors.libvirt.definition import Definition
from vm_iopolicy.hypervisors.libvirt.wishes import Wishes
from vm_iopolicy.hypervisors.libvirt.xmltree import attribute, child
from vm_iopolicy.knob import Value


def wish_hugepages(base: Definition, size: int, wishes: Wishes, for_this_host: bool) -> None:
    if not size:
        wishes.want("hugepages", "off", {"hugepages": None})
        return
    wanted = hugepages.spell_size(size)
    source = base.get("memory-source")
    obstacle = None
    if source == "anonymous":
        obstacle = "the definition asks for anonymous memory"
    elif attribute(child(base.root, "memoryBacking"), "allocation", "mode") == "ondemand":
        obstacle = "the definition asks for memory on demand"
    elif any(amount % size for _, amount in describe.memory_parts(base)):
        obstacle = f"the guest's memory is not a whole number of {wanted} pages"
    elif for_this_host and not hugepages.supported(size):
        obstacle = f"this host has no {wanted} hugepages"
    if obstacle:
        wishes.forgo("hugepages", wanted, UNENFORCEABLE, obstacle)
        return
    slots: dict[str, Value] = {"hugepages": {"": str(size >> 10)}}
    # Only the default size has a hugetlbfs mount, and libvirt sees a new one only on restarting.
    already = str(size >> 10) in (base.get("hugepages") or {}).values()
    if size != hugepages.default_size() and source is None and not already:
        slots["memory-source"] = "memfd"
    wishes.want("hugepages", wanted, slots)


def spell_hugepages(sizes: dict[str, str] | None) -> str:
    if sizes is None:
        return "off"
    spelled = sorted({hugepages.spell_size(int(size) << 10) for size in sizes.values()})
    return " and ".join(spelled) or "the default size"
