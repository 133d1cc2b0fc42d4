"""Lists the host's CPUs, and chooses among them for I/O threads."""

from __future__ import annotations

import os

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.util import cpulist


def online() -> list[int]:
    text = kernel_files.read_optional("/sys/devices/system/cpu/online")
    return cpulist.parse(text) if text else list(range(os.cpu_count() or 1))


def of_node(node: int) -> list[int]:
    return cpulist.parse(
        kernel_files.read_optional(f"/sys/devices/system/node/node{node}/cpulist") or ""
    )


def for_guests() -> list[int]:
    """Return the CPUs that libvirt's guests may use. A pin to any other CPU makes a start fail."""
    return open_to("/machine.slice")


def choose(
    allowed: list[int] | None,
    nodes: set[int | None],
    taken: set[int],
    available: list[int] | None = None,
) -> list[int]:
    """Choose among the allowed CPUs. Prefer those that are not taken, then those on `nodes`."""
    listed = set(online() if allowed is None else allowed)
    if allowed is None:
        # An administrator isolates CPUs to keep them for some guest's vCPUs.
        isolated = kernel_files.read_optional("/sys/devices/system/cpu/isolated")
        taken = taken.union(cpulist.parse(isolated or ""))
    near = {cpu for node in nodes if node is not None for cpu in of_node(node)}
    usable = listed.intersection(available or online())
    untaken = usable - taken
    return sorted(untaken & near or untaken or usable & near or usable or listed)


def offline_reason(listed: list[int]) -> str | None:
    """Return why I/O threads cannot run on these CPUs, or None if they can."""
    offline = set(listed).difference(online())
    if not offline:
        return None
    return (
        f"iothreads.cpus names CPU {cpulist.to_text(offline)}, "
        f"and this host has only {cpulist.to_text(online())} online"
    )


def open_to(cgroup: str | None) -> list[int]:
    """Return the CPUs that a cgroup's threads may use."""
    text = cgroup and kernel_files.read_optional(f"{hierarchy.TOP}{cgroup}/cpuset.cpus.effective")
    return cpulist.parse(text) if text else online()
