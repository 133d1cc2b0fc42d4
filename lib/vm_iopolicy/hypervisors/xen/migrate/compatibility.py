"""Checks whether a Xen guest can leave its source, and whether its destination could run it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.migration_driver import OFF, PAUSED, Manifest
from vm_iopolicy.hypervisors.xen import guest_devices
from vm_iopolicy.util.units import MIB, round_size


def obstacles(guest: Manifest, suspend: bool) -> Iterator[str]:
    """Yield each reason why the guest cannot leave this host."""
    details = guest.details
    if guest.state == PAUSED:
        yield "is paused, and cannot answer Xen's request to suspend; unpause it"
    if details["passthrough"]:
        yield "has a host device passed through; detach it"
    if f"{guest.name}.xml" in kernel_files.entries("/run/libvirt/libxl"):
        yield "belongs to libvirt's libxl driver, and only guests that xl starts can be moved"
    can_log_writes = "shadow" in details["host"]["virt_caps"].split()
    if details["type"] == "pv" and not (suspend or can_log_writes):
        yield (
            "is a PV guest, which this Xen cannot migrate live: it has no shadow paging. "
            "With --suspend its disks move live, and it stops while its memory does"
        )


def incompatibilities(guest: Manifest, host: dict[str, str]) -> Iterator[str]:
    """Yield each reason why this host could not run the guest. `host` is from `xl info`."""
    details = guest.details
    for bridge in details["bridges"]:
        if not {*guest_devices.nic_names("", None, bridge)} & {
            *kernel_files.entries("/sys/class/net")
        }:
            yield f"the bridge {bridge} is missing"
    yield from (f"{path} is missing" for path in details["boot"] if not os.path.exists(path))
    if guest.state == OFF:
        return
    theirs = details["host"]
    if _version(host) < _version(theirs):
        yield f"Xen {host['xen_major']}.{host['xen_minor']} is older than the source's"
    if ("pv" if details["type"] == "pv" else "hvm") not in host["virt_caps"].split():
        yield f"Xen cannot run {details['type']} guests"
    words = zip(*(info["hw_caps"].split(":") for info in (theirs, host)), strict=False)
    if not details["own_cpu"] and any(int(a or "0", 16) & ~int(b or "0", 16) for a, b in words):
        yield "the CPU lacks features of the source's; compare hw_caps in xl info, and set cpuid="
    if guest.memory > (spare := spare_memory(host)):
        yield (
            f"it needs {round_size(guest.memory)} of memory, and Xen has {round_size(spare)} free; "
            "if dom0 holds the rest, shrink it with xl mem-set"
        )


def spare_memory(host: dict[str, str]) -> int:
    """Return Xen's free bytes, without the memory that ballooning could take from dom0."""
    return (int(host["free_memory"]) - int(host.get("outstanding_claims", 0))) * MIB


def _version(host: dict[str, Any]) -> tuple[int, int]:
    return int(host["xen_major"]), int(host["xen_minor"])
