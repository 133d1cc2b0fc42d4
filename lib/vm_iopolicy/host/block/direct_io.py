"""Checks whether a guest's image can be opened with direct I/O, and whether that is safe."""

from __future__ import annotations

import errno
import os
import sys

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disks, mounts
from vm_iopolicy.util.units import SECTOR, round_up

# The alignments that QEMU tries. It takes the largest if a read of one byte succeeds.
ALIGNMENTS = (1, 512, 1024, 2048, 4096)
FS_IOC_GETFLAGS, FS_NOCOW_FL = 0x80086601, 0x00800000
# Linux commit 968f19c5b1b7 makes btrfs cache the direct writes to a file that has checksums.
FIXED_IN_MAINLINE, FIXED_IN_STABLE = (6, 15), {(6, 12): 77}
CACHED_BY_BTRFS = "btrfs still caches the writes, because the file has checksums"


def read_obstacle(path: str | None) -> str | None:
    """Return why a file cannot be opened with direct I/O at all."""
    return None if opens_direct(path) else f"the filesystem of {path} has no direct I/O"


def write_obstacle(path: str | None) -> str | None:
    """Return why direct writes would put the file's data at risk."""
    if _btrfs_caches_writes() or not _has_checksums(path):
        return None
    return (
        f"{path} is on btrfs with checksums, where this kernel's direct writes can store wrong "
        "checksums; copy the image into a folder that has had chattr +C"
    )


def size_obstacle(path: str | None) -> str | None:
    """Return why QEMU would refuse to write to this raw image with direct I/O."""
    try:
        if not path or not disks.is_file(path):
            return None
        size = round_up(os.path.getsize(path), SECTOR)
        if size % ALIGNMENTS[-1] == 0 or size % (alignment := _alignment(path)) == 0:
            return None
    except OSError:
        return None
    return (
        f"direct I/O on {path} needs a size that is a multiple of {alignment}; "
        f"grow the image to {round_up(size, ALIGNMENTS[-1])} bytes"
    )


def writes_are_cached(path: str | None) -> bool:
    """Return whether the filesystem turns direct writes to this file into cached ones."""
    return _btrfs_caches_writes() and _has_checksums(path)


def opens_direct(path: str | None) -> bool:
    """Return False for a file that cannot be opened with direct I/O, which would fail a start."""
    if path and disks.is_file(path):
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_DIRECT | os.O_NONBLOCK))
        except OSError as error:
            return error.errno != errno.EINVAL
    return True


def _has_checksums(path: str | None) -> bool:
    """Return whether this is a btrfs file with data checksums.

    The mount option nodatasum proves nothing, because it does not change existing files.
    """
    mount = mounts.mount_of(path) if path and disks.is_file(path) else None
    return bool(path and mount and mount.filesystem == "btrfs" and not _flags(path) & FS_NOCOW_FL)


def _btrfs_caches_writes() -> bool:
    series, patch = kernel_files.release()
    return series >= FIXED_IN_MAINLINE or patch >= FIXED_IN_STABLE.get(series, sys.maxsize)


def _alignment(path: str) -> int:
    """Probe as QEMU does. A read of one byte succeeds on NFS, on tmpfs, and in a hole on ext4."""
    import mmap

    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT | os.O_NONBLOCK)
    try:
        with mmap.mmap(-1, ALIGNMENTS[-1]) as page:
            for alignment in ALIGNMENTS:
                with memoryview(page)[:alignment] as buffer:
                    if _can_read(descriptor, buffer):
                        return alignment if alignment > 1 else ALIGNMENTS[-1]
    finally:
        os.close(descriptor)
    return ALIGNMENTS[-1]


def _can_read(descriptor: int, buffer: memoryview) -> bool:
    try:
        os.preadv(descriptor, [buffer], 0)
    except OSError as error:
        return error.errno != errno.EINVAL
    return True


def _flags(path: str) -> int:
    """Return the attributes that lsattr shows, or 0 if they cannot be read."""
    import fcntl

    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            answer = fcntl.ioctl(descriptor, FS_IOC_GETFLAGS, bytes(8))
        finally:
            os.close(descriptor)
    except OSError:
        return 0
    return int.from_bytes(answer[:4], sys.byteorder)
