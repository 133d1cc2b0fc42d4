"""Reads the host's memory, network interfaces and CPU mitigations."""

from __future__ import annotations

import re

from vm_iopolicy.doctor.facts import Interfaces, MemoryFacts, Unknown
from vm_iopolicy.doctor.failed_reads import require_root
from vm_iopolicy.host import hugepages, kernel_files
from vm_iopolicy.host.dom0 import is_dom0
from vm_iopolicy.hypervisors.xen.xl import toolstack
from vm_iopolicy.util.units import GIB

NET = "/sys/class/net"
VULNERABILITIES = "/sys/devices/system/cpu/vulnerabilities"
# Lines of Xen's boot messages.
XEN_SETTINGS = re.compile(r"^\(XEN\).*? (Xen settings|XPTI)[^:\n]*: (.*)$", re.MULTILINE)


def interfaces() -> Interfaces:
    names = frozenset(kernel_files.entries(NET))
    # sysfs does not tell Open vSwitch's bridges from other virtual devices.
    has_switch = "ovs-system" in names
    bridges = (
        name
        for name in names
        if kernel_files.exists(f"{NET}/{name}/bridge")
        or (has_switch and not kernel_files.exists(f"{NET}/{name}/device"))
    )
    return Interfaces(names, frozenset(bridges))


def memory() -> MemoryFacts:
    host = hugepages.meminfo()
    nodes = {node: hugepages.total_memory(node) or host["MemTotal"] for node in hugepages.nodes()}
    pooled = host.get("Hugetlb", 0)
    return MemoryFacts(pooled, nodes, hugepages.supported(GIB), kernel_files.read("/proc/cmdline"))


def mitigations() -> dict[str, str]:
    found = {
        n: kernel_files.read(f"{VULNERABILITIES}/{n}")
        for n in kernel_files.entries(VULNERABILITIES)
    }
    if not found:
        raise Unknown(f"this kernel has no {VULNERABILITIES}")
    if is_dom0():
        require_root("Xen's messages")
        # Xen's boot messages are lost once its buffer has wrapped. Only dom0's list is left then.
        found |= dict(XEN_SETTINGS.findall(toolstack.xl("dmesg")))
    return found
