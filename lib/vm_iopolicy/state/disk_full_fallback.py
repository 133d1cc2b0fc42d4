"""Stores state files in /run while their own filesystem is full, and moves them back afterwards.

Callers name a file by its usual path. The copy in /run, where there is one, is the newer one. It is
lost at a reboot, so nothing that protects a guest's data may be stored this way. Every hook
imports this module.
"""

from __future__ import annotations

import os

from vm_iopolicy.util import files
from vm_iopolicy.util.paths import Paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A filesystem with fewer free bytes than this is reported as full.
LEAST_FREE = 64 * 1024


def copy_of(path: str) -> str:
    return f"{files.OVERFLOW}/files{path}"


def locate(path: str) -> str:
    """Return the path that has the file's current content."""
    return copy_of(path) if os.path.exists(copy_of(path)) else path


def exists(path: str) -> bool:
    return os.path.exists(locate(path))


def records(paths: Paths, folder: str) -> list[str]:
    """Return the usual paths of a state folder's records, wherever they are now."""
    copies = Paths(paths.config, copy_of(paths.state)).records(folder)
    return sorted({*paths.records(folder), *map(_usual_path, copies)})


def read(path: str) -> bytes:
    try:
        with open(copy_of(path), "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        with open(path, "rb") as file:
            return file.read()


def read_record(path: str, version: int) -> dict[str, Any] | None:
    record = files.read_record(copy_of(path), version)
    return files.read_record(path, version) if record is None else record


def write(path: str, data: bytes) -> None:
    if not os.path.exists(copy_of(path)) and _try_write(path, data):
        return
    with _lock():
        # The copy comes first, so that a crash never leaves an older copy over a newer file.
        files.write_atomically(copy_of(path), data)
        if _try_write(path, data):
            files.remove(copy_of(path))


def write_record(path: str, version: int, record: dict[str, Any]) -> None:
    write(path, files.encode_record(version, record))


def remove(path: str) -> None:
    if not os.path.exists(copy_of(path)):
        files.remove_durably(path)
        return
    with _lock():
        files.remove_durably(path)
        files.remove(copy_of(path))


def in_use(paths: Paths) -> bool:
    return bool(_copies(paths))


def move_back(paths: Paths) -> None:
    """Store the copies in the state directory again, as far as there is room."""
    for copy in _copies(paths):
        with _lock():
            path = _usual_path(copy)
            if os.path.exists(copy) and _try_write(path, read(path)):
                files.remove(copy)


def full_filesystem_message(paths: Paths) -> str | None:
    """Return a message if the state directory's filesystem is full."""
    point = os.path.realpath(paths.state)
    while not os.path.ismount(point):
        point = os.path.dirname(point)
    usage = os.statvfs(point)
    lacks_bytes = usage.f_blocks and usage.f_bavail * usage.f_frsize < LEAST_FREE
    lacks_inodes = usage.f_files and not usage.f_favail
    if in_use(paths):
        return f"the filesystem at {point} is full; recent state is in /run, and a reboot loses it"
    return f"the filesystem at {point} is full" if lacks_bytes or lacks_inodes else None


def _try_write(path: str, data: bytes) -> bool:
    """Write the file at its usual path. Return False if the filesystem is full."""
    try:
        files.write_atomically(path, data)
    except OSError as error:
        if files.is_full(error):
            return False
        raise
    return True


def _copies(paths: Paths) -> list[str]:
    return [
        os.path.join(folder, name)
        for folder, _, names in os.walk(copy_of(paths.state))
        for name in names
        if not name.startswith(".")
    ]


def _usual_path(copy: str) -> str:
    return copy.removeprefix(copy_of(""))


def _lock() -> files.Lock:
    return files.Lock(f"{files.OVERFLOW}/lock")
