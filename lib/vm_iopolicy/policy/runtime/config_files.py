"""Knows which files in the config directory are policy, and detects when any of them changes.

Every hook imports this module.
"""

from __future__ import annotations

import marshal
import os

from vm_iopolicy import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOST = "host.yaml"
DOMAINS = "domains.d"
PROFILES = "profiles.d"
GROUPS = "groups.d"
RULES = "rules.d"
JSON = (".json", ".JSON")
SUFFIXES = (".yaml", ".yml", ".YAML", ".YML", *JSON)
FOLDERS = {DOMAINS: SUFFIXES, PROFILES: SUFFIXES, GROUPS: SUFFIXES, RULES: JSON}

CODE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
CODE_FOLDERS = ("", "compile", "overrides", "runtime", "schema")
SHIPPED = os.path.join(CODE, "profiles")


def listing(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    try:
        return policy_names(os.listdir(folder), suffixes)
    except FileNotFoundError:
        return []


def policy_names(names: list[str], suffixes: tuple[str, ...]) -> list[str]:
    """Select the policy files. Backups by editors and dpkg have another suffix or a leading dot."""
    return sorted([name for name in names if name.endswith(suffixes) and name[0] != "."])


def kind(path: str) -> str:
    """Return the kind of a policy file: one of FOLDERS, or HOST."""
    folder, _, name = path.rpartition("/")
    if folder == SHIPPED:
        return PROFILES
    parent = folder.rpartition("/")[2]
    return parent if parent in FOLDERS or name != HOST else HOST


def stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]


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
