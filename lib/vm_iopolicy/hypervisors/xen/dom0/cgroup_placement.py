"""A guest's cgroup: a leaf for each of blkback's disks and one for QEMU, and their limits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vm_iopolicy.engine.findings import ENFORCED, NOT_APPLICABLE, UNENFORCEABLE, State
from vm_iopolicy.engine.guest import GuestDisk
from vm_iopolicy.engine.settings import shared_limits
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.host import kernel
from vm_iopolicy.host.block import disks
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.hypervisors import disk_targets
from vm_iopolicy.hypervisors.xen.backing import EMPTY, NOT_IN_DOM0
from vm_iopolicy.hypervisors.xen.guest_devices import (
    ELSEWHERE,
    LOOP,
    PHY,
    TAP,
    GuestDevices,
    XenDisk,
)
from vm_iopolicy.policy import spelling
from vm_iopolicy.util.knob import Target

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy


def cgroup_of(machine: GuestDevices, group: str | None) -> str | None:
    running = machine.domid is not None and hierarchy.has_io()
    return f"{hierarchy.slice_of(group)}/xen-{machine.domid}" if running else None


class CgroupPlacement:
    def __init__(self, machine: GuestDevices, cgroup: str | None) -> None:
        self._machine = machine
        self.cgroup = cgroup
        self._by_disk = {
            disk.devid: self._leaf(f"disk-{disk.devid}", disk)
            for disk in machine.disks
            if disk.backing in (PHY, LOOP)
        }
        self._for_qemu = self._leaf("qemu", None) if machine.qemu else []

    def wants(self) -> list[Target]:
        """Each cgroup before those within it, and before any thread is moved."""
        if not self.cgroup:
            return []
        leaves = [*self._by_disk.values(), self._for_qemu]
        top = Target(hierarchy.Cgroup(self.cgroup), hierarchy.BRANCH)
        return [top, *(want for leaf in leaves for want in leaf)]

    def limits(self, policy: Policy, direct: dict[str, bool]) -> list[Requirement]:
        wished = {d.name: policy.disk(d.name, d.removable) for d in self._machine.disks}
        limits, found = {}, []
        for disk in (each for each in self._machine.disks if "limit" in wished[each.name]):
            limit = wished[disk.name]["limit"]
            rates, unsized = shared_limits.sized(limit, [describe(disk, direct[disk.name])])
            if rates or not unsized:
                limits[disk.name] = rates
            if unsized:
                key, wanted = f"disks.{disk.name}.limit.per_gib", spelling.limit(limit["per_gib"])
                found.append(Requirement(key, wanted, (), UNENFORCEABLE, unsized))
        for disk in self._machine.disks:
            if disk.name in limits:
                found.append(self._limit(disk, limits, direct[disk.name]))
            if burst := wished[disk.name].get("burst"):
                why = "the kernel's limits, which Xen's disks use, have no bursts"
                key = f"disks.{disk.name}.burst"
                found.append(Requirement(key, spelling.limit(burst), (), NOT_APPLICABLE, why))
        return found

    def _leaf(self, name: str, disk: XenDisk | None) -> list[Target]:
        if not self.cgroup:
            return []
        leaf = f"{self.cgroup}/{name}"
        members = disk.threads if disk else filter(None, [self._machine.qemu])
        moves = [Target(hierarchy.Membership.of(member), leaf) for member in members]
        return [Target(hierarchy.Cgroup(leaf), hierarchy.LEAF), *moves]

    def _limit(self, disk: XenDisk, limits: dict[str, dict[str, int]], direct: bool) -> Requirement:
        limit = limits[disk.name]
        setting = Requirement(f"disks.{disk.name}.limit", spelling.limit(limit))
        if not limit:
            return setting
        if not disk.target:
            return setting._replace(state=NOT_APPLICABLE, reason=EMPTY)
        wants, obstacles, caveats = [], [], []
        if min(limit.values()) < hierarchy.LOWEST_LIMIT:
            obstacles.append(shared_limits.TOO_LOW)
        if limit.keys() & {"iops", "bandwidth"}:
            caveats.append("reads and writes are each held to it")
        caveats += _roundings(disk, limit)
        if "request_size" in limit:
            caveats.append(shared_limits.AS_BANDWIDTH)
        if not hierarchy.has_io():
            obstacles.append(shared_limits.NO_CONTROLLER)
        elif disk.backing == ELSEWHERE:
            obstacles.append(NOT_IN_DOM0)
        elif disk.ambiguous_threads:
            obstacles.append("its threads have the names of another disk's; shorten the names")
        elif disk.device and (device := disks.locate_device(disk.device).device):
            wants += _held(self._by_disk[disk.devid], device, shared_limits.io_max(limit))
        if self._is_opened_by_qemu(disk):
            on_qemu, shortfall = self._through_qemu(disk, limits)
            wants = on_qemu + wants
            if shortfall and disk.backing == TAP:
                obstacles.append(shortfall)
            elif shortfall:
                caveats.append(f"until the guest's PV driver takes over, {shortfall}")
            elif disk.backing == TAP and not direct:
                caveats.append("it counts what leaves dom0's page cache")
        state: State = UNENFORCEABLE if obstacles else ENFORCED
        return setting._replace(targets=wants, state=state, reason="; ".join(obstacles or caveats))

    def _is_opened_by_qemu(self, disk: XenDisk) -> bool:
        return disk.backing == TAP or (self._machine.is_hvm and disk.backing != ELSEWHERE)

    def _through_qemu(
        self, disk: XenDisk, limits: dict[str, dict[str, int]]
    ) -> tuple[list[Target], str]:
        """One process serves all of these disks, and a cgroup has one limit for each device."""
        if not disk.target.startswith("/"):
            return [], f"{disk_targets.shown(disk.target)} has no local device"
        storage = disks.locate(disk.target)
        device = storage.device
        if not device:
            return [], storage.obstacle or f"{disk.target} has no local device"
        if len(storage.disks) > 1 and device in storage.disks:
            return [], f"{disk.target} is on a filesystem with several devices"
        sharing = [
            other
            for other in self._machine.disks
            if self._is_opened_by_qemu(other) and (not other.removable or limits.get(other.name))
            if other is disk or disks.locate(other.target).device == device
        ]
        each = [shared_limits.io_max(limits.get(other.name, {})) for other in sharing]
        total = {
            key: sum(one[key] for one in each) for key in each[0] if all(key in o for o in each)
        }
        wants = _held(self._for_qemu, device, total) if total else []
        if len(sharing) == 1:
            return wants, ""
        others = ", ".join(other.name for other in sharing if other is not disk)
        held = "are held to the sum of their limits" if total else "cannot be limited apart"
        return wants, f"it shares {device.name} with {others} under QEMU, and they {held}"


def describe(disk: XenDisk, direct: bool) -> GuestDisk:
    return GuestDisk(disk.name, path_of(disk), "remote", disk.removable, direct, format=disk.format)


def path_of(disk: XenDisk) -> str | None:
    """What lies beneath the disk in dom0, if that is known."""
    if disk.backing == ELSEWHERE:
        return None
    if disk.device:
        image = disks.loop_image(disk.device)
        if image and not image.endswith(" (deleted)"):
            return image
        return kernel.path(f"/dev/{disk.device}")
    return disk.target if disk.target.startswith("/") else None


def _roundings(disk: XenDisk, limit: dict[str, int]) -> list[str]:
    storage = disks.locate_device(disk.device) if disk.device else disks.locate(disk.target)
    step = hierarchy.iops_step(storage.device.number) if storage.device else hierarchy.IOPS_STEP
    held = {n: hierarchy.effective_iops(n, step) for key, n in limit.items() if "iops" in key}
    return [f"the kernel rounds {n} down to {to}" for n, to in held.items() if n - to > n / 100]


def _held(leaf: list[Target], device: disks.Disk, io_max: dict[str, int]) -> list[Target]:
    return (
        [*leaf, shared_limits.limit_target(leaf[0].knob.address[0], device, io_max)] if leaf else []
    )
