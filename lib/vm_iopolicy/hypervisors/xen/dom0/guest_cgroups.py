"""Plans a Xen guest's cgroups in dom0, and which of its threads go into each.

The guest's cgroup has one child for each disk that blkback serves, and one for QEMU.
"""

from __future__ import annotations

from collections.abc import Iterator

from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.hypervisors.xen.guest_devices import (
    LOOP,
    PHY,
    GuestDevices,
    XenDisk,
)
from vm_iopolicy.util.knob import Target


def cgroup_of(guest: GuestDevices, group: str | None) -> str | None:
    """Return the guest's cgroup, or None if it is not running or there is no io controller."""
    running = guest.domid is not None and hierarchy.has_io()
    return f"{hierarchy.slice_of(group)}/xen-{guest.domid}" if running else None


def existing(parent: str = hierarchy.MACHINES) -> Iterator[tuple[int, str]]:
    """Yield the domid and cgroup of each guest that has a cgroup now."""
    for cgroup in hierarchy.children(parent):
        if cgroup.endswith(".slice"):
            yield from existing(cgroup)
        elif (domid := cgroup.removeprefix(f"{parent}/xen-")).isdecimal():
            yield int(domid), cgroup


class CgroupPlacement:
    def __init__(self, guest: GuestDevices, cgroup: str | None) -> None:
        self._guest = guest
        self.cgroup = cgroup
        self.by_disk = {
            disk.devid: self._leaf(f"disk-{disk.devid}", disk)
            for disk in guest.disks
            if disk.backing in (PHY, LOOP)
        }
        self.for_qemu = self._leaf("qemu", None) if guest.qemu else []

    def targets(self) -> list[Target]:
        """Return the targets that create the cgroups, parents first, and move threads into them."""
        if not self.cgroup:
            return []
        leaves = [*self.by_disk.values(), self.for_qemu]
        top = Target(hierarchy.Cgroup(self.cgroup), hierarchy.BRANCH)
        return [top, *(target for leaf in leaves for target in leaf)]

    def _leaf(self, name: str, disk: XenDisk | None) -> list[Target]:
        if not self.cgroup:
            return []
        leaf = f"{self.cgroup}/{name}"
        members = disk.threads if disk else filter(None, [self._guest.qemu])
        moves = [Target(hierarchy.Membership.of(member), leaf) for member in members]
        return [Target(hierarchy.Cgroup(leaf), hierarchy.LEAF), *moves]
