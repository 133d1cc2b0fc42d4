"""Recording the history, and what `history` makes of it."""

import csv
import os
import sqlite3
import time
from pathlib import Path

import pytest

from tests.unit.history.conftest import START
from vm_iopolicy.history import database, recorder
from vm_iopolicy.history.database import DAY, HOUR, Figures
from vm_iopolicy.history.writer import Series, Writer
from vm_iopolicy.host import log

QUIET, NOISY = {"db1": (50, 4), "web1": (5, 4)}, {"db1": (20, 90), "web1": (400, 30)}


@pytest.fixture
def night(recorded):
    recorded.spend(6, **QUIET)
    recorded.spend(3, **NOISY)
    recorded.restart()
    recorded.site.run("override", "web1", "io.weight=10", "--for=1h", "--reason='; DROP TABLE x")
    recorded.spend(3, **QUIET)
    return recorded


@pytest.fixture
def logged(monkeypatch):
    found = []
    monkeypatch.setattr(log, "emit", lambda _, message, *more, **options: found.append(message))
    return found


def test_after_a_restart_it_says_when_a_guest_was_slow_and_who_was_busy(night):
    (series,) = night.history("db1")["series"]
    (slow,) = series["slow_periods"]
    assert (slow["since"], slow["until"]) == ("2027-01-01T00:06:00Z", "2027-01-01T00:09:00Z")
    assert (slow["iops"], slow["latency_ms"], series["usual_latency_ms"]) == (20, 90, 4)
    assert [(each["name"], each["iops"]) for each in slow["busiest"]] == [("web1", 400)]
    summary = series["summary"]
    assert (summary["seconds"], summary["p50_latency_ms"], summary["p95_latency_ms"]) == (
        720,
        4,
        90,
    )
    (event,) = night.history("web1")["events"]
    assert event["text"].endswith("('; DROP TABLE x)")
    (datastore,) = night.history()["series"]
    assert (datastore["name"], datastore["steps"][7]["iops"]) == ("sda", 420)


@pytest.mark.parametrize("width", [40, 80, 200])
def test_the_charts_fit_the_terminal(night, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    lines = night.site.run("history", "db1", "--since=12m")[1].splitlines()
    assert max(map(len, lines)) == width
    (peak,) = (line.partition("|")[2] for line in lines if line.lstrip().startswith("90ms |"))
    assert (peak.index("█") / (width - 9), len(peak) / (width - 9)) == pytest.approx(
        (0.5, 0.75), abs=0.04
    )


def test_a_guest_keeps_its_history_through_a_rename_and_its_name_stays_text(night):
    name, site = "=cmd|'x',\"y\"", night.site
    site.stop("db1")
    night.spend(1)
    site.libvirt.lookupByName("db1").rename(name)
    rows = list(csv.DictReader(site.run("history", name, "--csv")[1].splitlines()))
    assert (len(rows), rows[0]["name"], rows[0]["iops"]) == (12, f"'{name}", "50.0")
    site.start(name)
    night.spend(2)
    assert [each["kind"] for each in night.history(name)["events"]] == [
        "stopped",
        "renamed",
        "started",
    ]


def test_a_missed_minimum_is_an_event_and_a_metric(recorded):
    recorded.site.policy("db1", "io: {minimum: {iops: 40}}")
    recorded.spend(2, db1=(5, 4))
    recorded.spend(2, db1=(10, 800))
    report = recorded.history("db1")
    assert report["series"][0]["summary"]["minimum_missed_seconds"] == 120
    assert [each["text"] for each in report["events"]] == ["it got 10 IOPS, and its minimum is 40"]
    assert 'minimum_missed_seconds_total{domain="db1"} 120' in recorded.site.run("metrics")[1]


@pytest.mark.parametrize(
    ("text", "since"),
    [
        ("5m", "00:07"),
        ("-5min", "00:07"),
        ("5 minutes ago", None),
        ("2027-01-01 00:03 UTC", "00:03"),
        (f"@{START}", "00:00"),
    ],
)
def test_times_are_taken_as_journalctl_takes_them(night, monkeypatch, text, since):
    if since:
        assert night.history("--since", text)["since"] == f"2027-01-01T{since}:00Z"
    else:
        # systemd reads the real clock.
        monkeypatch.setattr(time, "time", lambda: 4e9)
        assert night.site.run("history", "--since", text, "--json")[0] == 0


@pytest.mark.parametrize("text", ["", "soon", "25:00", "--help"])
def test_a_bad_time_is_a_usage_error(night, text):
    with pytest.raises(SystemExit, match="2"):
        night.site.run("history", f"--since={text}")
    assert "is not a time such as" in night.site.capsys.readouterr().err


def test_an_unknown_name_and_an_empty_time_are_refused(night):
    assert "did you mean 'db1'?" in night.site.run("history", "db")[2]
    assert "not before --until" in night.site.run("history", "--since=1h", "--until=2h")[2]


def test_a_damaged_file_is_kept_and_a_new_one_begins(night, logged):
    night.recorder._close()
    path = Path(database.path(night.site.paths))
    path.write_bytes(b"x" * 9000)
    assert "cannot read" in night.site.run("history")[2]
    night.spend(3, **QUIET)
    assert len(night.history("db1")["series"][0]["steps"]) == 2
    assert len(logged) == 1 and [
        each.stat().st_size for each in path.parent.glob("*.damaged-*")
    ] == [9000]


def test_a_full_filesystem_and_a_later_format_only_stop_the_recording(night, logged, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "LEAST_FREE", 1 << 62)
        night.spend(2, **QUIET)
    night.spend(1, **QUIET)
    assert (len(logged), len(night.history("db1")["series"][0]["steps"])) == (1, 13)
    night.recorder._close()
    sqlite3.connect(path := database.path(night.site.paths)).execute("PRAGMA user_version = 2")
    night.spend(2, **QUIET)
    assert len(logged) == 2 and "format version 2" in logged[1] and os.path.exists(path)


def test_it_can_be_turned_off(recorded, logged):
    recorded.site.file("host.yaml", "history: false")
    recorded.site.apply()
    recorded.spend(2, **QUIET)
    assert (logged, "no history yet" in recorded.site.run("history")[2]) == ([], True)


def test_minutes_are_kept_for_a_week_and_hours_for_a_year(recorded):
    writer, series = Writer(recorded.site.paths), Series("guest", "key", "old")
    for at in range(START - 400 * DAY, START, HOUR):
        for minute, (requests, latency) in enumerate([(60, 1000), (180, 5000)]):
            figures = Figures(60, requests, 0, 0, 0, 0, latency, latency)
            writer.add(at + 60 * minute, {series: [figures]}, [])
    week, year = (
        recorded.history("old", "--since", since) for since in ("7d", f"@{START - 400 * DAY}")
    )
    assert (week["step_seconds"], len(week["series"][0]["steps"])) == (60, 2 * 7 * 24)
    steps = year["series"][0]["steps"]
    assert (year["step_seconds"], len(steps)) == (HOUR, 366 * 24 + 1)
    assert {(s["iops"], s["latency_ms"], s["worst_latency_ms"]) for s in steps} == {(2, 4, 5)}
    # A clock that is years ahead for a moment costs one day.
    writer.add(START + 4000 * DAY, {series: [figures]}, [])
    writer.add(START, {series: [figures]}, [])
    assert len(recorded.history("old", "--since=366d")["series"][0]["steps"]) >= 365 * 24


def test_a_guest_gets_the_events_from_before_its_first_start(recorded):
    recorded.site.define("new", "")
    recorded.site.run("tag", "add", "new", "gold")
    recorded.spend(1)
    recorded.site.start("new")
    recorded.spend(2)
    assert [each["kind"] for each in recorded.history("new")["events"]] == ["tagged", "started"]
