"""Finds out whether what the destination has at an image's path is that image, or a copy of it."""

from __future__ import annotations

import functools
import hashlib
import os
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager

from vm_iopolicy.host.block import disks
from vm_iopolicy.host.block import images as headers
from vm_iopolicy.migration.copier.disks import Disk, OpenDisks, Piece
from vm_iopolicy.migration.image import Image
from vm_iopolicy.storage import block_io, device_mapper, lvm, volumes
from vm_iopolicy.util import files

# These kinds of WWID are unique in the world. Others repeat a serial number that anybody can set.
UNIQUE = ("naa.", "eui.", "uuid.", "mpath-2", "mpath-3", "mpath-eui.", "mpath-uuid.")
MOST_CLUSTER_BITS = 21


def wwid(path: str) -> str:
    """Return the worldwide name of a whole LUN, or an empty text if it has none."""
    name = device_mapper.kernel_name(path)
    found = (disks.attribute(name, each) for each in ("dm/uuid", "wwid", "device/wwid"))
    return next((each for each in found if each.startswith(UNIQUE)), "")


@contextmanager
def marked(image: Image) -> Iterator[str]:
    """Put a new mark on the image's storage. Only a host that shares the storage can see it.

    A name or a UUID proves nothing, since hosts that were cloned from each other have the same.
    """
    mark = f"{volumes.TAG}probe.{os.urandom(8).hex()}"
    if image.volume:
        lvm.HOST.run("lvchange", f"--addtag={mark}", image.volume)
    else:
        os.close(os.open(_mark_beside(image.source, mark), os.O_WRONLY | os.O_CREAT, 0o600))
    try:
        yield mark
    finally:
        if image.volume:
            lvm.HOST.run("lvchange", f"--deltag={mark}", image.volume)
        else:
            files.remove(_mark_beside(image.source, mark))


def sees_mark(image: Image, mark: str) -> bool:
    """On the destination, return whether its image has the source's mark."""
    if image.is_file:
        return os.path.exists(_mark_beside(image.target, mark))
    return any(mark in each.tags and each.is_named_by(image.target) for each in lvm.HOST.volumes())


def _mark_beside(path: str, mark: str) -> str:
    folder, name = os.path.split(os.path.realpath(path))
    return f"{folder}/.{name}.{mark}"


@functools.cache
def fingerprint(path: str, is_overlay: bool) -> str:
    """Return a digest of a read-only image. Many guests of one run may have the same base.

    For a qcow2 overlay, the name and the format of its backing image are left out.
    """
    with block_io.opened(path) as device:
        size = device.size
        fields, skipped = _header_fields(device) if is_overlay else (b"", 0)
    whole = hashlib.sha256(b"%d " % size + fields)
    with closing(OpenDisks([Disk(path, size)], writable=False)) as opened:
        for piece in Piece(0, 0, size).split(block_io.CHUNK):
            if piece.offset < skipped:
                whole.update(opened.device(0).read(piece.offset, piece.length)[skipped:])
            else:
                whole.update(b" %d" % opened.digest(piece))
    return whole.hexdigest()


def _header_fields(device: block_io.Device) -> tuple[bytes, int]:
    """Return the fields of a qcow2 header that decide its content, and the size of its cluster.

    qemu-img writes the whole first cluster anew when it changes the backing name.
    """
    header = bytes(device.read(0, block_io.BLOCK))
    magic, version, cluster_bits = struct.unpack_from(">4sI12xI", header)
    if magic != headers.QCOW_MAGIC or cluster_bits > MOST_CLUSTER_BITS:
        return b"", 0
    # Bytes 8 to 20 locate the backing name. Version 3 adds 8 bytes of incompatible features.
    end = headers.VERSION_2_HEADER_BYTES + (8 if version > 2 else 0)
    return header[:8] + header[20:end], 1 << cluster_bits
