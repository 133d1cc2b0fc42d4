"""Checks XML that libvirt has not validated, such as the input of `vm-iopolicy render`."""

from __future__ import annotations

from collections.abc import Callable
from xml.etree.ElementTree import Element

from vm_iopolicy.hypervisors.libvirt.xml import tree
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, in_bytes, members, number
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, children, text
from vm_iopolicy.util.errors import Refused

OTHER_HYPERVISORS = ("xen", "lxc", "vbox", "vmware", "hyperv", "bhyve", "openvz", "vz")
TEXT = ""  # In place of an attribute's name, this stands for the element's text.
# The values that rendering reads: the element's path, its attributes, and the parser for them.
READ: list[tuple[str, list[str], Callable[[str], object]]] = [
    ("memory", [TEXT], number),
    ("vcpu", [TEXT], lambda count: number(count or None)),
    ("vcpu", ["cpuset"], members),
    ("cputune/vcpupin", ["vcpu"], number),
    ("iothreads", [TEXT], number),
    ("iothreadids/iothread", ["id", "thread_pool_min", "thread_pool_max"], number),
    ("cputune/iothreadpin", ["iothread"], number),
    ("cputune/*", ["cpuset", "iothreads"], members),
    ("memoryBacking/hugepages/page", ["size"], number),
    ("memoryBacking/hugepages/page", ["nodeset"], members),
    ("cpu/numa/cell", ["id", "memory"], number),
    ("devices/controller", ["index"], number),
    ("devices/*/driver", ["iothread"], number),
    ("devices/*/driver/iothreads/iothread", ["id"], number),
    ("devices/disk/iotune/*", [TEXT], number),
    ("devices/interface/bandwidth/*", ["average", "peak", "burst", "floor"], number),
    *((f"devices/memory/target/{tag}", [TEXT], number) for tag in ("size", "node", "block")),
    ("devices/memory/source/pagesize", [TEXT], number),
    ("devices/memory/source/nodemask", [TEXT], members),
    *(
        (path, ["unit"], lambda unit: in_bytes(None, unit))
        for path in (
            "memory",
            "memoryBacking/hugepages/page",
            "cpu/numa/cell",
            "devices/memory/*/*",
        )
    ),
]


def check(definition: Definition) -> None:
    """Raise Refused, with the line, for the first fault that would disturb rendering."""

    def refusal(element: Element, cause: str) -> Refused:
        return Refused(f"{definition.place(element)}: {cause}")

    root = definition.root
    if not definition.name:
        raise refusal(root, "the domain has no <name>")
    if root.get("type") in OTHER_HYPERVISORS:
        raise refusal(root, f"the domain is for {root.get('type')}, and only QEMU's XML is edited")
    for disk in children(definition.devices, "disk"):
        target = attribute(disk, "target", "dev")
        if not target:
            raise refusal(disk, "the disk has no <target dev=...>")
        if definition.disks[target] is not disk:
            raise refusal(definition.disks[target], f"a second disk has the target {target}")
    for path, names, read in READ:
        for element in root.iterfind(path):
            if element.tag in ("group_name", tree.VERBATIM):
                continue
            for name in names:
                written = element.get(name) if name else text(element)
                try:
                    if written is not None:
                        read(written)
                except Refused as error:
                    where = f"<{element.tag} {name}>" if name else f"<{element.tag}>"
                    raise refusal(element, f"{where}: {error.message}") from None
