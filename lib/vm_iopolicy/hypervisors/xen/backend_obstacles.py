"""Checks whether a Xen disk can move between the two backends, blkback and QEMU's qdisk.

In these functions, `here` is false if the disk may be meant for another host.
"""

from __future__ import annotations

import os
import re
import stat
from typing import TYPE_CHECKING

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disks, mounts
from vm_iopolicy.host.hung_storage import Hung
from vm_iopolicy.util.units import SECTOR

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.xen.guest_devices import XenDisk
    from vm_iopolicy.hypervisors.xen.xl.config import Config

QEMUS = ("/usr/libexec/xen-qemu-system-i386", "/usr/lib/xen/bin/qemu-system-i386")
QEMU_VDEV = re.compile(r"(xvd|hd|sd)[a-z]+[0-9]*|d[0-9]+(p[0-9]+)?")
ANY_WRITE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def qdisk_obstacle(disk: XenDisk, here: bool) -> str | None:
    """Return why QEMU could not serve a disk that blkback serves now, or None if it could."""
    if here and not any(map(kernel_files.exists, QEMUS)):
        return "tap needs QEMU; run: apt install qemu-system-xen"
    if not QEMU_VDEV.fullmatch(disk.name):
        return f"QEMU does not take the vdev {disk.name}; write it as a name such as xvda"
    return _sector_obstacle(disk) or (_config_obstacle(disk.config, here) if disk.config else None)


def blkback_obstacle(disk: XenDisk, here: bool) -> str | None:
    """Return why blkback could not serve a raw disk that QEMU serves now, or None if it could.

    Xen's block script makes checks that QEMU does not make.
    """
    if not here:
        return None
    if mount := mounts.hung_mount(disk.target):
        raise Hung(f"{mount.point} does not answer")
    if disk.writable and _is_read_only_file(disk.target):
        return f"Xen's block script refuses to write to {disk.target}, whose mode is read-only"
    if user := _mount_point(disk) or _other_guest(disk):
        return f"Xen's block script refuses a disk that is shared, and {user} has this one too"
    return _sector_obstacle(disk)


def sector_size(device: str | None) -> int:
    return int(
        kernel_files.read_optional(f"{disks.BLOCK}/{device}/queue/logical_block_size") or SECTOR
    )


def _config_obstacle(config: Config, here: bool) -> str | None:
    """Return the setting in the config that would stop QEMU from starting.

    A PV guest has no QEMU until a disk needs one, so it may have started with such a setting.
    """
    if (config.string("dm_restrict") or "0").strip("0x"):
        return "Xen does not support QEMU's qdisk together with dm_restrict"
    if config.string("device_model_version") == "qemu-xen-traditional":
        return "the config asks for qemu-xen-traditional, which Debian does not have"
    program = config.string("device_model_override")
    if here and program and not os.path.exists(program):
        return f"the config's device_model_override, {program}, is missing"
    return None


def _sector_obstacle(disk: XenDisk) -> str | None:
    storage = disks.locate(disk.target)
    if storage.kind != "block" or not storage.device:
        return None
    if (sector := sector_size(storage.device.name)) == SECTOR:
        return None
    return (
        f"blkback shows the guest the device's {sector}-byte sectors and QEMU {SECTOR}-byte "
        "ones, so the guest would not find its partitions"
    )


def _is_read_only_file(path: str) -> bool:
    return os.path.isfile(path) and not os.stat(path).st_mode & ANY_WRITE


def _mount_point(disk: XenDisk) -> str | None:
    """Return where dom0 has mounted the disk.

    Xen's script accepts two readers, but dom0 can remount the filesystem for writing at any time.
    """
    target = os.path.realpath(disk.target)
    for mount in mounts.table():
        if (
            mount.source.startswith("/dev/")
            and os.path.realpath(kernel_files.path(mount.source)) == target
        ):
            return f"dom0's {mount.point}"
    return None


def _other_guest(disk: XenDisk) -> str | None:
    """Return another config in the same folder that has this disk, if either guest writes to it."""
    from vm_iopolicy.hypervisors.xen.xl import config_files

    if not (disk.config and os.path.isfile(disk.config.origin)):
        return None
    target = os.path.realpath(disk.target)
    for other in config_files.scan([os.path.dirname(disk.config.origin) or "."]).configs:
        for spec in other.disks if other.name != disk.config.name else ():
            is_written = disk.writable or (spec.writable and not spec.cdrom)
            if is_written and spec.target and os.path.realpath(spec.target) == target:
                return other.origin
    return None
