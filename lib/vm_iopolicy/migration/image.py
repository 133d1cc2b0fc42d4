"""The description of one image. It is stored in both journals, so its field names are a format."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from vm_iopolicy.hypervisors.migration_driver import known_fields
from vm_iopolicy.migration.copier.disks import Disk

# How an image reaches the destination.
COPIED = "copied"  # Our copier sends it, and nothing writes to it meanwhile.
MIRRORED = "mirrored"  # Our copier sends it, and the kernel mirrors the guest's writes.
BY_QEMU = "qemu"  # QEMU copies and mirrors it, and our copier compares it.
WITH_MEMORY = "memory"  # QEMU sends it as part of the running guest's state.
PRESENT = "present"  # The destination has a read-only image with the same content.
SHARED = "shared"  # Both hosts use the same storage.
# The methods for which we create the image on the destination.
CREATED = (COPIED, MIRRORED, BY_QEMU)


class Image(NamedTuple):
    source: str  # Its path on each host.
    target: str
    method: str
    size: int
    allocated: int  # The bytes that it takes up on the source.
    identity: str  # On the source: an LV's UUID, a LUN's WWID or a file's inode number.
    is_own: bool  # The guest writes to it, so the source's copy is deleted at the end.
    format: str = "raw"
    disk: str | None = None  # The guest's name for the disk whose top image it is.
    is_state: bool = False  # It holds UEFI variables or a TPM's state.
    target_exists: bool = False  # The destination had something at that path before.
    volume: str | None = None  # The VG/LV on the source, if it is a logical volume.
    target_volume: str | None = None
    owner: Sequence[Any] = ()  # A file's user, group and mode.
    backing: Sequence[str] = ()  # The path on the destination, and the format, of the next image.
    # For a qcow2 image that QEMU copies: the size that the guest sees, and qemu-img's options.
    virtual_size: int = 0
    options: str = ""

    @classmethod
    def of(cls, record: dict[str, Any]) -> Image:
        return cls(**known_fields(cls, record))

    @property
    def is_file(self) -> bool:
        return bool(self.owner)

    @property
    def is_written(self) -> bool:
        """Whether the migration writes to the target."""
        return self.method not in (PRESENT, SHARED)

    def incoming_path(self, migration_id: str) -> str:
        """Return where the copy is written. A file gets its real name only when it is complete."""
        if not self.is_file:
            return self.target
        folder, name = os.path.split(self.target)
        return f"{folder}/.{name}.incoming-{migration_id[:8]}"

    def as_disk(self, path: str) -> Disk:
        """QEMU lays its copy of a qcow2 image out differently, so only the content is compared."""
        if self.virtual_size:
            return Disk(path, self.virtual_size, self.format)
        return Disk(path, self.size)
