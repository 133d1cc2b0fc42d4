"""Stores the overrides of each domain in the state directory. Every hook imports this module.

An override that has ended stays in the record until its settings have been removed from the guest.
A record is changed only under its domain's lock.
"""

from __future__ import annotations

import time

from vm_iopolicy.state import disk_full_fallback
from vm_iopolicy.util import times
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable
    from typing import Any

VERSION = 1
FOLDER = "overrides"


class Override:
    """One KEY=VALUE. Its assignments are in base units, because hooks cannot parse values."""

    def __init__(self, key: str, value: str, until: float, assignments: Iterable[Any]) -> None:
        self.key = str(key)
        self.value = str(value)
        self.until = float(until)
        self.assignments = [
            (str(section), str(selector), str(key), value)
            for section, selector, key, value in assignments
        ]

    def __str__(self) -> str:
        return f"{self.key}={self.value}"

    def has_ended(self) -> bool:
        return time.time() >= self.until


def read(paths: Paths, name: str) -> list[Override]:
    """Return a domain's overrides, oldest first. A record that cannot be read gives none."""
    try:
        if not (
            disk_full_fallback.records(paths, FOLDER)
            and disk_full_fallback.exists(paths.record(FOLDER, name))
        ):
            return []
    except OSError:
        return []
    return _read(paths.record(FOLDER, name))[1]


def in_force(overrides: list[Override]) -> list[Override]:
    return [override for override in overrides if not override.has_ended()]


def needs_removal(paths: Paths, name: str) -> bool:
    """Return whether an override has ended and has yet to be removed from the guest."""
    return any(override.has_ended() for override in read(paths, name))


def read_all(paths: Paths) -> tuple[dict[str, list[Override]], list[str]]:
    """Return the overrides by domain name, and the paths of the records that cannot be read."""
    found, unreadable = {}, []
    for path in disk_full_fallback.records(paths, FOLDER):
        name, overrides = _read(path)
        if name is not None:
            found[name] = overrides
        elif disk_full_fallback.exists(path):
            unreadable.append(path)
    return found, unreadable


def add(earlier: list[Override], later: list[Override]) -> list[Override]:
    """Merge two lists. An earlier value that ends after a different, later one applies again."""

    def is_replaced(old: Override) -> bool:
        return any(
            new.key == old.key and (new.until >= old.until or new.assignments == old.assignments)
            for new in later
        )

    return [override for override in earlier if not is_replaced(override)] + later


def end_now(overrides: list[Override], keys: Container[str] = ()) -> list[Override]:
    """Return a copy in which the overrides of these keys end now. With no keys, all of them end."""
    now = time.time()
    return [
        Override(override.key, override.value, min(override.until, now), override.assignments)
        if not keys or override.key in keys
        else override
        for override in overrides
    ]


def save(paths: Paths, name: str, overrides: list[Override]) -> None:
    if overrides:
        record = {"domain": name, "overrides": list(map(vars, overrides))}
        disk_full_fallback.write_record(paths.record(FOLDER, name), VERSION, record)
    else:
        disk_full_fallback.remove(paths.record(FOLDER, name))


def discard_all(paths: Paths) -> None:
    import shutil

    for folder in (paths.in_state(FOLDER), disk_full_fallback.copy_of(paths.in_state(FOLDER))):
        shutil.rmtree(folder, ignore_errors=True)


def report(name: str, overrides: list[Override]) -> list[dict[str, Any]]:
    """Return the overrides for --json, grouped by the time at which they end."""
    by_end: dict[float, dict[str, str]] = {}
    for override in overrides:
        by_end.setdefault(override.until, {})[override.key] = override.value
    return [
        {"domain": name, "settings": settings, "until": times.timestamp(until)}
        for until, settings in sorted(by_end.items())
    ]


def _read(path: str) -> tuple[str | None, list[Override]]:
    try:
        record = disk_full_fallback.read_record(path, VERSION) or {}
        return str(record["domain"]), [Override(**fields) for fields in record["overrides"]]
    except (Refused, OSError, LookupError, TypeError, ValueError):
        return None, []
