"""Turns the report on the time between two samples into the history's figures. It does no I/O."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from vm_iopolicy.history import database
from vm_iopolicy.history.database import Figures
from vm_iopolicy.history.writer import Series
from vm_iopolicy.host.datastores import Datastore
from vm_iopolicy.monitor.sample import GUEST, Consumer, Sample

# A minimum is missed by a guest that gets less than this part of it, while it has this many
# requests waiting on average. With only one, the storage's latency is its limit.
ENOUGH, FEWEST_WAITING = 0.9, 1.5
# A minimum is in small requests. A large one counts as several of this size.
REQUEST_BYTES = 64 << 10
Row = dict[str, Any]


def of_report(report: Row, sample: Sample) -> dict[Series, Figures]:
    """`sample` is the later of the report's two."""
    seconds, found = report["seconds"], {}
    guests = {each.name: each for each in sample.consumers if each.kind == GUEST}
    flushes: dict[Datastore, float] = {}
    for row in report["guests"]:
        guest, disks = guests[row["name"]], row["disks"]
        for disk in disks:
            for datastore in guest.stored_on.get(disk["name"], ()):
                flushes[datastore] = flushes.get(datastore, 0) + (disk["flushes"] or 0)
        if any(disk["iops"] is not None for disk in disks):
            found[series_of(guest)] = _of_guest(row, guest.minimum, seconds)
    for row in report["others"]:
        used = {disk["name"] for disk in row["disks"]}
        on = _on(each for each in flushes if used.intersection(d.name for d in each.disks))
        series = Series(row["kind"], row["name"], row["name"], None, row["group"], on)
        found[series] = _of_disks(row["disks"], seconds)
    shown = {each["id"]: each for each in report["datastores"]}
    for datastore, rate in flushes.items():
        beneath = [d for d in report["disks"] if d["name"] in (e.name for e in datastore.disks)]
        if (row := shown.get(datastore.id)) and row["iops"] is not None:
            latency = row["latency_ms"] and 1000 * row["latency_ms"]
            requests, kib = row["iops"] * seconds, row["bandwidth"] * seconds / 1024
            figures = Figures(seconds, requests, None, kib, None, None, latency, latency)
        elif any(disk["iops"] is not None for disk in beneath):
            figures = _of_disks(beneath, seconds)
        else:
            continue
        found[_on([datastore])[0]] = figures._replace(flushes=rate * seconds)
    return found


def series_of(guest: Consumer) -> Series:
    on = _on(each for datastores in guest.stored_on.values() for each in datastores)
    uuid = guest.id.uuid if guest.id else None
    return Series(database.GUEST, guest.key, guest.name, uuid, guest.group, on)


def _on(datastores: Iterable[Datastore]) -> tuple[Series, ...]:
    return tuple(dict.fromkeys(Series(database.DATASTORE, d.id, d.name) for d in datastores))


def _of_disks(disks: list[Row], seconds: float) -> Figures:
    def total(*keys: str) -> float:
        return seconds * sum(float(disk[key] or 0) for disk in disks for key in keys)

    timed = [disk for disk in disks if disk["latency_ms"] is not None and disk["iops"]]
    waited, count = sum(d["latency_ms"] * d["iops"] for d in timed), sum(d["iops"] for d in timed)
    latency = 1000 * waited / count if count else None
    return Figures(
        *(seconds, total("iops"), total("write_iops")),
        *(total("read_bandwidth", "write_bandwidth") / 1024, total("write_bandwidth") / 1024),
        *(total("flushes"), latency, latency),
    )


def _of_guest(row: Row, minimum: int, seconds: float) -> Figures:
    def held(key: str) -> float:
        return seconds * max(float(disk[key] or 0) for disk in row["disks"]) / 100

    job = row["job"] or {}
    job_bytes = sum(job.get(key) or 0 for key in ("read_bandwidth", "write_bandwidth"))
    figures = _of_disks(row["disks"], seconds)._replace(
        by_limit=held("at_limit_percent"),
        by_cap=held("at_cap_percent"),
        by_weight=held("weight_wait_percent"),
        job_kib=job_bytes * seconds / 1024,
    )
    got = max(figures.requests, figures.kib * 1024 / REQUEST_BYTES) / seconds
    waiting = figures.requests * (figures.latency_us or 0) / 1e6 / seconds
    # During a job, the kernel's limits count the job too, so being at them excuses nothing.
    is_excused = figures.by_limit and not job
    is_missed = got < ENOUGH * minimum and waiting >= FEWEST_WAITING and not is_excused
    return figures._replace(missed=seconds * is_missed)
