"""Adds readings and events to the history's file, and removes what has grown too old."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from vm_iopolicy.history import database
from vm_iopolicy.history.database import COLUMNS, DAY, GUEST, HOUR, KEPT, MINUTE, Figures, text
from vm_iopolicy.util.paths import Paths

PLACES = ", ".join("?" * (2 + len(Figures._fields)))


class Series(NamedTuple):
    kind: str
    key: str  # A guest's key in the state directory, a datastore's id, or a group's name.
    name: str
    uuid: str | None = None
    tenant: str | None = None
    datastores: tuple[Series, ...] = ()


class Event(NamedTuple):
    at: float
    kind: str
    text: str
    guest: Series | str | None = None  # Another process knows only the guest's name.
    tenant: str | None = None


class Writer:
    def __init__(self, paths: Paths) -> None:
        self._connection = database.open_for_writing(paths)
        self._ids: dict[Series, int] = {}

    def close(self) -> None:
        self._connection.close()

    def add(
        self, at: float, readings: Mapping[Series, list[Figures]], events: Iterable[Event]
    ) -> None:
        """Add the readings to the minute that contains `at`, in one transaction."""
        minute = int(at) // MINUTE * MINUTE
        try:
            with self._connection:
                self._begin_hour(minute // HOUR * HOUR)
                rows = {
                    self._id_of(series, minute): list(each) for series, each in readings.items()
                }
                # The service may have been restarted in this minute, or the clock set back.
                sql = f"SELECT series, {COLUMNS} FROM minutes WHERE at = ?"
                for number, *earlier in self._connection.execute(sql, [minute]).fetchall():
                    rows.setdefault(number, []).append(Figures(*earlier))
                self._connection.executemany(
                    f"REPLACE INTO minutes VALUES ({PLACES})",
                    [(minute, number, *_merged(rows[number])) for number in sorted(rows)],
                )
                for event in events:
                    self._add_event(event)
        except BaseException:
            self._ids.clear()  # The rollback may have taken new series with it.
            raise

    def _begin_hour(self, hour: int) -> None:
        run = self._connection.execute
        (before,) = run("SELECT at FROM open_hour").fetchone()
        if before == hour:
            return
        run(
            f"REPLACE INTO hours SELECT ?1, series, {database.TOGETHER} FROM minutes"
            f" WHERE at >= ?1 AND at < ?1 + {HOUR} GROUP BY series",
            [before],
        )
        run("UPDATE open_hour SET at = ?", [hour])
        # At most a day goes each hour, so that a clock that is wrong for a while loses little.
        for table, seconds in KEPT.items():
            oldest = f"(SELECT min(at) + {DAY} FROM {table})"
            run(f"DELETE FROM {table} WHERE at < min(?, {oldest})", [hour - seconds])
        gone = f"(SELECT id FROM series WHERE seen + {DAY} < (SELECT min(at) FROM hours))"
        run(f"DELETE FROM uses WHERE series IN {gone} OR datastore IN {gone}")
        run(
            f"DELETE FROM series WHERE id IN {gone}"
            " AND id NOT IN (SELECT series FROM events WHERE series)"
        )
        self._ids.clear()

    def _id_of(self, series: Series, at: float) -> int:
        if series not in self._ids:
            self._ids[series] = self._store(series, int(at))
        return self._ids[series]

    def _store(self, series: Series, at: int) -> int:
        """A Xen guest's key changes with its name, and it is then recognised by its UUID."""
        run, name = self._connection.execute, text(series.name)
        identity = [series.kind, text(series.key), series.uuid]
        sql = "SELECT id, name FROM series WHERE kind = ?1 AND (key = ?2 OR uuid = ?3)"
        number, earlier = run(f"{sql} ORDER BY key != ?2", identity).fetchone() or (None, name)
        is_new = number is None
        sql = "REPLACE INTO series VALUES (?, ?, ?, ?, ?, ?, ?)"
        number = run(sql, [number, *identity, name, series.tenant, at]).lastrowid
        assert number
        if is_new and series.kind == GUEST:
            # It gets the events from before its first start, which begin with its name.
            sql = "UPDATE events SET series = ?1, text = substr(text, length(?2) + 1)"
            run(f"{sql} WHERE series = 0 AND instr(text, ?2) = 1", [number, f"{name}: "])
        if earlier != name and series.kind == GUEST:
            self._insert_event(Event(at, "renamed", f"its name was {earlier}"), number)
        for datastore in series.datastores:
            sql = "INSERT INTO uses VALUES (?1, ?2, ?3, ?3) ON CONFLICT DO UPDATE SET until = ?3"
            run(sql, [number, self._id_of(datastore, at), at])
        return number

    def _add_event(self, event: Event) -> None:
        guest, number = event.guest, None
        if isinstance(guest, Series):
            number = self._id_of(guest, event.at)
        elif guest:
            sql = "SELECT id FROM series WHERE kind = ? AND name = ? ORDER BY seen DESC"
            (number,) = self._connection.execute(sql, [GUEST, text(guest)]).fetchone() or [None]
            if not number:
                # The guest has not run yet, so it has no series.
                event = event._replace(text=f"{guest}: {event.text}")
                number = 0
        self._insert_event(event, number)

    def _insert_event(self, event: Event, series: int | None) -> None:
        fields = [int(event.at), series, event.tenant, event.kind, text(event.text)]
        self._connection.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?)", fields)


def is_damage(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def set_aside(paths: Paths) -> str:
    """Rename a damaged file, from which something may still be saved. Return its new path."""
    kept = f"{database.path(paths)}.damaged-{int(time.time())}"
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            os.rename(database.path(paths) + suffix, kept + suffix)
    return kept


def _merged(parts: list[Figures]) -> list[int | None]:
    """Do what `database.TOGETHER` does."""
    columns = {
        name: [value for value in values if value is not None]
        for name, values in zip(Figures._fields, zip(*parts, strict=True), strict=True)
    }
    merged = {name: sum(values) if values else None for name, values in columns.items()}
    merged["worst_us"] = max(columns["worst_us"], default=None)
    timed = [(each.latency_us, each.requests) for each in parts if each.latency_us is not None]
    count = sum(requests for _, requests in timed)
    merged["latency_us"] = (
        sum(mean * requests for mean, requests in timed) / count if count else None
    )
    return [None if value is None else round(value) for value in merged.values()]
