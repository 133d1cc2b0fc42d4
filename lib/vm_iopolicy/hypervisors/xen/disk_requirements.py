"""Works out what a policy's `backing`, `cache` and disk spec flags require of one Xen disk."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, NamedTuple

from vm_iopolicy.engine.findings import ENFORCED, NOT_APPLICABLE, UNENFORCEABLE, State
from vm_iopolicy.host.block import direct_io, disks
from vm_iopolicy.hypervisors import redact, unhandled_keys
from vm_iopolicy.hypervisors.xen import backend_obstacles, guest_devices
from vm_iopolicy.hypervisors.xen.guest_devices import ELSEWHERE, LOOP, PHY, TAP, XenDisk
from vm_iopolicy.policy.runtime.setting_table import DISK_SPEC_FLAGS

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.setting_types import DiskSettings

DIRECT = {"none": True, "directsync": True, "writeback": False}
NOT_IN_DOM0 = "neither blkback nor QEMU serves it in dom0"
EMPTY = "the drive is empty"
BACKING_NAMES = {
    PHY: "blkback on a block device",
    LOOP: "blkback on a loop device",
    TAP: "QEMU's qdisk",
}


class DiskRequirement(NamedTuple):
    """What one key requires of a disk. `key` is its name inside `disks.DISK`."""

    key: str
    wanted: str
    fields: dict[str, Any]  # The values that these fields of `XenDisk` must have.
    state: State = ENFORCED  # The state of the key once the disk has those values.
    reason: str = ""
    # Whether to turn direct I/O on or off for the loop device or qdisk, once that exists.
    direct: bool | None = None

    def shortfall(self, disk: XenDisk) -> str | None:
        """Describe what the disk has instead of the required fields. None if it has them."""
        for field, value in self.fields.items():
            if (found := getattr(disk, field)) == value:
                continue
            if field == "backing":
                return disk.backing
            return "direct-io-safe" if field == "direct" else f"{field} {'on' if found else 'off'}"
        return None


def requirements_of(
    disk: XenDisk, settings: DiskSettings, running: bool, here: bool = True
) -> list[DiskRequirement]:
    """Return a requirement for each key of the disk that concerns its backend.

    If `here` is false, the disk may be meant for another host, which has other packages.
    """
    named: dict[str, Any] = {**settings}
    keys = [key for key in ("backing", "cache", *DISK_SPEC_FLAGS) if key in named]
    unhandled = [
        DiskRequirement(key.removeprefix(f"disks.{disk.name}."), wanted, {}, state, reason)
        for key, wanted, state, reason, *_ in unhandled_keys.of_disk("xen", disk.name, settings)
    ]
    if not disk.target or disk.backing == ELSEWHERE:
        state: State = UNENFORCEABLE if disk.target else NOT_APPLICABLE
        why = NOT_IN_DOM0 if disk.target else EMPTY
        everything = [*(DiskRequirement(key, named[key], {}) for key in keys), *unhandled]
        return [requirement._replace(state=state, reason=why) for requirement in everything]
    found = []
    backing = disk.backing
    direct = DIRECT.get(settings.get("cache", ""), True if "backing" in keys else None)
    if wanted := settings.get("backing"):
        found.append(_backing(disk, wanted, bool(direct), here))
        if not running:
            backing = found[0].fields.get("backing", backing)
    if cache := settings.get("cache"):
        found.append(_cache(disk, backing, cache))
    for key, flag in DISK_SPEC_FLAGS.items():
        if key not in named:
            continue
        if flag.needs_writable_disk and not disk.writable:
            found.append(
                DiskRequirement(key, named[key], {}, NOT_APPLICABLE, "the disk is read-only")
            )
        else:
            found.append(DiskRequirement(key, named[key], {flag.field: named[key] == flag.on}))
    return found + unhandled


def spec_edit(disk: XenDisk, requirements: list[DiskRequirement]) -> dict[str, Any]:
    """Return the fields of xl's disk spec that must change to meet these requirements."""
    fields = {
        field: value for requirement in requirements for field, value in requirement.fields.items()
    }
    edit = {f: value for f, value in fields.items() if getattr(disk, f) != value}
    backing = edit.pop("backing", None)
    if backing == TAP:
        # xl refuses a script beside qdisk. The script here can only be Xen's own or ours.
        edit |= {"backendtype": "qdisk", "script": None}
    elif backing:
        edit["backendtype"] = "phy"
    return edit


def _backing(disk: XenDisk, wanted: str, direct: bool, here: bool) -> DiskRequirement:
    backing = disk.backing if wanted == "auto" else wanted
    if backing != disk.backing and (obstacle := _obstacle(disk, backing, here)):
        return DiskRequirement("backing", wanted, {}, UNENFORCEABLE, obstacle)
    requirement = _with_direct(
        DiskRequirement("backing", wanted, {"backing": backing}), disk, backing, direct
    )
    if requirement.state != ENFORCED:
        return requirement
    through = "" if backing == PHY else ", with direct I/O" if direct else ", cached by dom0"
    return requirement._replace(reason=BACKING_NAMES[backing] + through)


def _cache(disk: XenDisk, backing: str, cache: str) -> DiskRequirement:
    if cache not in DIRECT:
        why = "Xen has only direct I/O (none) and dom0's page cache (writeback)"
        return DiskRequirement("cache", cache, {}, NOT_APPLICABLE, why)
    if backing == PHY and not DIRECT[cache]:
        why = "blkback on a block device never uses dom0's page cache"
        return DiskRequirement("cache", cache, {}, NOT_APPLICABLE, why)
    why = "direct I/O; the guest still has to flush" if cache == "directsync" else ""
    if DIRECT[cache] and disk.writable and direct_io.writes_are_cached(disk.target):
        why = direct_io.CACHED_BY_BTRFS
    return _with_direct(
        DiskRequirement("cache", cache, {}, ENFORCED, why), disk, backing, DIRECT[cache]
    )


def _with_direct(
    requirement: DiskRequirement, disk: XenDisk, backing: str, direct: bool
) -> DiskRequirement:
    """Add to a requirement that the disk uses direct I/O, or that it does not."""
    if backing == PHY:
        return requirement
    if direct and (obstacle := _direct_obstacle(disk, backing)):
        return requirement._replace(state=UNENFORCEABLE, reason=obstacle)
    if backing == TAP and disk.direct and not direct:
        # direct-io-safe also turns on native AIO, and then QEMU cannot turn direct I/O off live.
        return requirement._replace(fields={**requirement.fields, "direct": False})
    return requirement._replace(direct=direct)


def _obstacle(disk: XenDisk, backing: str, here: bool) -> str | None:
    """Return why the disk cannot move to this backing, or None if it can."""
    if disk.script:
        return f"the script {os.path.basename(disk.script)} provides this disk"
    if backing == TAP:
        return backend_obstacles.qdisk_obstacle(disk, here)
    if disk.format != "raw":
        return f"only QEMU can serve {disk.format}; use backing: tap"
    if not disk.target.startswith("/"):
        return f"only QEMU can open {redact.disk_target(disk.target)}; use backing: tap"
    if disk.removable:
        return "a CD-ROM that QEMU serves stays with QEMU"
    if guest_devices.blkback_backing(disk.target) == backing:
        return backend_obstacles.blkback_obstacle(disk, here)
    if backing == PHY:
        return "the disk is an image file; use backing: loop or tap"
    return "the disk is a block device; use backing: phy or tap"


def _direct_obstacle(disk: XenDisk, backing: str) -> str | None:
    """Return why the disk cannot have direct I/O with this backing, or None if it can."""
    image = disk.target
    if backing == TAP and not image.startswith("/"):
        return f"QEMU reaches {redact.disk_target(image)} by a protocol of its own"
    if disk.device:
        image = disks.loop_image(disk.device) or image
    if obstacle := direct_io.read_obstacle(image):
        return obstacle
    if disk.writable and (obstacle := direct_io.write_obstacle(image)):
        return obstacle
    is_written_raw = backing == TAP and disk.writable and disk.format == "raw"
    if is_written_raw and (obstacle := direct_io.size_obstacle(image)):
        return obstacle
    if backing == LOOP and (beneath := disks.locate(image).device):
        sector, own = map(backend_obstacles.sector_size, (beneath.name, disk.device))
        if sector > own:
            return f"{beneath.name} has {sector}-byte sectors, and the loop device {own}-byte ones"
    return None
