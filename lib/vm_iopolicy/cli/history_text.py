"""Formats the report of `history` for people. Times are local, as journalctl shows them."""

from __future__ import annotations

import textwrap
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from vm_iopolicy.cli.charts import Chart
from vm_iopolicy.history import database
from vm_iopolicy.history.report import HELD_BY
from vm_iopolicy.monitor.number_format import amount, duration
from vm_iopolicy.util import times, wording

MOST_EVENTS = 30
# A neighbour with less than this percentage of the others' I/O is not named.
NOTICEABLE = 5
HOLDERS = {"limit": "a limit", "cap": "the service's cap", "weight": "its weight"}
Row = dict[str, Any]


def lines(report: Row, width: int, is_unicode: bool) -> Iterator[str]:
    since, until = _seconds(report["since"]), _seconds(report["until"])
    chart = Chart(since, until, report["step_seconds"], width, is_unicode)

    def wrapped(text: str, indent: str = "") -> list[str]:
        return textwrap.wrap(
            text, max(20, width), initial_indent=indent, subsequent_indent=indent + "  "
        )

    step = "minutes" if report["step_seconds"] == database.MINUTE else "hours"
    yield from wrapped(f"{_local(report['since'])} to {_local(report['until'])}, in {step}")
    if not any(series["steps"] for series in report["series"]):
        yield "nothing was recorded in this time"
    for series in (each for each in report["series"] if each["steps"]):
        on = f" on {', '.join(series['datastores'])}" if series["datastores"] else ""
        yield from ("", *wrapped(f"{series['kind']} {series['name']}{on}"))
        for title, bars in _charts(series, chart):
            yield from (*wrapped(title), *bars)
        yield chart.axis()
        for slow in series["slow_periods"]:
            yield from ("", *wrapped(_slow_period(slow, series["usual_latency_ms"])))
            for line in _busy(slow["busiest"]) or ["nothing else on this host was busy there"]:
                yield from wrapped(line, "  ")
    if busiest := _busy(report["busiest"]):
        yield from ("", "busiest in this time")
        yield from (part for line in busiest for part in wrapped(line, "  "))
    if events := report["events"]:
        yield from ("", "events")
        if hidden := len(events[:-MOST_EVENTS]):
            yield from wrapped(
                f"{wording.count(hidden, 'earlier event')}; --json has them all", "  "
            )
        for event in events[-MOST_EVENTS:]:
            yield from wrapped(_event(event), "  ")


def _charts(series: Row, chart: Chart) -> Iterator[tuple[str, list[str]]]:
    steps, total = {_seconds(each["time"]): each for each in series["steps"]}, series["summary"]

    def values(key: str) -> dict[int, float]:
        return {at: each[key] for at, each in steps.items() if each[key] is not None}

    def size(value: float | None) -> str:
        return amount(value, "B")

    flushes = f", and {amount(total['flushes'])} flushes" if total["flushes"] else ""
    yield (
        f"IOPS: {amount(total['iops'])} on average{flushes}",
        chart.bars(values("iops"), amount, 3),
    )
    title = f"bytes a second: {size(total['bandwidth'])} on average"
    yield title, chart.bars(values("bandwidth"), size, 2)
    if total["latency_ms"] is not None:
        ranks = (
            f"{rank} {duration(total[f'{rank}_latency_ms'])}" for rank in ("p50", "p95", "p99")
        )
        title = f"latency: {', '.join(ranks)}, worst {duration(total['worst_latency_ms'])}"
        yield title, chart.bars(values("latency_ms"), duration, 4)
    titles = {f"held_by_{why}_seconds": f"held back by {HOLDERS[why]}" for why in HELD_BY}
    for key, title in (titles | {"minimum_missed_seconds": "below its minimum"}).items():
        if total[key]:
            parts = {at: each[key] / (each["seconds"] or 1) for at, each in steps.items()}
            yield (
                f"{title} for {times.duration(total[key])}",
                chart.bars(parts, lambda _: "100%", 1, 1),
            )
    if total["job_bandwidth"]:
        yield "its backups and block jobs", chart.bars(values("job_bandwidth"), size, 1)


def _slow_period(slow: Row, usual: float | None) -> str:
    text = (
        f"slow from {_local(slow['since'])} to {_local(slow['until'])}: "
        f"{duration(slow['latency_ms'])} at {amount(slow['iops'])} IOPS, "
        f"and usually {duration(usual)}"
    )
    parts = {why: slow[f"held_by_{why}_seconds"] / (slow["seconds"] or 1) for why in HELD_BY}
    causes = [f"{HOLDERS[why]} {part:.0%}" for why, part in parts.items() if part >= 0.05]
    text += f"; held back by {' and '.join(causes)} of the time" if causes else ""
    if slow["job_bandwidth"]:
        text += f"; its own job moved {amount(slow['job_bandwidth'], 'B')}/s"
    return text


def _busy(rows: list[Row]) -> list[str]:
    names = {database.HOST: "the host itself", database.JOBS: "the host jobs of {}"}
    return [
        names.get(row["kind"], "{}").format(row["name"])
        + f": {amount(row['iops'])} IOPS, {amount(row['bandwidth'], 'B')}/s"
        + (
            f", of which a job {amount(row['job_bandwidth'], 'B')}/s"
            if row["job_bandwidth"]
            else ""
        )
        for row in rows
        if row["percent"] >= NOTICEABLE
    ]


def _event(event: Row) -> str:
    subject = f"group {event['group']}" if event["group"] else event["domain"]
    text = f"override {event['text']}" if event["kind"] == "overridden" else event["text"]
    text = f"start refused: {text}" if event["kind"] == "refused" else text
    return f"{_local(event['time'])} " + (f"{subject}: {text}" if subject else text)


def _seconds(moment: str) -> int:
    return int(datetime.fromisoformat(moment).timestamp())


def _local(moment: str) -> str:
    return time.strftime("%b %d %H:%M", time.localtime(_seconds(moment)))
