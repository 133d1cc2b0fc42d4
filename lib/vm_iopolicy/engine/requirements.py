"""Works out what a guest's policy requires of the host.

Nothing here changes the host.
"""

from __future__ import annotations

from collections.abc import Sequence

from vm_iopolicy.engine.findings import (
    ENFORCED,
    NOT_APPLICABLE,
    UNENFORCEABLE,
)
from vm_iopolicy.engine.guest import Guest, GuestDisk
from vm_iopolicy.engine.settings import shared_limits, weights
from vm_iopolicy.engine.settings.disk_controllers import HostDisks
from vm_iopolicy.engine.settings.guest_images import CapFinder
from vm_iopolicy.engine.settings.guest_storage import GuestStorage
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.host.block import disk_knobs, disks
from vm_iopolicy.host.block.disks import Storage
from vm_iopolicy.policy import spelling
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy


def targets_of(settings: Sequence[Requirement]) -> list[Target]:
    return [target for setting in settings for target in setting.targets]


def assess(
    guest: Guest,
    policy: Policy | None,
    host: HostDisks,
    find_cap: CapFinder,
    check_backing: bool = True,
    enforce_io_limit: bool = True,
) -> list[Requirement]:
    """Return the requirement for each setting of the policy that the host enforces.

    A hypervisor that chooses a disk's backing itself passes `check_backing=False`. One that
    enforces `io.limit` itself passes `enforce_io_limit=False`.
    """
    if not policy:
        return weights.by_default(GuestStorage(guest, None, host, find_cap))
    has_io_limit = enforce_io_limit and policy.settings.get("io", {}).get("limit")
    storage = GuestStorage(guest, policy, host, find_cap, bool(has_io_limit or policy.group_limit))
    settings = weights.assess(storage, policy) if policy.is_weighted else []
    if policy.settings.get("io", {}).get("minimum"):
        from vm_iopolicy.engine.settings import minimums

        settings += minimums.assess(storage, policy)
    settings += shared_limits.of_group(storage, policy)
    if enforce_io_limit:
        settings += shared_limits.of_domain(storage, policy)
    settings += weights.by_default(storage, targets_of(settings))
    if policy.settings.get("io", {}).keys() & {"io_class", "priority"}:
        from vm_iopolicy.engine.settings import io_class

        settings += io_class.assess(storage, policy)
    for disk in guest.disks:
        disk_settings = policy.disk(disk.name, disk.removable)
        local = disks.locate(disk.data.path) if disk.data.path else None
        if "read_ahead" in disk_settings:
            settings.append(_read_ahead(disk, local, disk_settings["read_ahead"]))
        if check_backing and disk_settings.get("backing", "auto") != "auto":
            settings.append(_backing(disk, local, disk_settings["backing"]))
    return settings


def _read_ahead(disk: GuestDisk, storage: Storage | None, size: int) -> Requirement:
    key, wanted = f"disks.{disk.name}.read_ahead", spelling.size(size)
    if not storage:
        return Requirement(key, wanted, (), NOT_APPLICABLE, "it has no device on this host")
    if storage.kind == "block" and storage.device and not storage.is_partition:
        target = Target(
            disk_knobs.ReadAhead.of(storage.device), disk_knobs.ReadAhead.in_whole_pages(size)
        )
        return Requirement(key, wanted, [target], read_at_open=not disk.direct)
    if disk.direct:
        return Requirement(key, wanted, (), NOT_APPLICABLE, "direct I/O reads nothing ahead")
    if storage.kind == "missing":
        return Requirement(key, wanted, (), UNENFORCEABLE, storage.obstacle or "")
    whole = "disk" if storage.is_partition else "filesystem"
    why = f"read-ahead can be set only for the whole {whole} beneath it; use cache: none, or an LV"
    return Requirement(key, wanted, (), UNENFORCEABLE, why)


def _backing(disk: GuestDisk, storage: Storage | None, wanted: str) -> Requirement:
    key = f"disks.{disk.name}.backing"
    if storage and storage.kind == "missing":
        return Requirement(key, wanted, (), UNENFORCEABLE, storage.obstacle or "")
    if not storage and disk.removable:
        return Requirement(key, wanted, (), NOT_APPLICABLE, "the drive is empty")
    if not storage:
        found, what = "tap", f"{disk.kind} storage"
    elif storage.kind == "file":
        found, what = "tap", "an image file"
    else:
        found, what = ("loop", "a loop device") if storage.is_loop else ("phy", "a block device")
    if found == wanted:
        return Requirement(key, wanted, (), ENFORCED, f"it is {what}")
    return Requirement(key, wanted, (), UNENFORCEABLE, f"it is {what}, which is {found}")
