"""Finds the other files that a qcow2 image names: its backing files and its external data file."""

from __future__ import annotations

import os
import stat
import struct

from vm_iopolicy.util.light_typing import NamedTuple

QCOW_MAGIC = b"QFI\xfb"
# The names are within the image's first cluster, which has this size by default.
HEADER_BYTES = 64 << 10
VERSION_2_HEADER_BYTES = 72
BACKING_FORMAT, DATA_FILE = 0xE2792ACA, 0x44415441
# libvirt refuses a longer chain.
LONGEST_CHAIN = 200


class Header(NamedTuple):
    backing_file: str | None = None
    backing_format: str | None = None
    data_file: str | None = None


def header(path: str | None, image_format: str | None) -> Header:
    """Return the files that the image's header names.

    The format must come from the domain's definition. It is never guessed, because a guest can
    write any header to a raw disk.
    """
    if not path or image_format != "qcow2":
        return Header()
    try:
        return _parse(path, first_bytes(path, HEADER_BYTES))
    except (OSError, ValueError, struct.error):
        return Header()


def backing_files(path: str | None, image_format: str | None) -> list[str]:
    """Return every local file that QEMU reads beneath this image, from the top down."""
    found: list[str] = []
    named = header(path, image_format)
    while (path := named.backing_file) and path not in found and len(found) < LONGEST_CHAIN:
        named = header(path, named.backing_format)
        found += filter(None, (path, named.data_file))
    return found


def first_bytes(path: str, count: int) -> bytes:
    if stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFBLK):
        return b""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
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
    return Header(
        _local(path, data[name_at : name_at + name_length] if name_at else b""),
        os.fsdecode(extensions.get(BACKING_FORMAT, b"")) or None,
        _local(path, extensions.get(DATA_FILE, b"")),
    )


def _local(image: str, raw_name: bytes) -> str | None:
    """Resolve a name against the image's folder. Return None for one such as nbd://host."""
    name = os.fsdecode(raw_name)
    if not name or "\0" in name or ":" in name.partition("/")[0]:
        return None
    return os.path.join(os.path.dirname(image), name)
