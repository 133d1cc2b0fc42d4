"""Which CPUs this host has, and where."""

from __future__ import annotations

import os

from vm_iopolicy import cpulist
from vm_iopolicy.host import kernel


def online() -> list[int]:
    text = kernel.read_optional("/sys/devices/system/cpu/online")
    return cpulist.parse(text) if text else list(range(os.cpu_count() or 1))


def of_node(node: int) -> list[int]:
    return cpulist.parse(kernel.read_optional(f"/sys/devices/system/node/node{node}/cpulist") or "")


def open_to(cgroup: str | None) -> list[int]:
    """The CPUs that a cgroup's threads may use."""
    text = cgroup and kernel.read_optional(f"/sys/fs/cgroup{cgroup}/cpuset.cpus.effective")
    return cpulist.parse(text) if text else online()
