"""Reads disk images without waiting for hung storage, and follows a qcow2's backing chain."""

from __future__ import annotations

import os
import stat
import struct
from contextlib import suppress

from vm_iopolicy.host import hung_storage
from vm_iopolicy.host.block import disks, mounts
from vm_iopolicy.util.light_typing import NamedTuple

QCOW_MAGIC = b"QFI\xfb"
# The names are within the image's first cluster, which has this size by default.
HEADER_BYTES = 64 << 10
VERSION_2_HEADER_BYTES = 72
BACKING_FORMAT, DATA_FILE = 0xE2792ACA, 0x44415441
# libvirt refuses a longer chain.
LONGEST_CHAIN = 200
LONGEST_NAME = 4096


class Header(NamedTuple):
    backing_file: str | None = None  # A path, or the URI of a server.
    backing_format: str | None = None
    data_file: str | None = None


def header(path: str | None, image_format: str | None) -> Header:
    """Return the files that the image's header names.

    The format must come from the domain's definition. It is never guessed, because a guest can
    write any header to a raw disk.
    """
    if not path or not is_local(path) or image_format != "qcow2":
        return Header()
    try:
        return _parse(path, first_bytes(path, HEADER_BYTES))
    except (OSError, ValueError, struct.error, hung_storage.Hung):
        return Header()


def backing_files(path: str | None, image_format: str | None) -> list[str]:
    """Return every local file that QEMU reads beneath this image, from the top down."""
    files = (name for image in chain(path, image_format)[1:] for name in image)
    return [name for name in files if name and is_local(name)]


def chain(path: str | None, image_format: str | None) -> list[tuple[str, str | None]]:
    """Return this image and each one beneath it, with its external data file if it has one."""
    found: dict[str, tuple[str, str | None]] = {}
    while path and os.path.normpath(path) not in found and len(found) < LONGEST_CHAIN:
        named = header(path, image_format)
        found[os.path.normpath(path)] = path, named.data_file
        path, image_format = named.backing_file, named.backing_format
    return list(found.values())


def beneath(path: str | None, image_format: str | None) -> list[list[str]]:
    """Return the path and the format of each backing image that the headers name.

    The path is empty for an image on a server, and the format is empty if no header records it.
    """
    found: list[list[str]] = []
    while len(found) < LONGEST_CHAIN and (named := header(path, image_format)).backing_file:
        path, image_format = named.backing_file, named.backing_format
        found.append([os.path.normpath(path) if is_local(path) else "", image_format or ""])
    return found


def is_local(name: str) -> bool:
    """As in QEMU, a name with a colon before its first slash is a URI."""
    return ":" not in name.partition("/")[0]


def stat_of(path: str) -> os.stat_result:
    """Like os.stat, but raise Hung instead of waiting for a server that has hung."""
    if mount := mounts.hung_mount(path):
        raise hung_storage.Hung(f"{mount.point} does not answer")
    return os.stat(path)


def first_bytes(path: str, count: int) -> bytes:
    """Raise Hung instead of waiting for a disk or a server that has hung."""
    found = stat_of(path)
    # The files in /proc have no size, and reading one of them can consume what it holds.
    if not (stat.S_ISBLK(found.st_mode) or (stat.S_ISREG(found.st_mode) and found.st_size)):
        return b""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        # Checking the disks takes a child process, which is not needed if the bytes are cached.
        with suppress(OSError):
            cached = bytearray(min(count, found.st_size or count))
            if os.preadv(descriptor, [cached], 0, os.RWF_NOWAIT) == len(cached):
                return bytes(cached)
        for disk in disks.locate(path).disks:
            hung_storage.check(disk.number, with_request=True)
        return os.pread(descriptor, count, 0)
    finally:
        os.close(descriptor)


def _parse(path: str, data: bytes) -> Header:
    magic, version, name_at, name_length = struct.unpack_from(">4sIQI", data)
    if magic != QCOW_MAGIC:
        return Header()
    position = struct.unpack_from(">I", data, 100)[0] if version > 2 else VERSION_2_HEADER_BYTES
    extensions = {}
    while position + 8 <= min(name_at or len(data), len(data)):
        kind, length = struct.unpack_from(">II", data, position)
        if not kind:
            break
        extensions[kind] = data[position + 8 : position + 8 + length]
        position += 8 + (length + 7) // 8 * 8
    data_file = _source(path, extensions.get(DATA_FILE, b""))
    return Header(
        _source(path, data[name_at : name_at + name_length] if name_at else b""),
        os.fsdecode(extensions.get(BACKING_FORMAT, b"")) or None,
        data_file if data_file and is_local(data_file) else None,
    )


def _source(image: str, raw_name: bytes) -> str | None:
    """Resolve a name against the image's folder, or reduce a URI to its server."""
    name = os.fsdecode(raw_name)
    if not is_local(name):
        from vm_iopolicy.util import datastore_uris

        name = datastore_uris.from_qemu(name)
        if not is_local(name):
            return datastore_uris.id_of(name)
    is_path = 0 < len(os.fsencode(name)) < LONGEST_NAME and "\0" not in name
    return os.path.join(os.path.dirname(image), name) if is_path else None
