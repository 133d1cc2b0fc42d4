"""Replaces the content of an administrator's file, and keeps its owner, mode and attributes.

A file with hard links is refused, because its other names would keep the old content. A read-only
file is refused too: root could write it, but its mode says that it should not be edited.
"""

from __future__ import annotations

import errno
import os
import stat
import tempfile
import time
from contextlib import suppress
from typing import BinaryIO

from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused

# The temporary file has a leading dot, because xendomains starts every other file in auto/.
DRAFT = ".vm-iopolicy-draft-"
ABANDONED_SECONDS = 3600
# These attributes are not copied. They are hashes of the old content, and the kernel renews them.
CONTENT_HASHES = ("security.ima", "security.evm")


def signature(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def open_without_waiting(path: str) -> BinaryIO:
    """Open a file without blocking, in case a FIFO has replaced it since the caller checked."""
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def check(path: str) -> None:
    """Raise Refused if the file is read-only or has hard links."""
    status = os.stat(path)
    if status.st_nlink > 1:
        hint = "make its other names symlinks, or edit it by hand"
        raise Refused(f"{path} has {status.st_nlink} hard links", hint)
    if not status.st_mode & 0o222:
        raise Refused(f"{path} is read-only", "make it writable, or edit it by hand")
    if os.statvfs(path).f_flag & os.ST_RDONLY:
        raise Refused(f"{path} is on a read-only filesystem")


def replace(path: str, before: bytes, after: bytes) -> None:
    """Replace `before` with `after` atomically. `path` must not be a symlink."""
    try:
        with open_without_waiting(path) as original:
            status = os.fstat(original.fileno())
            if not stat.S_ISREG(status.st_mode) or original.read(len(before) + 1) != before:
                raise _changed(path)
            if after == before:
                return
            attributes = _attributes(original.fileno())
        check(path)
        _swap(path, status, attributes, after)
    except OSError as error:
        raise Refused(f"cannot rewrite {path}: {error.strerror}") from error
    files.flush_folder(os.path.dirname(path))


def _swap(path: str, status: os.stat_result, attributes: dict[str, bytes], data: bytes) -> None:
    folder = os.path.dirname(path)
    _remove_abandoned(folder)
    descriptor, draft = tempfile.mkstemp(prefix=DRAFT, dir=folder)
    try:
        with open(descriptor, "wb") as file:
            _copy_metadata(descriptor, status, attributes)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        # The sync can take seconds, and editors take no lock.
        if signature(os.lstat(path)) != signature(status):
            raise _changed(path)
        os.replace(draft, path)
    finally:
        files.remove(draft)


def _copy_metadata(descriptor: int, status: os.stat_result, attributes: dict[str, bytes]) -> None:
    """Set the mode last. Otherwise an ACL inherited from the folder would briefly grant access."""
    os.fchown(descriptor, status.st_uid, status.st_gid)
    inherited = _attributes(descriptor)
    for name in inherited.keys() - attributes.keys():
        os.removexattr(descriptor, name)
    for name, value in attributes.items() - inherited.items():
        os.setxattr(descriptor, name, value)
    os.fchmod(descriptor, stat.S_IMODE(status.st_mode))


def _attributes(descriptor: int) -> dict[str, bytes]:
    try:
        names = os.listxattr(descriptor)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}
    return {name: os.getxattr(descriptor, name) for name in names if name not in CONTENT_HASHES}


def _remove_abandoned(folder: str) -> None:
    for name in os.listdir(folder):
        if name.startswith(DRAFT):
            draft = os.path.join(folder, name)
            with suppress(OSError):
                if time.time() - os.lstat(draft).st_mtime > ABANDONED_SECONDS:
                    os.unlink(draft)


def _changed(path: str) -> Refused:
    return Refused(f"{path} has changed since it was read", "try again")
