"""The kernel's counts of I/O, by block device and by cgroup."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import NamedTuple

from vm_iopolicy.host import disk_access, kernel
from vm_iopolicy.host.block import blockstat
from vm_iopolicy.host.block.disks import BLOCK, Disk
from vm_iopolicy.host.cgroup import adjustments, hierarchy

# What every reading has, with its name in io.stat.
AMOUNTS = {"reads": "rios", "writes": "wios", "read_bytes": "rbytes", "write_bytes": "wbytes"}
# Requests, and the seconds that they took together. They may be counted elsewhere than the rest.
TIMES = ("timed_reads", "timed_writes", "read_time", "write_time")
# Seconds of the disk that iocost has charged, and seconds for which it has held requests back.
COSTS = {"charged": "cost.usage", "held": "cost.wait"}
IO_MAX = {"riops": "reads", "wiops": "writes", "rbps": "read_bytes", "wbps": "write_bytes"}

Counts = dict[str, float]


class Reading(NamedTuple):
    at: float
    counts: Counts  # What is not measured is missing.

    @classmethod
    def now(cls, counts: Counts) -> Reading:
        return cls(time.monotonic(), counts)


class Cap(NamedTuple):
    """A limit in force, and the count that it holds back."""

    at: float
    used: float
    rate: int
    burst: int = 0


class Served(NamedTuple):
    """One of a guest's disks, as its backend counts it."""

    reading: Reading | None
    limit: dict[str, int]  # By iops, bandwidth, and their read_ and write_ forms.
    caps: dict[str, Cap]
    cgroup: str | None = None  # If it has one to itself.


def rates(before: Reading | None, after: Reading | None) -> Counts | None:
    """A second. None if a counter has started afresh."""
    if not (before and after) or after.at <= before.at:
        return None
    grown = {key: n - before.counts[key] for key, n in after.counts.items() if key in before.counts}
    if any(n < 0 for n in grown.values()):
        return None
    return {key: n / (after.at - before.at) for key, n in grown.items()}


def together(readings: Iterable[Reading], part: float = 1) -> Reading:
    every = list(readings)
    keys = dict.fromkeys(key for each in every for key in each.counts)
    counts = {key: part * sum(each.counts.get(key, 0) for each in every) for key in keys}
    return Reading(max(each.at for each in every), counts)


def of_device(name: str) -> Reading | None:
    """With `busy`, the seconds in which it had a request."""
    text = kernel.read_optional(f"{BLOCK}/{name}/stat")
    number = kernel.read_optional(f"{BLOCK}/{name}/dev") or ""
    # The counters of a hung disk can be read, but the files of its queue cannot.
    switch = f"{BLOCK}/{name}/queue/iostats"
    if not text or (disk_access.answers(number) and kernel.read_optional(switch) == "0"):
        return None
    stat = blockstat.parse(text)._asdict()
    counts: Counts = {"busy": stat["busy_time"] / 1000}
    for way in ("read", "write"):
        counts[f"{way}s"] = counts[f"timed_{way}s"] = stat[f"{way}s"]
        counts[f"{way}_bytes"] = stat[f"{way}_bytes"]
        counts[f"{way}_time"] = stat[f"{way}_time"] / 1000
    return Reading.now(counts)


def of_cgroup(cgroup: str, on: Iterable[Disk]) -> dict[Disk, Reading] | None:
    """None where the io controller does not count for it."""
    found = hierarchy.counters(cgroup)
    if not kernel.exists(f"{hierarchy.TOP}{cgroup}/io.stat"):
        return None
    return {disk: Reading.now(_counts(found.get(disk.number, {}))) for disk in on}


def pressure(cgroup: str) -> Reading | None:
    """`stalled`: the seconds in which one of its threads slept for I/O, whatever the cause."""
    total = (
        adjustments.lines(f"{hierarchy.TOP}{cgroup}/io.pressure")
        .get("some", "")
        .partition("total=")[2]
    )
    return Reading.now({"stalled": int(total) / 1e6}) if total else None


def caps(cgroup: str) -> dict[str, Cap]:
    """Its io.max as the kernel has it, which includes the governor's division of a total."""
    lines = adjustments.lines(f"{hierarchy.TOP}{cgroup}/io.max")
    found = hierarchy.counters(cgroup) if lines else {}
    return {
        f"{cgroup} {device} {field}": Cap(
            time.monotonic(),
            _counts(found.get(device, {}))[IO_MAX[field]],
            hierarchy.effective_iops(rate, hierarchy.iops_step(device))
            if "iops" in field
            else rate,
        )
        for device, line in lines.items()
        for field, rate in hierarchy.limits_in(line).items()
    }


def _counts(line: dict[str, float]) -> Counts:
    amounts = {key: line.get(field, 0) for key, field in AMOUNTS.items()}
    return amounts | {key: line[field] / 1e6 for key, field in COSTS.items() if field in line}
