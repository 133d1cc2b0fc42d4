"""Finds the disks that the DISK argument means, and a safe place for scratch space on each."""

from __future__ import annotations

import os
import stat
from typing import NamedTuple

from vm_iopolicy.calibration import lvm
from vm_iopolicy.calibration.scratch import ScratchFolder, ScratchLocation
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disks, mounts
from vm_iopolicy.host.block.disks import BLOCK, Disk, Storage
from vm_iopolicy.util.errors import Refused

FILESYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs")
# LVM's names for the hidden layers of thin, VDO, snapshot and cached volumes.
INDIRECT_LAYERS = ("_tdata", "_vdata", "-real", "-cow", "_corig", "_wcorig")
XEN_BACKENDS = "/sys/bus/xen-backend/devices"


class Selection(NamedTuple):
    """The disks to calibrate, and the volume group or folder by which they were named."""

    disks: tuple[Disk, ...]
    group: str | None = None
    folder: str | None = None


class Job(NamedTuple):
    place: ScratchLocation
    size: int
    disks: list[Disk]


def plan(name: str, size: int | None) -> list[Job]:
    """Choose scratch space for each disk, without changing anything.

    The members of a RAID array share one job.
    """
    volumes = lvm.physical_volumes()
    selection = _resolve(name, volumes)
    places, unsuitable = _find_places(selection, volumes)
    jobs: dict[ScratchLocation, Job] = {}
    for disk in selection.disks:
        reasons = [reason for beneath, reason in unsuitable if disk in beneath]
        for place in (place for place in places if disk in place.disks):
            try:
                jobs.setdefault(place, Job(place, place.size_for(size), [])).disks.append(disk)
                break
            except Refused as error:
                reasons.append(error.message)
        else:
            cause = "; ".join(reasons) or "it holds no volume group and no mounted filesystem"
            raise Refused(
                f"there is no scratch space on {disk.name}: {cause}",
                "calibrate writes only to free space in a volume group or a mounted filesystem",
            )
    return list(jobs.values())


def _resolve(name: str, volumes: list[lvm.PhysicalVolume]) -> Selection:
    group = name.removeprefix("/dev/").rstrip("/")
    if members := [volume.path for volume in volumes if volume.group == group]:
        return Selection(_disks_of([disks.locate(path) for path in members]), group=group)
    if "/" not in name and kernel_files.exists(f"{BLOCK}/{name}/dev"):
        return Selection(_disks_of([disks.locate_device(name)]))
    storage = disks.locate(name)
    if storage.kind == "missing":
        raise Refused(
            f"{name!r} is not a device, a volume group or a path", "lsblk and vgs list them"
        )
    if storage.kind == "block":
        return Selection(_disks_of([storage]))
    path = os.path.realpath(name)
    return Selection(
        _disks_of([storage]), folder=path if os.path.isdir(path) else os.path.dirname(path)
    )


def _disks_of(storages: list[Storage]) -> tuple[Disk, ...]:
    for storage in storages:
        if storage.obstacle:
            raise Refused(f"weights cannot be enforced there with any model: {storage.obstacle}")
    return tuple(dict.fromkeys(disk for storage in storages for disk in storage.disks))


def _find_places(
    selection: Selection, volumes: list[lvm.PhysicalVolume]
) -> tuple[list[ScratchLocation], list[tuple[tuple[Disk, ...], str]]]:
    """Return the usable places on the selected disks, best first, and why others are unusable."""
    places, unsuitable = [], []
    sources: list[lvm.PhysicalVolume | ScratchFolder] = [*volumes, *_folders(selection)]
    for source in sources:
        storage = disks.locate(source.path)
        if storage.device is None or not set(storage.disks) & set(selection.disks):
            continue
        if isinstance(source, ScratchFolder):
            usage = os.statvfs(source.path)
            place = ScratchLocation(source, usage.f_bavail * usage.f_frsize, storage.disks)
            reason_against = "is read-only" if usage.f_flag & os.ST_RDONLY else None
        else:
            place = ScratchLocation(source, source.free, storage.disks)
            reason_against = _reason_against(source, storage, selection)
        if storage.obstacle:
            reason_against = f"cannot be used, because {storage.obstacle}"
        elif _is_indirect(storage.device.name):
            # Writing there could fill a pool or a snapshot that guests depend on.
            reason_against = "is on a thin, cached, snapshotted or loop device"
        if reason_against:
            unsuitable.append((storage.disks, f"{place} {reason_against}"))
        else:
            places.append(place)
    return sorted(places, key=lambda place: _rank(place, selection)), unsuitable


def _rank(place: ScratchLocation, selection: Selection) -> tuple[bool, int, bool, int]:
    """Prefer the place that was named, then fewer disks, then a volume group, then more space."""
    if isinstance(place.source, ScratchFolder):
        return place.source.path != selection.folder, len(place.disks), True, -place.free
    return place.source.group != selection.group, len(place.disks), False, -place.free


def _folders(selection: Selection) -> list[ScratchFolder]:
    found = {mount.point: mount.filesystem for mount in mounts.table()}
    if selection.folder and (mount := mounts.mount_of(selection.folder)):
        found[selection.folder] = mount.filesystem
    return [
        ScratchFolder(path, filesystem)
        for path, filesystem in found.items()
        if filesystem in FILESYSTEMS and os.path.isdir(path)
    ]


def _reason_against(
    volume: lvm.PhysicalVolume, storage: Storage, selection: Selection
) -> str | None:
    """Return why the volume must not be used, if there is a reason.

    The host also sees a volume group inside a disk that belongs to a guest. Writing to such a group
    corrupts the guest's data.
    """
    if not volume.writable:
        return "is not open for allocation"
    layers = _stack(os.path.basename(os.path.realpath(volume.path)))
    if user := _direct_user(layers + [disk.name for disk in storage.disks]):
        return f"may be a guest's own, since {user} has the device open"
    active = [logical.active for logical in lvm.logical_volumes() if logical.group == volume.group]
    if active and not any(active) and volume.group != selection.group:
        return "has no active volume, so it may be a guest's or another host's (name it to use it)"
    return None


def _direct_user(names: list[str]) -> str | None:
    """Describe a Xen backend or a process that can write to one of these block devices."""
    numbers = set()
    for name in names:
        major, minor = kernel_files.read(f"{BLOCK}/{name}/dev").split(":")
        numbers.add(os.makedev(int(major), int(minor)))
    for backend in kernel_files.entries(XEN_BACKENDS):
        served = kernel_files.read_optional(f"{XEN_BACKENDS}/{backend}/physical_device")
        if served in [f"{os.major(number):x}:{os.minor(number):x}" for number in numbers]:
            return f"Xen's {backend}"
    for pid in filter(str.isdigit, kernel_files.entries("/proc")):
        if numbers & _devices_written_by(pid):
            return f"process {pid} ({kernel_files.read_optional(f'/proc/{pid}/comm')})"
    return None


def _devices_written_by(pid: str) -> set[int]:
    found = set()
    for descriptor in kernel_files.entries(f"/proc/{pid}/fd"):
        link = kernel_files.path(f"/proc/{pid}/fd/{descriptor}")
        try:
            # Check the name first, because a stat of a file on a dead NFS server never returns.
            if "/dev/" in os.readlink(link) and os.lstat(link).st_mode & stat.S_IWUSR:
                opened = os.stat(link)
                if stat.S_ISBLK(opened.st_mode):
                    found.add(opened.st_rdev)
        except OSError:
            continue  # Closed since it was listed.
    return found


def _is_indirect(name: str) -> bool:
    return any(
        layer.startswith(("loop", "bcache"))
        or (kernel_files.read_optional(f"{BLOCK}/{layer}/dm/name") or "").endswith(INDIRECT_LAYERS)
        for layer in _stack(name)
    )


def _stack(name: str) -> list[str]:
    """Return the names of the device and of all the devices beneath it."""
    beneath = kernel_files.entries(f"{BLOCK}/{name}/slaves")
    return [name, *(layer for member in beneath for layer in _stack(member))]
