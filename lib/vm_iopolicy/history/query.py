"""Reads series, figures and events from the history's file."""

from __future__ import annotations

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from vm_iopolicy.history import database
from vm_iopolicy.history.database import COLUMNS, HOUR, KEPT, MINUTE, TOGETHER, Figures
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.paths import Paths


class Stored(NamedTuple):
    """One series."""

    id: int
    kind: str
    key: str
    uuid: str | None
    name: str
    tenant: str | None


class StoredEvent(NamedTuple):
    at: int
    series: int | None  # None for a tenant or the host, and 0 for a guest that had never run.
    tenant: str | None
    kind: str
    text: str


@contextmanager
def opened(paths: Paths, since: float, until: float) -> Iterator[Period | None]:
    """Yield None if nothing has ever been recorded."""
    try:
        if connection := database.open_for_reading(paths):
            with closing(connection):
                yield Period(connection, since, until)
        else:
            yield None
    except sqlite3.Error as error:
        hint = "if it is damaged, move it away; the service then begins a new one"
        raise Error(f"cannot read {database.path(paths)}: {error}", hint) from None


class Period:
    """The history between two times, in minutes if those are still kept, and else in hours."""

    def __init__(self, connection: sqlite3.Connection, since: float, until: float) -> None:
        self._run = connection.execute
        self._run("BEGIN")  # All reads then see the same state.
        (oldest,) = self._run("SELECT min(at) FROM minutes").fetchone()
        has_older = self._run("SELECT 1 FROM hours WHERE at + ? <= ?", [HOUR, oldest]).fetchone()
        has_minutes = since >= (oldest or 0) or not (has_older or until - since > KEPT["minutes"])
        self.step = MINUTE if has_minutes else HOUR
        self.since, self.until = int(since) // self.step * self.step, int(min(until, time.time()))
        rows = self._run("SELECT id, kind, key, uuid, name, tenant FROM series ORDER BY seen, id")
        self.series = {row[0]: Stored(*row) for row in rows}
        self._table = "minutes"
        if not has_minutes:
            (hour,) = self._run("SELECT at FROM open_hour").fetchone()
            self._table = f"""(
                SELECT * FROM hours WHERE at != {hour} UNION ALL
                SELECT {hour}, series, {TOGETHER} FROM minutes
                WHERE at >= {hour} AND at < {hour + HOUR} GROUP BY series
            )"""

    def guest(self, name: str) -> Stored | None:
        """Return the guest that last had this name or UUID."""
        guests = [each for each in self.series.values() if each.kind == database.GUEST][::-1]
        named = (each for each in guests if each.name == database.text(name))
        return next(named, None) or next((g for g in guests if g.uuid == name.lower()), None)

    def steps(self, series: Stored) -> dict[int, Figures]:
        sql = f"SELECT at, {COLUMNS} FROM {self._table} WHERE at >= ? AND at < ? AND series = ?"
        rows = self._run(f"{sql} ORDER BY at", [self.since, self.until, series.id])
        return {at: Figures(*figures) for at, *figures in rows}

    def traffic(self, since: int, until: int) -> dict[Stored, tuple[float, float, float, float]]:
        """Return the seconds, requests, KiB and jobs' KiB of every series."""
        sql = f"""
            SELECT series, sum(seconds), sum(requests), sum(kib), sum(job_kib) FROM {self._table}
            WHERE at >= ? AND at < ? GROUP BY series
        """
        rows = self._run(sql, [since, until])
        return {self.series[row[0]]: row[1:] for row in rows if row[0] in self.series}

    def datastores_of(self, series: Stored) -> list[Stored]:
        rows = self._run("SELECT datastore FROM uses WHERE series = ?", [series.id])
        return [self.series[number] for (number,) in rows]

    def neighbours(self, series: Stored) -> set[Stored]:
        sql = f"""
            SELECT b.series FROM uses a JOIN uses b USING (datastore) WHERE a.series = ?
            AND min(a.until, b.until) + {HOUR} > ? AND max(a.since, b.since) < ?
        """
        rows = self._run(sql, [series.id, self.since, self.until])
        return {self.series[n] for (n,) in rows if n != series.id}

    def events(self) -> list[StoredEvent]:
        sql = "SELECT * FROM events WHERE at >= ? AND at <= ? ORDER BY at, rowid"
        return [StoredEvent(*row) for row in self._run(sql, [self.since, self.until])]
