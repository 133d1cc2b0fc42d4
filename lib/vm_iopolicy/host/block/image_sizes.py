"""Finds the size that a guest sees for its disk, without asking the hypervisor."""

from __future__ import annotations

import stat

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disks, images
from vm_iopolicy.util.units import SECTOR


def of(path: str | None, image_format: str) -> int | None:
    """Return the size in bytes, or None if it cannot be read.

    The format must come from the domain's definition. It is never guessed, because a guest can
    write any header to a raw disk. Raise Hung if the storage does not answer, so that a limit which
    follows the size is not changed meanwhile.
    """
    try:
        if path and image_format == "raw":
            return _of_raw(path)
        if path and image_format in ("qcow2", "qcow"):
            header = images.first_bytes(path, 32)
            return int.from_bytes(header[24:]) if header.startswith(images.QCOW_MAGIC) else None
    except OSError:
        pass
    return None


def _of_raw(path: str) -> int | None:
    found = images.stat_of(path)
    if not stat.S_ISBLK(found.st_mode):
        return found.st_size if stat.S_ISREG(found.st_mode) else None
    return int(kernel_files.read(f"{disks.BLOCK}/{disks.name_of(found.st_rdev)}/size")) * SECTOR
