"""Finds out whether what the destination has at an image's path is that image, or a copy of it."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from vm_iopolicy.host.block import disks
from vm_iopolicy.migration.copier.disks import Disk, OpenDisks, Piece
from vm_iopolicy.migration.image import Image
from vm_iopolicy.storage import block_io, device_mapper, lvm, volumes
from vm_iopolicy.util import files

# These kinds of WWID are unique in the world. Others repeat a serial number that anybody can set.
UNIQUE = ("naa.", "eui.", "uuid.", "mpath-2", "mpath-3", "mpath-eui.", "mpath-uuid.")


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
def fingerprint(path: str) -> str:
    """Return a digest of a read-only image. Many guests of one run may have the same base."""
    with block_io.opened(path) as device:
        size = device.size
    whole = hashlib.sha256(b"%d" % size)
    with closing(OpenDisks([Disk(path, size)], writable=False)) as opened:
        for piece in Piece(0, 0, size).split(block_io.CHUNK):
            whole.update(b" %d" % opened.digest(piece))
    return whole.hexdigest()
