"""Temporary settings that outrank a domain's files, as the state directory keeps them.

One that has ended stays on record until it has been lifted. A record is changed only under its
domain's lock. On every hook's path.
"""

from __future__ import annotations

import time

from vm_iopolicy.state import overflow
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
    """One KEY=VALUE. Its assignments are in base units, since a hook cannot parse a value."""

    def __init__(self, key: str, value: str, until: float, assignments: Iterable[Any]) -> None:
        self.key = str(key)
        self.value = str(value)
        self.until = float(until)
        self.assignments = [(str(a), str(b), str(key), value) for a, b, key, value in assignments]

    def __str__(self) -> str:
        return f"{self.key}={self.value}"

    def has_ended(self) -> bool:
        return time.time() >= self.until


def of(paths: Paths, name: str) -> list[Override]:
    """Oldest first. Never fails: `everything` tells of a record that cannot be read."""
    try:
        if not (overflow.records(paths, FOLDER) and overflow.exists(paths.record(FOLDER, name))):
            return []
    except OSError:
        return []
    return _read(paths.record(FOLDER, name))[1]


def in_force(overrides: list[Override]) -> list[Override]:
    return [each for each in overrides if not each.has_ended()]


def has_ended_in_place(paths: Paths, name: str) -> bool:
    return any(each.has_ended() for each in of(paths, name))


def everything(paths: Paths) -> tuple[dict[str, list[Override]], list[str]]:
    """By the domain's name; and the paths of the records that cannot be read."""
    found, unreadable = {}, []
    for path in overflow.records(paths, FOLDER):
        name, overrides = _read(path)
        if name is not None:
            found[name] = overrides
        elif overflow.exists(path):
            unreadable.append(path)
    return found, unreadable


def add(earlier: list[Override], later: list[Override]) -> list[Override]:
    """An earlier value that outlasts a different, later one comes back after it."""

    def is_replaced(old: Override) -> bool:
        return any(
            new.key == old.key and (new.until >= old.until or new.assignments == old.assignments)
            for new in later
        )

    return [each for each in earlier if not is_replaced(each)] + later


def ended(overrides: list[Override], keys: Container[str] = ()) -> list[Override]:
    """The same, with those of these keys ended now. With no keys, all of them."""
    now = time.time()
    return [
        Override(each.key, each.value, min(each.until, now), each.assignments)
        if not keys or each.key in keys
        else each
        for each in overrides
    ]


def save(paths: Paths, name: str, overrides: list[Override]) -> None:
    if overrides:
        record = {"domain": name, "overrides": list(map(vars, overrides))}
        overflow.write_record(paths.record(FOLDER, name), VERSION, record)
    else:
        overflow.remove(paths.record(FOLDER, name))


def discard_all(paths: Paths) -> None:
    import shutil

    for folder in (paths.in_state(FOLDER), overflow.copy_of(paths.in_state(FOLDER))):
        shutil.rmtree(folder, ignore_errors=True)


def report(name: str, overrides: list[Override]) -> list[dict[str, Any]]:
    """For --json: one entry for each time at which some of them end."""
    by_end: dict[float, dict[str, str]] = {}
    for each in overrides:
        by_end.setdefault(each.until, {})[each.key] = each.value
    return [
        {"domain": name, "settings": settings, "until": times.moment(until)}
        for until, settings in sorted(by_end.items())
    ]


def _read(path: str) -> tuple[str | None, list[Override]]:
    try:
        record = overflow.read_record(path, VERSION) or {}
        return str(record["domain"]), [Override(**each) for each in record["overrides"]]
    except (Refused, OSError, LookupError, TypeError, ValueError):
        return None, []
