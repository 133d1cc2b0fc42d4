"""Detects a change to the policy files, or to the code that compiles them.

Every hook imports this module.
"""

from __future__ import annotations

import marshal
import os

from vm_iopolicy import __version__
from vm_iopolicy.policy.runtime.config_files import CODE, FOLDERS, HOST, SHIPPED, SUFFIXES, listing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CODE_FOLDERS = ("", "compile", "overrides", "runtime", "schema")


def code_fingerprint() -> bytes:
    """Return a value that changes when the package is upgraded or reinstalled.

    dpkg and pip replace a file with a new one, which changes the ctime of its folder. So it is
    enough to look at the folders. A source file that is edited in place is not noticed.
    """
    code = [_stamp(f"{CODE}/{folder}", None) for folder in CODE_FOLDERS]
    return _canonical([__version__, code, _stamps(SHIPPED, SUFFIXES)])


def files_fingerprint(config: str) -> bytes:
    stamps = [_stamps(f"{config}/{folder}", suffixes) for folder, suffixes in FOLDERS.items()]
    host = f"{config}/{HOST}"
    return _canonical([config, os.path.lexists(host), _stamp(host, None), stamps])


def folder_stamps(config: str) -> list[object]:
    """Return values that change when a directory is moved away, even if it is moved back."""
    return [_stamp(os.path.join(config, name), None) for name in ("", *FOLDERS)]


def watched_folders(config: str) -> list[str]:
    """Return the existing folders to watch for edits, including those of symlinks' targets."""
    nearest = config
    while not os.path.isdir(nearest):
        nearest = os.path.dirname(nearest)
    folders = [nearest]
    entries = [f"{config}/{HOST}"]
    for name, suffixes in FOLDERS.items():
        folder = f"{config}/{name}"
        folders.append(folder)
        try:
            entries += [f"{folder}/{entry}" for entry in listing(folder, suffixes)]
        except OSError:
            continue
    folders += [os.path.dirname(os.path.realpath(path)) for path in entries if os.path.islink(path)]
    return [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]


def _stamps(folder: str, suffixes: tuple[str, ...]) -> object:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        return error.errno
    try:
        names = listing(folder, suffixes)
        return names, [_stamp(name, descriptor) for name in names]
    except OSError as error:
        return error.errno
    finally:
        os.close(descriptor)


def _stamp(path: str, folder: int | None) -> object:
    try:
        status = os.stat(path, dir_fd=folder)
    except OSError as error:
        return error.errno
    # Unlike mtime, ctime cannot be preserved by cp -p or rsync, and chmod changes it too.
    return status.st_ino, status.st_size, status.st_ctime_ns


def _canonical(value: list[Any]) -> bytes:
    # In later versions of marshal's format, equal values can give different bytes.
    return marshal.dumps(value, 2)
