"""What fio runs on: scratch space, or a whole disk that is open for reading only."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block.disks import Disk


class FioTarget(NamedTuple):
    descriptor: int
    size: int
    disks: tuple[Disk, ...]
    description: str
    is_read_only: bool = False


@contextmanager
def whole_disk(disk: Disk) -> Iterator[FioTarget]:
    with open(kernel_files.path(f"/dev/{disk.name}"), "rb", buffering=0) as device:
        size = device.seek(0, os.SEEK_END)
        yield FioTarget(device.fileno(), size, (disk,), f"all of {disk.name}", is_read_only=True)
