"""Finds and parses the xl configs on this host, and rewrites one safely."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.xen.xl import file_replacement
from vm_iopolicy.hypervisors.xen.xl.config import Config, decode, encode
from vm_iopolicy.util.errors import Refused

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.setting_types import HostSettings

DEFAULT = ["/etc/xen"]
AUTO = "auto"
LARGEST = 2**20
# A file is cached only when it is this old. It could change again within one tick of its
# timestamps, and the cache would not notice.
CACHE_AFTER_SECONDS = 2.0

_IGNORED = re.compile(
    r"xl\.conf|cpupool|xlexample\..*|\..*|#.*#|.*~|.*\.(?:dpkg|ucf)-[a-z]+"
    r"|.*\.(?:example|bak|backup|old|orig|rej|save|swp|tmp)(?:[-._]?[0-9][-._0-9]*)?",
    re.DOTALL | re.IGNORECASE,
)
_NAME = re.compile(r"^\ufeff?[ \t]*name[ \t]*=", re.MULTILINE)


class Found(NamedTuple):
    configs: list[Config]
    broken: list[tuple[str, str]]  # The path and the error.


class _ReadResult(NamedTuple):
    config: Config | None = None
    error: str | None = None
    has_name: bool = False


_cache: dict[str, tuple[tuple[int, ...], _ReadResult]] = {}


def folders_of(host: HostSettings) -> list[str]:
    """Return the folders that host.yaml names for configs, or else the default ones."""
    return host.get("xen", {}).get("configs", [*map(kernel_files.path, DEFAULT)])


def scan(folders: list[str]) -> Found:
    """Return the configs in these folders and in their auto/ folders. This never fails.

    A file that cannot be parsed is listed as broken if it looks like a config, and else skipped.
    """
    paths: dict[object, str] = {}
    named_as_config = set()
    results = {}
    for entry, path in _entries(folders):
        try:
            status = os.stat(path)
            path = paths.setdefault((status.st_dev, status.st_ino), path)  # noqa: PLW2901
            if path not in results:
                results[path] = _cached(path, status)
        except OSError as error:
            results[path] = _ReadResult(error=f"{entry}: {error.strerror}")
        if entry.endswith(".cfg") or os.path.basename(os.path.dirname(entry)) == AUTO:
            named_as_config.add(path)
    for path in _cache.keys() - results.keys():
        _cache.pop(path, None)
    found = Found([], [])
    for path, result in results.items():
        if result.config and result.config.name:
            found.configs.append(result.config)
        elif result.error and (result.has_name or path in named_as_config):
            found.broken.append((path, result.error))
    return found


def watched(folders: list[str]) -> list[str]:
    """Return the existing folders to watch for edits, including those of symlinks' targets."""
    target_folders = [
        os.path.dirname(path) for _, path in _entries(folders) if not os.path.isdir(path)
    ]
    unique = dict.fromkeys([*map(os.path.realpath, _with_auto(folders)), *target_folders])
    return [folder for folder in unique if os.path.isdir(folder)]


def rewrite(path: str, before: str, after: str) -> None:
    """Replace the text `before` with `after`. If that is not possible, raise Refused."""
    file_replacement.replace(os.path.realpath(path), encode(before), encode(after))


def _with_auto(folders: list[str]) -> list[str]:
    return [path for folder in folders for path in (folder, os.path.join(folder, AUTO))]


def _entries(folders: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each file that may be a config: its path as listed, and its real path."""
    for folder in _with_auto(folders):
        real = os.path.realpath(folder)
        with suppress(OSError), os.scandir(folder) as listing:
            for entry in sorted(listing, key=lambda entry: entry.name):
                if not _IGNORED.fullmatch(entry.name):
                    path = os.path.join(real, entry.name)
                    yield entry.path, os.path.realpath(path) if entry.is_symlink() else path


def _cached(path: str, status: os.stat_result) -> _ReadResult:
    if not stat.S_ISREG(status.st_mode) or status.st_size > LARGEST:
        return _ReadResult()
    signature = file_replacement.signature(status)
    known = _cache.get(path)
    if known and known[0] == signature:
        return known[1]
    is_old_enough = abs(time.time() - status.st_ctime) >= CACHE_AFTER_SECONDS
    result = _read(path)
    if is_old_enough:
        _cache[path] = signature, result
    return result


def _read(path: str) -> _ReadResult:
    with file_replacement.open_without_waiting(path) as file:
        data = file.read(LARGEST + 1) or b""
    if len(data) > LARGEST or b"\0" in data:
        return _ReadResult()
    text = decode(data)
    try:
        return _ReadResult(Config(text, path))
    except Refused as error:
        return _ReadResult(error=str(error), has_name=_NAME.search(text) is not None)
