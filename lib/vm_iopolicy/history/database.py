"""The history's SQLite file: its tables, and how it is opened."""

from __future__ import annotations

import os
import sqlite3
from typing import NamedTuple
from urllib.parse import quote

from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

VERSION = 1
MINUTE, HOUR, DAY = 60, 3600, 86400
# For how long the rows of each table are kept.
KEPT = {"minutes": 7 * DAY + HOUR, "hours": 366 * DAY, "events": 366 * DAY}
# The kinds of series. JOBS are a group's host jobs, and HOST is the rest of the host.
GUEST, DATASTORE, JOBS, HOST = "guest", "datastore", "jobs", "host"


class Figures(NamedTuple):
    """What one series did in one step of time. A figure that is not measured is None."""

    seconds: float  # For how long it was watched.
    requests: float
    writes: float | None
    kib: float
    written_kib: float | None
    flushes: float | None
    latency_us: float | None  # The mean over the requests.
    worst_us: float | None  # The highest mean of one reading.
    # The seconds for which a limit, a cap or its weight held it back, and its minimum was missed.
    by_limit: float = 0
    by_cap: float = 0
    by_weight: float = 0
    missed: float = 0
    job_kib: float = 0  # What its backups and block jobs have read and written.


COLUMNS = ", ".join(Figures._fields)
_MERGED = {
    "latency_us": "sum(1.0 * latency_us * requests) / sum(iif(latency_us IS NULL, 0, requests))",
    "worst_us": "max(worst_us)",
}
# Selects the figures of several rows as those of one.
TOGETHER = ", ".join(f"round({_MERGED.get(name, f'sum({name})')})" for name in Figures._fields)

# The time comes first in the keys. New rows then go to the end of the file and old ones leave from
# its start, so that a minute's rows of all guests change only a few pages.
_STEPS = f"""(
    at INTEGER, series INTEGER, {", ".join(f"{name} INTEGER" for name in Figures._fields)},
    PRIMARY KEY (at, series)
) WITHOUT ROWID"""
SCHEMA = f"""
BEGIN;
CREATE TABLE series (
    id INTEGER PRIMARY KEY, kind TEXT, key TEXT, uuid TEXT, name TEXT, tenant TEXT, seen INTEGER,
    UNIQUE (kind, key)
);
-- `until` is renewed once an hour.
CREATE TABLE uses (
    series INTEGER, datastore INTEGER, since INTEGER, until INTEGER, PRIMARY KEY (series, datastore)
);
CREATE TABLE minutes {_STEPS};
CREATE TABLE hours {_STEPS};
-- Its one row has the hour whose minutes are not yet added up in `hours`.
CREATE TABLE open_hour (at INTEGER);
INSERT INTO open_hour VALUES (0);
-- An event is about a guest's series, a tenant, or else the whole host.
CREATE TABLE events (at INTEGER, series INTEGER, tenant TEXT, kind TEXT, text TEXT);
CREATE INDEX events_by_time ON events (at);
PRAGMA user_version = {VERSION};
COMMIT;
"""


def path(paths: Paths) -> str:
    return paths.in_state("history", "history.sqlite")


def open_for_writing(paths: Paths) -> sqlite3.Connection:
    os.makedirs(os.path.dirname(path(paths)), 0o700, exist_ok=True)
    connection = sqlite3.connect(path(paths))
    try:
        is_new = not _version(connection, paths)
        # With a write-ahead log, a power cut loses the last minutes and damages nothing.
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        if is_new:
            connection.executescript(SCHEMA)
    except BaseException:
        connection.close()
        raise
    return connection


def open_for_reading(paths: Paths) -> sqlite3.Connection | None:
    """Return None if nothing has been recorded."""
    try:
        os.stat(path(paths))
    except FileNotFoundError:
        return None
    connection = sqlite3.connect(f"file:{quote(os.fsencode(path(paths)))}?mode=ro", uri=True)
    return connection if _version(connection, paths) else None


def text(name: str) -> str:
    """Return a name in a form that SQLite can store. A Xen guest's need not be UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _version(connection: sqlite3.Connection, paths: Paths) -> int:
    found: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if found > VERSION:
        raise Refused(
            f"{path(paths)} has format version {found}, and this release reads version {VERSION}",
            "install the release that wrote it, or move the file away",
        )
    return found
