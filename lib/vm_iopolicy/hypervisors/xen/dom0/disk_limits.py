"""Plans the limits of a Xen guest's disks, as io.max on its cgroups in dom0."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vm_iopolicy.engine.findings import ENFORCED, NOT_APPLICABLE, UNENFORCEABLE, State
from vm_iopolicy.engine.settings import shared_limits
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.host.block import disks
from vm_iopolicy.host.cgroup import hierarchy, io_max
from vm_iopolicy.hypervisors import redact
from vm_iopolicy.hypervisors.xen.disk_requirements import EMPTY, NOT_IN_DOM0
from vm_iopolicy.hypervisors.xen.dom0.guest_cgroups import CgroupPlacement
from vm_iopolicy.hypervisors.xen.guest_devices import (
    ELSEWHERE,
    TAP,
    GuestDevices,
    XenDisk,
    as_guest_disk,
)
from vm_iopolicy.policy import spelling
from vm_iopolicy.util.knob import Target

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy


class DiskLimits:
    def __init__(self, guest: GuestDevices, placement: CgroupPlacement) -> None:
        self._guest = guest
        self._placement = placement

    def requirements(self, policy: Policy, direct: dict[str, bool]) -> list[Requirement]:
        """Return the requirements for the disks' limits. `direct` says which use direct I/O."""
        settings = {d.name: policy.disk(d.name, d.removable) for d in self._guest.disks}
        limits, requirements = {}, []
        for disk in (disk for disk in self._guest.disks if "limit" in settings[disk.name]):
            limit = settings[disk.name]["limit"]
            rates, unsized = shared_limits.sized(limit, [as_guest_disk(disk, direct[disk.name])])
            if rates or not unsized:
                limits[disk.name] = rates
            if unsized:
                key, wanted = f"disks.{disk.name}.limit.per_gib", spelling.limit(limit["per_gib"])
                requirements.append(Requirement(key, wanted, (), UNENFORCEABLE, unsized))
        for disk in self._guest.disks:
            if disk.name in limits:
                requirements.append(self._limit(disk, limits, direct[disk.name]))
            if burst := settings[disk.name].get("burst"):
                why = "the kernel's limits, which Xen's disks use, have no bursts"
                key = f"disks.{disk.name}.burst"
                requirements.append(
                    Requirement(key, spelling.limit(burst), (), NOT_APPLICABLE, why)
                )
        return requirements

    def _limit(self, disk: XenDisk, limits: dict[str, dict[str, int]], direct: bool) -> Requirement:
        limit = limits[disk.name]
        requirement = Requirement(f"disks.{disk.name}.limit", spelling.limit(limit))
        if not limit:
            return requirement
        if not disk.target:
            return requirement._replace(state=NOT_APPLICABLE, reason=EMPTY)
        targets, obstacles, caveats = [], [], []
        if min(limit.values()) < io_max.LOWEST_LIMIT:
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
            targets += _with_limit(
                self._placement.by_disk[disk.devid], device, shared_limits.io_max_fields(limit)
            )
        if self._is_opened_by_qemu(disk):
            on_qemu, shortfall = self._through_qemu(disk, limits)
            targets = on_qemu + targets
            if shortfall and disk.backing == TAP:
                obstacles.append(shortfall)
            elif shortfall:
                caveats.append(f"until the guest's PV driver takes over, {shortfall}")
            elif disk.backing == TAP and not direct:
                caveats.append("it counts what leaves dom0's page cache")
        state: State = UNENFORCEABLE if obstacles else ENFORCED
        return requirement._replace(
            targets=targets, state=state, reason="; ".join(obstacles or caveats)
        )

    def _is_opened_by_qemu(self, disk: XenDisk) -> bool:
        return disk.backing == TAP or (self._guest.is_hvm and disk.backing != ELSEWHERE)

    def _through_qemu(
        self, disk: XenDisk, limits: dict[str, dict[str, int]]
    ) -> tuple[list[Target], str]:
        """Return the targets that limit a disk under QEMU, and why the limit is inexact, if it is.

        One QEMU process serves all these disks, and a cgroup has one limit for each host device.
        So disks on the same device share the sum of their limits.
        """
        if not disk.target.startswith("/"):
            return [], f"{redact.disk_target(disk.target)} has no local device"
        storage = disks.locate(disk.target)
        device = storage.device
        if not device:
            return [], storage.obstacle or f"{disk.target} has no local device"
        if len(storage.disks) > 1 and device in storage.disks:
            return [], f"{disk.target} is on a filesystem with several devices"
        sharing = [
            other
            for other in self._guest.disks
            if self._is_opened_by_qemu(other) and (not other.removable or limits.get(other.name))
            if other is disk or disks.locate(other.target).device == device
        ]
        io_maxes = [shared_limits.io_max_fields(limits.get(other.name, {})) for other in sharing]
        total = {
            key: sum(fields[key] for fields in io_maxes)
            for key in io_maxes[0]
            if all(key in fields for fields in io_maxes)
        }
        targets = _with_limit(self._placement.for_qemu, device, total) if total else []
        if len(sharing) == 1:
            return targets, ""
        others = ", ".join(other.name for other in sharing if other is not disk)
        effect = "are held to the sum of their limits" if total else "cannot be limited separately"
        return targets, f"it shares {device.name} with {others} under QEMU, and they {effect}"


def _roundings(disk: XenDisk, limit: dict[str, int]) -> list[str]:
    storage = disks.locate_device(disk.device) if disk.device else disks.locate(disk.target)
    step = io_max.iops_step(storage.device.number) if storage.device else io_max.IOPS_STEP
    rates = (rate for key, rate in limit.items() if "iops" in key)
    effective = {rate: io_max.effective_iops(rate, step) for rate in rates}
    return [
        f"the kernel rounds {rate} down to {rounded}"
        for rate, rounded in effective.items()
        if rate - rounded > rate / 100
    ]


def _with_limit(leaf: list[Target], device: disks.Disk, fields: dict[str, int]) -> list[Target]:
    return (
        [*leaf, shared_limits.limit_target(leaf[0].knob.address[0], device, fields)] if leaf else []
    )
