"""Copies a stopped guest's disks into two-tier volumes, or out of them. The originals are kept."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from vm_iopolicy.host import commands
from vm_iopolicy.hypervisors.migration_driver import OFF, Drive, MigrationDriver
from vm_iopolicy.state import inhibit
from vm_iopolicy.storage import block_io, volumes
from vm_iopolicy.storage.lvm import HOST
from vm_iopolicy.util.errors import Error, Refused, RolledBack
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.units import round_size

Report = Callable[[str], None]


class Converted(NamedTuple):
    disk: str
    original: str
    path: str
    size: int


def adopt(
    driver: MigrationDriver,
    paths: Paths,
    domain: str,
    names: list[str],
    where: volumes.VolumePlacement,
    read_ahead: int | None,
    report: Report,
) -> Iterator[Converted]:
    """Copy plain disks into two-tier volumes, and change the guest's definition to use them."""
    with _stopped(driver, paths, domain, names, two_tier=False) as drives:
        sizes = [_size(drive) for drive in drives]
        room = sum(size + (where.extent or volumes.EXTENT) for size in sizes)
        volumes.check_pool(domain, where, room)
        for drive, size in zip(drives, sizes, strict=True):
            made = volumes.create(domain, drive.name, size, where, read_ahead, room, zeroed=False)
            try:
                _transfer(driver, domain, drive, made.path, report)
            except BaseException:
                volumes.discard(volumes.owned(domain), made)
                raise
            driver.set_disk_device(domain, drive.name, made.path)
            yield Converted(drive.name, drive.path, made.path, made.size)


def release(
    driver: MigrationDriver,
    paths: Paths,
    domain: str,
    names: list[str],
    group: str | None,
    report: Report,
) -> Iterator[Converted]:
    """Copy two-tier disks into plain LVs, and change the guest's definition to use them."""
    outer = volumes.owned(domain)
    group = group or outer.group
    with _stopped(driver, paths, domain, names, two_tier=True) as drives:
        for drive in drives:
            name = f"{outer.name.removeprefix(volumes.PREFIX)}-{drive.name}"
            path, size = f"/dev/{group}/{name}", _size(drive)
            HOST.create(group, name, f"--size={size}b")
            try:
                _transfer(driver, domain, drive, path, report)
            except BaseException:
                HOST.run("lvremove", "--yes", f"{group}/{name}")
                raise
            driver.set_disk_device(domain, drive.name, path)
            yield Converted(drive.name, drive.path, path, size)


@contextmanager
def _stopped(
    driver: MigrationDriver, paths: Paths, domain: str, names: list[str], two_tier: bool
) -> Iterator[list[Drive]]:
    """Yield the disks to convert, and inhibit the guest's start in the meantime."""
    with inhibit.while_running(paths, domain, "its disks are being copied"):
        manifest = driver.describe_guest(domain)
        if manifest.state != OFF:
            raise Refused(f"{domain} is running", "shut it down first")
        if manifest.ties:
            raise Refused(f"{domain} {manifest.ties[0]}")
        convertible = {
            drive.name: drive
            for drive in manifest.drives
            if drive.is_local and not drive.removable and not drive.shared
            if volumes.holds(domain, drive.path) == two_tier
        }
        kind = "two-tier disk" if two_tier else "plain local disk"
        if wrong := [name for name in names if name not in convertible]:
            raise Refused(f"{domain} has no {kind} {wrong[0]}")
        if not convertible:
            raise Refused(f"{domain} has no {kind}")
        drives = [convertible[name] for name in dict.fromkeys(names or convertible)]
        written = {os.path.realpath(drive.path) for drive in drives if drive.writable}
        for other, path in driver.named_disks():
            # The other domain would keep the original, and the two would no longer share data.
            if other != domain and os.path.realpath(path) in written:
                raise Refused(f"{path} is also a disk of {other}", "detach the disk from it first")
        yield drives


def _size(drive: Drive) -> int:
    if drive.format == "raw":
        with block_io.opened(drive.path) as device:
            return device.size
    return int(
        json.loads(_qemu_img("info", "--output=json", "-f", drive.format, drive.path))[
            "virtual-size"
        ]
    )


def _transfer(
    driver: MigrationDriver, domain: str, drive: Drive, path: str, report: Report
) -> None:
    """Copy and compare one disk. If the new volume is larger, the rest of it is zeroed."""
    size = _size(drive)
    try:
        if os.path.exists(drive.path) and not os.path.isfile(drive.path):
            _check_sectors(drive.path, path)
        report(f"{domain}: copying {drive.name}, {round_size(size)}, to {path}")
        if drive.format == "raw":
            _copy(drive.path, path)
        else:
            _copy_image(drive, path, size)
        report(f"{domain}: comparing {drive.name} with its copy")
        if drive.format == "raw":
            _compare(drive.path, path)
        else:
            _qemu_img("compare", "-T", "none", "-f", drive.format, "-F", "raw", drive.path, path)
        if driver.state(domain) != OFF:
            raise Error(f"{domain} was started during the copy")
    except (Error, OSError) as error:
        raise RolledBack(f"{error}; {drive.name} stays on {drive.path}") from None


def _check_sectors(old: str, new: str) -> None:
    before, after = block_io.sector_size(old), block_io.sector_size(new)
    if before != after:
        raise Error(f"{old} has {before}-byte sectors, and {new} {after}-byte ones")


def _copy(old: str, new: str) -> None:
    with block_io.opened(old) as source, block_io.opened(new, writable=True) as copy:
        for chunk in block_io.chunks(0, copy.size):
            copy.write(chunk[0], source.read(*chunk))
        copy.flush()


def _compare(old: str, new: str) -> None:
    with block_io.opened(old) as source, block_io.opened(new) as copy:
        for chunk in block_io.chunks(0, copy.size):
            if bytes(source.read(*chunk)) != bytes(copy.read(*chunk)):
                raise Error(f"the copy differs from the original near byte {chunk[0]}")


def _copy_image(drive: Drive, new: str, size: int) -> None:
    with block_io.opened(new, writable=True) as copy:
        end = size - size % block_io.CHUNK
        if end < copy.size:
            copy.zero(end, copy.size - end)
    _qemu_img("convert", "-n", "-t", "directsync", "-f", drive.format, "-O", "raw", drive.path, new)


def _qemu_img(*arguments: str) -> str:
    return commands.run("qemu-img", *arguments, timeout=None, package="qemu-utils")
