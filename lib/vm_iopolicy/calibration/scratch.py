"""Allocates scratch space, which is the only thing that calibration ever writes to."""

from __future__ import annotations

import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from vm_iopolicy.calibration import lvm
from vm_iopolicy.calibration.fio_target import FioTarget
from vm_iopolicy.host.block.direct_io import FS_NOCOW_FL
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.units import MIB, round_up

SMALLEST = 64 * MIB
DEFAULT = 4096 * MIB
FS_IOC_SETFLAGS = 0x40006602 | struct.calcsize("l") << 16


class ScratchFolder(NamedTuple):
    path: str
    filesystem: str


class ScratchLocation(NamedTuple):
    """A volume group or a filesystem in which scratch space can be allocated."""

    source: lvm.PhysicalVolume | ScratchFolder
    free: int
    disks: tuple[Disk, ...]

    def __str__(self) -> str:
        if isinstance(self.source, ScratchFolder):
            return f"the filesystem at {self.source.path}"
        return f"volume group {self.source.group} on {self.source.path}"

    def size_for(self, wanted: int | None) -> int:
        """Return the size to allocate: at most half the free space, so that images can grow."""
        unit = MIB if isinstance(self.source, ScratchFolder) else max(self.source.extent, MIB)
        size = round_up(wanted, unit) if wanted else min(DEFAULT, self.free // 2) // unit * unit
        if not SMALLEST <= size <= self.free // 2:
            raise Refused(
                f"{self} has {self.free // MIB} MiB free, and {max(size, SMALLEST) // MIB} MiB "
                "of scratch space would take more than half of that"
            )
        return size


@contextmanager
def allocate(place: ScratchLocation, size: int) -> Iterator[FioTarget]:
    with ExitStack() as undo:
        if isinstance(place.source, ScratchFolder):
            # The file has no name, so not even kill -9 or a power cut can leave it behind.
            descriptor = os.open(place.source.path, os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600)
            undo.callback(os.close, descriptor)
            if place.source.filesystem == "btrfs":
                # Copy-on-write would turn random writes into sequential ones.
                fcntl.ioctl(descriptor, FS_IOC_SETFLAGS, struct.pack("l", FS_NOCOW_FL))
            os.posix_fallocate(descriptor, 0, size)
        else:
            # Register the removal first, because an lvcreate that fails may still leave its volume.
            undo.callback(lvm.remove_scratch)
            descriptor = os.open(lvm.create_scratch(place.source, size), os.O_RDONLY)
            undo.callback(os.close, descriptor)
        yield FioTarget(descriptor, size, place.disks, str(place))
