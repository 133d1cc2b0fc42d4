"""The xl configs on this host: finding them, and replacing one safely."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from vm_iopolicy.hypervisors.xen.xl import file_replacement
from vm_iopolicy.hypervisors.xen.xl.config import Config, decode, encode
from vm_iopolicy.util.errors import Refused

DEFAULT = ["/etc/xen"]
AUTO = "auto"
LARGEST = 2**20
# A file can change twice within one tick of its timestamps.
SETTLED_SECONDS = 2.0

_IGNORED = re.compile(
    r"xl\.conf|cpupool|xlexample\..*|\..*|#.*#|.*~|.*\.(?:dpkg|ucf)-[a-z]+"
    r"|.*\.(?:example|bak|backup|old|orig|rej|save|swp|tmp)(?:[-._]?[0-9][-._0-9]*)?",
    re.DOTALL | re.IGNORECASE,
)
_NAME = re.compile(r"^\ufeff?[ \t]*name[ \t]*=", re.MULTILINE)


class Found(NamedTuple):
    configs: list[Config]
    broken: list[tuple[str, str]]  # The path and the error.


class _Reading(NamedTuple):
    config: Config | None = None
    error: str | None = None
    has_name: bool = False


_readings: dict[str, tuple[tuple[int, ...], _Reading]] = {}


def scan(folders: list[str]) -> Found:
    """Never fails: what it cannot read is skipped, or listed as broken."""
    paths: dict[object, str] = {}
    meant = set()
    readings = {}
    for entry, path in _entries(folders):
        try:
            status = os.stat(path)
            path = paths.setdefault((status.st_dev, status.st_ino), path)  # noqa: PLW2901
            if path not in readings:
                readings[path] = _cached(path, status)
        except OSError as error:
            readings[path] = _Reading(error=f"{entry}: {error.strerror}")
        if entry.endswith(".cfg") or os.path.basename(os.path.dirname(entry)) == AUTO:
            meant.add(path)
    for path in _readings.keys() - readings.keys():
        _readings.pop(path, None)
    found = Found([], [])
    for path, reading in readings.items():
        if reading.config and reading.config.name:
            found.configs.append(reading.config)
        elif reading.error and (reading.has_name or path in meant):
            found.broken.append((path, reading.error))
    return found


def watched(folders: list[str]) -> list[str]:
    """The folders that exist now, with those that their symlinks lead into."""
    homes = [os.path.dirname(path) for _, path in _entries(folders) if not os.path.isdir(path)]
    unique = dict.fromkeys([*map(os.path.realpath, _with_auto(folders)), *homes])
    return [folder for folder in unique if os.path.isdir(folder)]


def rewrite(path: str, before: str, after: str) -> None:
    """Raises Refused, with nothing changed, unless the file holds `before` and can be replaced."""
    file_replacement.replace(os.path.realpath(path), encode(before), encode(after))


def _with_auto(folders: list[str]) -> list[str]:
    return [each for folder in folders for each in (folder, os.path.join(folder, AUTO))]


def _entries(folders: list[str]) -> Iterator[tuple[str, str]]:
    """Each candidate's path as listed, and its real path."""
    for folder in _with_auto(folders):
        real = os.path.realpath(folder)
        with suppress(OSError), os.scandir(folder) as listing:
            for entry in sorted(listing, key=lambda each: each.name):
                if not _IGNORED.fullmatch(entry.name):
                    path = os.path.join(real, entry.name)
                    yield entry.path, os.path.realpath(path) if entry.is_symlink() else path


def _cached(path: str, status: os.stat_result) -> _Reading:
    if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST:
        return _Reading()
    signature = file_replacement.signature(status)
    known = _readings.get(path)
    if known and known[0] == signature:
        return known[1]
    is_settled = abs(time.time() - status.st_ctime) >= SETTLED_SECONDS
    reading = _read(path)
    if is_settled:
        _readings[path] = signature, reading
    return reading


def _read(path: str) -> _Reading:
    with file_replacement.open_without_waiting(path) as file:
        data = file.read(LARGEST + 1) or b""
    if len(data) > LARGEST or b"\0" in data:
        return _Reading()
    text = decode(data)
    try:
        return _Reading(Config(text, path))
    except Refused as error:
        return _Reading(error=str(error), has_name=_NAME.search(text) is not None)
