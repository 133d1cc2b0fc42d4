"""Stores the overrides of domains and groups. Every hook imports this module.

An override that has ended stays in the record until its settings have been removed from the guest.
A record is changed only under the lock of its domain or group.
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
# The folders for the records of domains, and of groups.
FOLDER, GROUPS = "overrides", "group-overrides"
PROFILE = "profile"


class Override:
    """One KEY=VALUE. Its assignments are in base units, because hooks cannot parse values."""

    def __init__(
        self,
        key: str,
        value: str,
        until: float,
        assignments: Iterable[Any],
        reason: str | None = None,
    ) -> None:
        self.key = str(key)
        self.value = str(value)
        self.until = float(until)
        self.reason = reason and str(reason)
        self.assignments = [
            (str(section), str(selector), str(key), value)
            for section, selector, key, value in assignments
        ]

    def __str__(self) -> str:
        return f"{self.key}={self.value}"

    @property
    def is_profile(self) -> bool:
        """Such an override has the settings that its profiles had when it was given."""
        return self.key == PROFILE

    def ending_at(self, until: float) -> Override:
        return Override(self.key, self.value, until, self.assignments, self.reason)

    def has_ended(self) -> bool:
        return time.time() >= self.until


def read(paths: Paths, name: str, folder: str = FOLDER) -> list[Override]:
    """Return the overrides, oldest first. A record that cannot be read gives none."""
    try:
        if not (
            disk_full_fallback.records(paths, folder)
            and disk_full_fallback.exists(paths.record(folder, name))
        ):
            return []
    except OSError:
        return []
    return _read(paths.record(folder, name))[1]


def in_force(overrides: list[Override]) -> list[Override]:
    return [override for override in overrides if not override.has_ended()]


def needs_removal(paths: Paths, name: str) -> bool:
    """Return whether an override has ended and has yet to be removed from the guest."""
    return any(override.has_ended() for override in read(paths, name))


def read_all(paths: Paths, folder: str = FOLDER) -> tuple[dict[str, list[Override]], list[str]]:
    """Return the overrides by name, and the paths of the records that cannot be read."""
    found, unreadable = {}, []
    for path in disk_full_fallback.records(paths, folder):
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
        override.ending_at(min(override.until, now))
        if not keys or override.key in keys
        else override
        for override in overrides
    ]


def save(paths: Paths, name: str, overrides: list[Override], folder: str = FOLDER) -> None:
    """The reasons have a key of their own, because 0.4.0 refuses an override with more fields."""
    from vm_iopolicy.state import clock_steps

    if overrides:
        entries = [dict(vars(override)) for override in overrides]
        reasons = [entry.pop("reason") for entry in entries]
        record = {"domain": name, "overrides": entries, "reasons": reasons}
        stamped = {**record, "clock": clock_steps.stamp()}
        disk_full_fallback.write_record(paths.record(folder, name), VERSION, stamped)
    else:
        disk_full_fallback.remove(paths.record(folder, name))


def discard_all(paths: Paths) -> None:
    import shutil

    for folder in map(paths.in_state, (FOLDER, GROUPS)):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(disk_full_fallback.copy_of(folder), ignore_errors=True)


def report(name: str, overrides: list[Override], owner: str = "domain") -> list[dict[str, Any]]:
    """Return the overrides for --json, grouped by their end and their reason."""
    by_end: dict[tuple[float, str], dict[str, str]] = {}
    for each in overrides:
        by_end.setdefault((each.until, each.reason or ""), {})[each.key] = each.value
    return [
        {owner: name, "settings": settings, "until": times.timestamp(until), "reason": why or None}
        for (until, why), settings in sorted(by_end.items())
    ]


def describe(new: list[Override]) -> str:
    """Describe overrides that were given together, for the log."""
    why = f" ({new[0].reason})" if new[0].reason else ""
    return f"{' '.join(map(str, new))} until {times.timestamp(new[0].until)}{why}"


def _read(path: str) -> tuple[str | None, list[Override]]:
    from vm_iopolicy.state import clock_steps

    try:
        record = disk_full_fallback.read_record(path, VERSION) or {}
        step, entries = clock_steps.since(record.get("clock")), record["overrides"]
        return str(record["domain"]), [
            Override(**fields | {"until": fields["until"] + step}, reason=reason)
            for fields, reason in zip(
                entries, record.get("reasons", [None] * len(entries)), strict=True
            )
        ]
    except (Refused, OSError, LookupError, TypeError, ValueError):
        return None, []
