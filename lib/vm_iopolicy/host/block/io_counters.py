"""Reads the kernel's I/O counters by block device and by cgroup, and turns them into rates."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from vm_iopolicy.host import hung_storage, kernel_files
from vm_iopolicy.host.block import blockstat
from vm_iopolicy.host.block.disks import BLOCK, Disk
from vm_iopolicy.host.cgroup import adjustments, hierarchy, io_max

# The counts that every reading has, each with its name in io.stat.
AMOUNTS = {"reads": "rios", "writes": "wios", "read_bytes": "rbytes", "write_bytes": "wbytes"}
# Numbers of requests, and the seconds that they took together. These may come from another layer
# than the other counts.
TIMES = ("timed_reads", "timed_writes", "read_time", "write_time")
# The seconds of disk time that iocost has charged, and those for which it delayed requests.
COSTS = {"charged": "cost.usage", "held": "cost.wait"}
IO_MAX = {"riops": "reads", "wiops": "writes", "rbps": "read_bytes", "wbps": "write_bytes"}

Counts = dict[str, float]


class Reading(NamedTuple):
    at: float
    counts: Counts  # A count that is not measured is left out.

    @classmethod
    def now(cls, counts: Counts) -> Reading:
        return cls(time.monotonic(), counts)


class MaxRate(NamedTuple):
    """A limit or a cap that is in force, and the counter that it limits."""

    at: float
    used: float
    rate: int
    burst: int = 0


class Served(NamedTuple):
    """One of a guest's disks, as its backend counts it."""

    reading: Reading | None
    limit: dict[str, int]  # By `iops`, `bandwidth`, and their `read_` and `write_` forms.
    max_rates: dict[str, MaxRate]
    cgroup: str | None = None  # Set only if the disk has a cgroup to itself.


def latency(parts: Collection[Counts]) -> float | None:
    """Return the mean seconds of a request, or None if no request has been timed."""
    timed = sum(each.get("timed_reads", 0) + each.get("timed_writes", 0) for each in parts)
    seconds = sum(each.get("read_time", 0) + each.get("write_time", 0) for each in parts)
    return seconds / timed if timed else None


def rates(before: Reading | None, after: Reading | None) -> Counts | None:
    """Return each count's growth per second, or None if a counter has been reset."""
    if not (before and after) or after.at <= before.at:
        return None
    grown = {key: n - before.counts[key] for key, n in after.counts.items() if key in before.counts}
    if any(n < 0 for n in grown.values()):
        return None
    return {key: n / (after.at - before.at) for key, n in grown.items()}


def together(readings: Iterable[Reading], part: float = 1) -> Reading:
    """Return the sum of the readings, multiplied by `part`."""
    every = list(readings)
    keys = dict.fromkeys(key for each in every for key in each.counts)
    counts = {key: part * sum(each.counts.get(key, 0) for each in every) for key in keys}
    return Reading(max(each.at for each in every), counts)


def of_device(name: str) -> Reading | None:
    """Read a device's counters. `busy` is the seconds in which it had a request in flight."""
    text = kernel_files.read_optional(f"{BLOCK}/{name}/stat")
    number = kernel_files.read_optional(f"{BLOCK}/{name}/dev") or ""
    # The counters of a hung disk can be read, but the files of its queue cannot.
    switch = f"{BLOCK}/{name}/queue/iostats"
    if not text or (hung_storage.answers(number) and kernel_files.read_optional(switch) == "0"):
        return None
    stat = blockstat.parse(text)._asdict()
    counts: Counts = {"busy": stat["busy_time"] / 1000}
    for direction in ("read", "write"):
        counts[f"{direction}s"] = counts[f"timed_{direction}s"] = stat[f"{direction}s"]
        counts[f"{direction}_bytes"] = stat[f"{direction}_bytes"]
        counts[f"{direction}_time"] = stat[f"{direction}_time"] / 1000
    return Reading.now(counts)


def of_cgroup(cgroup: str, on: Iterable[Disk]) -> dict[Disk, Reading] | None:
    """Read a cgroup's counters on these disks. Return None if it has no io controller."""
    found = hierarchy.counters(cgroup)
    if not kernel_files.exists(f"{hierarchy.TOP}{cgroup}/io.stat"):
        return None
    return {disk: Reading.now(_counts(found.get(disk.number, {}))) for disk in on}


def pressure(cgroup: str) -> Reading | None:
    """Read `stalled`: the seconds in which a thread of the cgroup waited for any I/O."""
    total = (
        adjustments.lines(f"{hierarchy.TOP}{cgroup}/io.pressure")
        .get("some", "")
        .partition("total=")[2]
    )
    return Reading.now({"stalled": int(total) / 1e6}) if total else None


def max_rates(cgroup: str) -> dict[str, MaxRate]:
    """Read the cgroup's io.max, including the caps by which the governor divides a shared limit."""
    lines = adjustments.lines(f"{hierarchy.TOP}{cgroup}/io.max")
    found = hierarchy.counters(cgroup) if lines else {}
    return {
        f"{cgroup} {device} {field}": MaxRate(
            time.monotonic(),
            _counts(found.get(device, {}))[IO_MAX[field]],
            io_max.effective_iops(rate, io_max.iops_step(device)) if "iops" in field else rate,
        )
        for device, line in lines.items()
        for field, rate in io_max.limits_in(line).items()
    }


def _counts(line: dict[str, float]) -> Counts:
    amounts = {key: line.get(field, 0) for key, field in AMOUNTS.items()}
    return amounts | {key: line[field] / 1e6 for key, field in COSTS.items() if field in line}
