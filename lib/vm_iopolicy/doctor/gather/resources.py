"""Reads the host's memory, network interfaces and CPU mitigations."""

from __future__ import annotations

import re

from vm_iopolicy.doctor.facts import Interfaces, MemoryFacts, Unknown
from vm_iopolicy.doctor.gather.timeouts import require_root
from vm_iopolicy.host import hugepages, kernel
from vm_iopolicy.hypervisors.xen.xl import toolstack
from vm_iopolicy.util.units import GIB

NET = "/sys/class/net"
VULNERABILITIES = "/sys/devices/system/cpu/vulnerabilities"
# Lines of Xen's boot messages.
XEN_SETTINGS = re.compile(r"^\(XEN\).*? (Xen settings|XPTI)[^:\n]*: (.*)$", re.MULTILINE)


def interfaces() -> Interfaces:
    names = frozenset(kernel.entries(NET))
    # sysfs does not tell Open vSwitch's bridges from other virtual devices.
    has_switch = "ovs-system" in names
    bridges = (
        name
        for name in names
        if kernel.exists(f"{NET}/{name}/bridge")
        or (has_switch and not kernel.exists(f"{NET}/{name}/device"))
    )
    return Interfaces(names, frozenset(bridges))


def memory() -> MemoryFacts:
    meminfo = kernel.read("/proc/meminfo")
    nodes = {
        node: meminfo_bytes(
            kernel.read_optional(f"{hugepages.NODES}/node{node}/meminfo") or meminfo
        )
        for node in hugepages.nodes()
    }
    pooled = meminfo_bytes(meminfo, "Hugetlb")
    return MemoryFacts(pooled, nodes, hugepages.supported(GIB), kernel.read("/proc/cmdline"))


def meminfo_bytes(meminfo: str, key: str = "MemTotal") -> int:
    found = re.search(rf"\b{key}: *(\d+) kB", meminfo)
    return int(found[1]) << 10 if found else 0


def mitigations() -> dict[str, str]:
    found = {n: kernel.read(f"{VULNERABILITIES}/{n}") for n in kernel.entries(VULNERABILITIES)}
    if not found:
        raise Unknown(f"this kernel has no {VULNERABILITIES}")
    if kernel.is_dom0():
        require_root("Xen's messages")
        # Xen's boot messages are lost once its buffer has wrapped. Only dom0's list is left then.
        found |= dict(XEN_SETTINGS.findall(toolstack.xl("dmesg")))
    return found
