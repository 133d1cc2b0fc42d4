"""Builds the report of `top --json` on the I/O between two samples, without reading the host."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vm_iopolicy.host.block.io_counters import Counts, rates
from vm_iopolicy.monitor import io_figures, job_activity
from vm_iopolicy.monitor.datastore_activity import DatastoreShares
from vm_iopolicy.monitor.disk_activity import DiskShares
from vm_iopolicy.monitor.sample import (
    GUEST,
    HOST,
    OF_DISK,
    Consumer,
    GuestDiskCounters,
    Sample,
)
from vm_iopolicy.monitor.time_at_limit import LimitTimer
from vm_iopolicy.util.errors import cause

FIGURES = {"read_iops": "reads", "write_iops": "writes"}
FIGURES |= {"read_bandwidth": "read_bytes", "write_bandwidth": "write_bytes"}


def between(before: Sample, after: Sample, timers: Mapping[str, LimitTimer]) -> dict[str, Any]:
    """Return the report on the interval between two samples."""
    by_disk = {disk: DiskShares(disk, before, after) for disk in after.disks}
    shown = {disk: each for disk, each in by_disk.items() if each.is_shown}
    earlier = {consumer.instance: consumer for consumer in before.consumers}
    served = {
        consumer.instance: _guest_disk_rates(earlier.get(consumer.instance), consumer)
        for consumer in after.consumers
    }
    overall = io_figures.shares(
        {instance: io_figures.total(each.values()) for instance, each in served.items()}
    )
    by_datastore = {
        key: DatastoreShares(view, before, after, served) for key, view in after.datastores.items()
    }
    consumers = []
    for consumer in after.consumers:
        previous, timer = (
            earlier.get(consumer.instance),
            timers.get(consumer.instance) or LimitTimer(),
        )
        on = [
            each
            for disk, each in shown.items()
            if disk in consumer.competitors or consumer.kind == HOST
        ]
        if consumer.kind == GUEST:
            drives = [
                _guest_disk_row(each, consumer, previous, served[consumer.instance], timer)
                | {"datastores": [after.datastores[key].datastore.name for key in each.datastores]}
                for each in consumer.drives
            ]
        else:
            on = [each for each in on if any(each.used.get(consumer.instance, {}).values())]
            drives = [_physical_disk_row(each, consumer, timer) for each in on]
        # Noise is the fraction of a disk's whole time, so a share of an idle disk is little noise.
        noises = [
            each.fractions[consumer.instance] * (1 if each.busy is None else each.busy)
            for each in on
            if consumer.instance in each.fractions
        ]
        datastores = [by_datastore[key] for key in consumer.on_datastores]
        noises += [
            each.fractions.get(consumer.instance, 0) for each in datastores if each.is_congested
        ]
        stalled = (rates(previous and previous.pressure, consumer.pressure) or {}).get("stalled")
        consumers.append(
            {
                "kind": consumer.kind,
                "name": consumer.name,
                "group": consumer.group,
                "managed": consumer.managed,
                "noise": io_figures.percent(max(noises, default=overall[consumer.instance])),
                "stalled_percent": io_figures.percent(stalled),
                "trouble": consumer.trouble,
                "disks": drives,
                "job": job_activity.row(
                    previous, consumer, served[consumer.instance].values(), after.at - before.at
                ),
                "shares": [_share_row(each, consumer) for each in on],
                "datastore_shares": [each.share_row(consumer) for each in datastores],
            }
        )
    consumers.sort(key=rank)
    disks = [
        {"name": each.name, **_figures(each.total), "busy_percent": io_figures.percent(each.busy)}
        | {"controller": each.controller, "shares_by": each.measure}
        for each in shown.values()
    ]
    return {
        "seconds": round(after.at - before.at, 3),
        "disks": sorted(disks, key=lambda each: -(each["busy_percent"] or 0)),
        "datastores": [each.row() for each in by_datastore.values()],
        "guests": [each for each in consumers if each["kind"] == GUEST],
        "others": [each for each in consumers if each["kind"] != GUEST and each["disks"]],
        "errors": list(map(cause, after.failures)),
    }


def rank(consumer: dict[str, Any]) -> tuple[float, float, str]:
    """Return a sort key that puts the consumer with the largest part of a busy disk first."""
    return (
        -consumer["noise"],
        -sum(each["iops"] or 0 for each in consumer["disks"]),
        consumer["name"],
    )


def _guest_disk_rates(previous: Consumer | None, now: Consumer) -> dict[str, Counts]:
    earlier = {each.name: each.served.reading for each in previous.drives} if previous else {}
    found = {each.name: rates(earlier.get(each.name), each.served.reading) for each in now.drives}
    return {name: counts for name, counts in found.items() if counts}


def _guest_disk_row(
    drive: GuestDiskCounters,
    consumer: Consumer,
    previous: Consumer | None,
    served: dict[str, Counts],
    timer: LimitTimer,
) -> dict[str, Any]:
    earlier = {(d.name, d.served.cgroup): d.costs for d in previous.drives} if previous else {}
    costs = rates(earlier.get((drive.name, drive.served.cgroup)), drive.costs) or {}
    counts = served.get(drive.name)
    shared = {} if drive.removable else consumer.shared_limits
    limits = _lowest_limits({OF_DISK: drive.served.limit, **shared})
    throttled = _throttled(counts, timer.percent(drive.name), costs.get("held"))
    # A cap is below the limit, and takes its place in the hypervisor or the kernel.
    if drive.cap or any(
        d.cap for d in (previous.drives if previous else ()) if d.name == drive.name
    ):
        throttled |= {"at_cap_percent": throttled["at_limit_percent"], "at_limit_percent": None}
    elif not limits and any(each.cap for each in consumer.drives):
        # The guest's io.max has been timed for all of its disks, but it is another disk's cap.
        throttled["at_limit_percent"] = None
    return {
        "name": drive.name,
        "on": [disk.name for disk in drive.beneath],
        "removable": drive.removable,
        **_figures(counts),
        "limit": drive.served.limit,
        "lowest_limits": limits,
        "cap": dict(drive.cap),
        **throttled,
    }


def _physical_disk_row(shares: DiskShares, consumer: Consumer, timer: LimitTimer) -> dict[str, Any]:
    used = shares.used[consumer.instance]
    return {
        "name": shares.name,
        "on": [shares.name],
        "removable": False,
        **_figures(used),
        "limit": {},
        "lowest_limits": _lowest_limits(consumer.shared_limits),
        "cap": {},
        "datastores": [],
        **_throttled(used, timer.percent(""), used.get("held")),
    }


def _lowest_limits(limits: Mapping[str, Mapping[str, int]]) -> list[dict[str, Any]]:
    """Return the rates that can hold a disk back, each with whose limit it is."""
    lowest: dict[str, tuple[int, str]] = {}
    for whose, limit in limits.items():
        lowest |= {
            key: (rate, whose)
            for key, rate in limit.items()
            if key not in lowest or rate < lowest[key][0]
        }
    # A limit on one direction is never reached if the limit on both is lower.
    return [
        {"key": key, "rate": rate, "of": whose}
        for key, (rate, whose) in lowest.items()
        if rate <= lowest.get(key.rpartition("_")[2], (rate,))[0]
    ]


def _throttled(used: Counts | None, at_limit: float | None, held: float | None) -> dict[str, Any]:
    """An idle disk is reported as not throttled, even if it shares a limit or a weight."""
    part = 0 if used and "reads" in used and not io_figures.requests(used) else 1
    return {
        "at_limit_percent": None if at_limit is None else round(part * at_limit, 1),
        "at_cap_percent": None,
        "weight_wait_percent": None if held is None else io_figures.percent(part * held),
    }


def _share_row(shares: DiskShares, consumer: Consumer) -> dict[str, Any]:
    expected, competitors = (
        shares.wanted.get(consumer.instance),
        consumer.competitors.get(shares.disk),
    )
    return {
        "disk": shares.name,
        "percent": io_figures.percent(shares.fractions.get(consumer.instance)),
        "wanted_percent": None if expected is None else round(expected, 1),
        "weight": competitors[0].weight if competitors and consumer.kind == GUEST else None,
    }


def _figures(found: Counts | None) -> dict[str, float | None]:
    counts = found or {}
    return {
        "iops": round(io_figures.requests(counts), 1) if "reads" in counts else None,
        **{name: round(counts[key], 1) if key in counts else None for name, key in FIGURES.items()},
        "flushes": round(counts["flushes"], 1) if "flushes" in counts else None,
        "latency_ms": io_figures.latency_ms([counts]),
    }
