"""Reads the label of an LVM physical volume directly from its device."""

from __future__ import annotations

from vm_iopolicy.storage import block_io

LABEL = 512  # The offset of LVM's label.


def physical_uuid(path: str) -> str | None:
    """Return the UUID in the device's LVM label, without dashes, or None if it has no label."""
    with block_io.opened(path) as device:
        label = bytes(device.read(0, 4096))[LABEL:]
    return label[32:64].decode(errors="replace") if label.startswith(b"LABELONE") else None
