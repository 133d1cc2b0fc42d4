"""Builds the report of `history --json`: the figures, the slow periods, and who else was busy."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from vm_iopolicy.history import database
from vm_iopolicy.history.database import Figures
from vm_iopolicy.history.query import Period, Stored
from vm_iopolicy.util import times

# A step is slow if its latency is this many times the usual one, which a quarter of the steps beat.
SLOW = 2.0
# Slow steps with at most this many others between them are one period.
LONGEST_GAP = 2
MOST_PERIODS, MOST_NAMED = 3, 5
PERCENTILES = (50, 95, 99)
HELD_BY = {"limit": "by_limit", "cap": "by_cap", "weight": "by_weight"}
Row = dict[str, Any]


def build(period: Period, guest: Stored | None) -> Row:
    """Without a guest, report on the datastores."""
    datastores = [each for each in period.series.values() if each.kind == database.DATASTORE]
    rivals = period.neighbours(guest) if guest else set(period.series.values()) - set(datastores)
    series = [_series(period, each, rivals) for each in ([guest] if guest else datastores)]
    series = [each for each in series if guest or each["steps"]]
    is_explained = any(each["slow_periods"] for each in series) and guest
    return {
        "since": times.timestamp(period.since),
        "until": times.timestamp(period.until),
        "step_seconds": period.step,
        "series": series,
        "busiest": [] if is_explained else _busiest(period, rivals, period.since, period.until),
        "events": _events(period, guest, rivals),
    }


def _series(period: Period, series: Stored, rivals: set[Stored]) -> Row:
    steps = period.steps(series)
    timed = {at: each.latency_us for at, each in steps.items() if each.latency_us is not None}
    usual = sorted(timed.values())[len(timed) // 4] if timed else None
    if series.kind == database.DATASTORE:
        rivals = {each for each in rivals if series in period.datastores_of(each)}
    slow = [at for at, latency in timed.items() if usual and latency > SLOW * usual]
    slow += [at for at, each in steps.items() if each.missed]
    runs = sorted(_runs(slow, period.step), key=lambda run: -sum(timed.get(at, 0) for at in run))
    return {
        "kind": series.kind,
        "name": series.name,
        "uuid": series.uuid,
        "group": series.tenant,
        "datastores": [each.name for each in period.datastores_of(series)],
        "summary": rates(steps.values()) | _percentiles(steps.values()),
        "usual_latency_ms": _milliseconds(usual),
        "slow_periods": [
            {"since": times.timestamp(run[0]), "until": times.timestamp(run[-1] + period.step)}
            | rates(steps[at] for at in run)
            | {"busiest": _busiest(period, rivals, run[0], run[-1] + period.step)}
            for run in sorted(runs[:MOST_PERIODS])
        ],
        "steps": [{"time": times.timestamp(at), **rates([each])} for at, each in steps.items()],
    }


def rates(steps: Iterable[Figures]) -> Row:
    """Return the JSON fields for these steps together."""
    parts = list(steps)
    sums: dict[str, Any] = dict.fromkeys(Figures._fields)
    for name, values in zip(Figures._fields, zip(*parts, strict=True), strict=False):
        if known := [value for value in values if value is not None]:
            sums[name] = max(known) if name == "worst_us" else sum(known)
    seconds = sums["seconds"] or 0

    def rate(name: str, factor: int = 1) -> float | None:
        return (
            round(factor * sums[name] / seconds, 1) if seconds and sums[name] is not None else None
        )

    timed = [(each.latency_us, each.requests) for each in parts if each.latency_us is not None]
    count = sum(requests for _, requests in timed)
    latency = sum(mean * requests for mean, requests in timed) / count if count else None
    return {
        "seconds": seconds,
        "iops": rate("requests"),
        "write_iops": rate("writes"),
        "bandwidth": rate("kib", 1024),
        "write_bandwidth": rate("written_kib", 1024),
        "flushes": rate("flushes"),
        "latency_ms": _milliseconds(latency),
        "worst_latency_ms": _milliseconds(sums["worst_us"]),
        **{f"held_by_{why}_seconds": sums[name] or 0 for why, name in HELD_BY.items()},
        "minimum_missed_seconds": sums["missed"] or 0,
        "job_bandwidth": rate("job_kib", 1024),
    }


def _percentiles(steps: Iterable[Figures]) -> Row:
    """Neither QEMU nor the kernel times single requests, so these are of the steps' means."""
    means = sorted(each.latency_us for each in steps if each.latency_us is not None)
    return {
        f"p{rank}_latency_ms": _milliseconds(
            means[-(-rank * len(means) // 100) - 1] if means else None
        )
        for rank in PERCENTILES
    }


def _runs(slow: list[int], step: int) -> list[list[int]]:
    runs: list[list[int]] = []
    for at in sorted(set(slow)):
        if not runs or at - runs[-1][-1] > (LONGEST_GAP + 1) * step:
            runs.append([])
        runs[-1].append(at)
    return runs


def _busiest(period: Period, rivals: set[Stored], since: int, until: int) -> list[Row]:
    """Rank them by their part of the requests and of the bytes, since either can fill a disk."""
    found = period.traffic(since, until) if rivals else {}
    used = {
        series: (seconds, requests, kib + job_kib, job_kib)
        for series, (seconds, requests, kib, job_kib) in found.items()
        if series in rivals and seconds and (requests or job_kib)
    }
    all_requests, all_kib = (sum(each[n] for each in used.values()) or 1 for n in (1, 2))
    rows: list[Row] = [
        {
            "kind": series.kind,
            "name": series.name,
            "group": series.tenant,
            "iops": round(requests / seconds, 1),
            "bandwidth": round(1024 * kib / seconds, 1),
            "job_bandwidth": round(1024 * job_kib / seconds, 1),
            "percent": round(50 * (requests / all_requests + kib / all_kib), 1),
        }
        for series, (seconds, requests, kib, job_kib) in used.items()
    ]
    return sorted(rows, key=lambda row: (-row["percent"], row["name"]))[:MOST_NAMED]


def _events(period: Period, guest: Stored | None, rivals: set[Stored]) -> list[Row]:
    """Of a guest's neighbours, only the jobs are listed."""
    rows = []
    for event in period.events():
        about = period.series.get(event.series or 0)
        is_shared = event.series is None and event.tenant in (None, guest and guest.tenant)
        if (
            not guest
            or event.series == guest.id
            or is_shared
            or (about in rivals and event.kind == "job")
        ):
            row = {"time": times.timestamp(event.at), "domain": about and about.name}
            rows.append(row | {"group": event.tenant, "kind": event.kind, "text": event.text})
    return rows


def _milliseconds(microseconds: float | None) -> float | None:
    return None if microseconds is None else round(microseconds / 1000, 3)
