"""Computes rates and shares from two samples, as `top --json` prints them. It does no I/O."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vm_iopolicy.engine.settings.disk_controllers import IOCOST
from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.block.io_counters import AMOUNTS, Counts, rates
from vm_iopolicy.monitor.sample import (
    GUEST,
    HOST,
    Consumer,
    GuestDiskCounters,
    Sample,
    expected_percentages,
)
from vm_iopolicy.monitor.time_at_limit import LimitTimer

BY_COST, BY_TRAFFIC = "iocost", "traffic"
# Guests' requests are counted when they begin and a disk's when they end, so the sums differ.
# A difference below this fraction of the disk's bytes is not reported as the host's I/O.
IN_FLIGHT = 0.02
FIGURES = {"read_iops": "reads", "write_iops": "writes"}
FIGURES |= {"read_bandwidth": "read_bytes", "write_bandwidth": "write_bytes"}


class _DiskShares:
    """How one physical disk was shared between two samples.

    `used` has each consumer's rates and `parts` its fraction of the disk, both by `run`.
    """

    def __init__(self, disk: Disk, before: Sample, after: Sample) -> None:
        self.disk, self.name = disk, disk.name
        earlier = {(user.run, user.counted_by): user.uses.get(disk) for user in before.users}
        previous = before.disks.get(disk)
        reading, self.controller = after.disks[disk]
        self.total = rates(previous.reading if previous else None, reading)
        self.used: dict[str, Counts] = {}
        for user in after.users:
            if found := rates(earlier.get((user.run, user.counted_by)), user.uses.get(disk)):
                self.used[user.run] = found
        own = self.used.pop(HOST, {})
        on_it = [user for user in after.users if disk in user.competitors]
        busy = [user for user in on_it if _requests(self.used.get(user.run, {}))]
        self.is_shown = bool(busy) or any(user.kind == GUEST for user in on_it)
        self.wanted = expected_percentages(busy, disk)

        # The host's I/O is what remains of the total. That is known only if every guest is counted.
        is_known = all(self._is_accounted_for(user) for user in after.users if user.kind != HOST)
        rest: Counts = {}
        if self.total and is_known and not after.failures:
            for key in ("read_bytes", "write_bytes"):
                rest[key] = max(0, self.total[key] - sum(each[key] for each in self.used.values()))
        charges = {run: each.get("charged", 0) for run, each in self.used.items()}
        is_charged = all(user.counted_by for user in on_it) and any(charges.values())
        if self.controller == IOCOST and is_charged:
            self.measure, self.parts = BY_COST, _parts(charges | {HOST: own.get("charged", 0)})
        else:
            self.measure, self.parts = BY_TRAFFIC, self._by_traffic(_bytes(rest))
        # A disk can look idle while iocost holds its guests back, so charged time counts as busy.
        self._charged = sum(charges.values()) + own.get("charged", 0)
        if any(own.values()) or _bytes(rest) > IN_FLIGHT * _bytes(self.total or {}):
            self.used[HOST] = own | rest
        if HOST not in self.used or not (rest or self.measure == BY_COST):
            del self.parts[HOST]

    @property
    def busy(self) -> float | None:
        return min(1, max(self.total["busy"], self._charged)) if self.total else None

    def _is_accounted_for(self, user: Consumer) -> bool:
        if self.disk in user.uses:
            return user.run in self.used and self.disk not in user.spread
        return not (user.trouble and (self.disk in user.competitors or not user.drives))

    def _by_traffic(self, of_host: float) -> dict[str, float]:
        """Return each consumer's fraction where iocost does not account for the disk.

        The kernel splits and merges requests, so the host's fraction is based on bytes alone.
        """
        host = of_host / (of_host + sum(map(_bytes, self.used.values())) or 1)
        return {run: (1 - host) * part for run, part in _traffic(self.used).items()} | {HOST: host}


def between(before: Sample, after: Sample, timers: Mapping[str, LimitTimer]) -> dict[str, Any]:
    """Return the report on the interval between two samples."""
    by_disk = {disk: _DiskShares(disk, before, after) for disk in after.disks}
    shown = {disk: each for disk, each in by_disk.items() if each.is_shown}
    earlier = {user.run: user for user in before.users}
    served = {user.run: _served(earlier.get(user.run), user) for user in after.users}
    overall = _traffic({run: _sum(each) for run, each in served.items()})
    users = []
    for user in after.users:
        previous, timer = earlier.get(user.run), timers.get(user.run) or LimitTimer()
        on = [each for disk, each in shown.items() if disk in user.competitors or user.kind == HOST]
        if user.kind == GUEST:
            drives = [_drive(each, previous, served[user.run], timer) for each in user.drives]
        else:
            on = [each for each in on if any(each.used.get(user.run, {}).values())]
            drives = [_on_disk(each, user, timer) for each in on]
        noises = [
            each.parts[user.run] * (1 if each.busy is None else each.busy)
            for each in on
            if user.run in each.parts
        ]
        stalled = (rates(previous and previous.pressure, user.pressure) or {}).get("stalled")
        users.append(
            {
                "kind": user.kind,
                "name": user.name,
                "group": user.group,
                "managed": user.managed,
                "noise": _percent(max(noises, default=overall[user.run])),
                "stalled_percent": _percent(stalled),
                "trouble": user.trouble,
                "disks": drives,
                "shares": [_share(each, user) for each in on],
            }
        )
    users.sort(key=rank)
    disks = [
        {"name": each.name, **_figures(each.total), "busy_percent": _percent(each.busy)}
        | {"controller": each.controller, "shares_by": each.measure}
        for each in shown.values()
    ]
    return {
        "seconds": round(after.at - before.at, 3),
        "disks": sorted(disks, key=lambda each: -(each["busy_percent"] or 0)),
        "guests": [each for each in users if each["kind"] == GUEST],
        "others": [each for each in users if each["kind"] != GUEST and each["disks"]],
        "errors": list(map(cause, after.failures)),
    }


def rank(user: dict[str, Any]) -> tuple[float, float, str]:
    """Return a sort key that puts the consumer with the largest part of a busy disk first."""
    return -user["noise"], -sum(each["iops"] or 0 for each in user["disks"]), user["name"]


def _served(previous: Consumer | None, now: Consumer) -> dict[str, Counts]:
    earlier = {each.name: each.served.reading for each in previous.drives} if previous else {}
    found = {each.name: rates(earlier.get(each.name), each.served.reading) for each in now.drives}
    return {name: counts for name, counts in found.items() if counts}


def _drive(
    drive: GuestDiskCounters,
    previous: Consumer | None,
    served: dict[str, Counts],
    timer: LimitTimer,
) -> dict[str, Any]:
    earlier = {(d.name, d.served.cgroup): d.costs for d in previous.drives} if previous else {}
    costs = rates(earlier.get((drive.name, drive.served.cgroup)), drive.costs) or {}
    own = served.get(drive.name)
    return {
        "name": drive.name,
        "on": [disk.name for disk in drive.beneath],
        "removable": drive.removable,
        **_figures(own),
        "limit": drive.served.limit,
        **_throttled(own, timer.percent(drive.name), costs.get("held")),
    }


def _on_disk(shares: _DiskShares, user: Consumer, timer: LimitTimer) -> dict[str, Any]:
    used = shares.used[user.run]
    return {
        "name": shares.name,
        "on": [shares.name],
        "removable": False,
        **_figures(used),
        "limit": {},
        **_throttled(used, timer.percent(""), used.get("held")),
    }


def _throttled(used: Counts | None, at_limit: float | None, held: float | None) -> dict[str, Any]:
    """An idle disk is reported as not throttled, even if it shares a limit or a weight."""
    part = 0 if used and "reads" in used and not _requests(used) else 1
    return {
        "at_limit_percent": None if at_limit is None else round(part * at_limit, 1),
        "weight_wait_percent": None if held is None else _percent(part * held),
    }


def _share(shares: _DiskShares, user: Consumer) -> dict[str, Any]:
    expected, competitors = shares.wanted.get(user.run), user.competitors.get(shares.disk)
    return {
        "disk": shares.name,
        "percent": _percent(shares.parts.get(user.run)),
        "wanted_percent": None if expected is None else round(expected, 1),
        "weight": competitors[0].weight if competitors and user.kind == GUEST else None,
    }


def _figures(found: Counts | None) -> dict[str, float | None]:
    counts = found or {}
    timed = counts.get("timed_reads", 0) + counts.get("timed_writes", 0)
    seconds = counts.get("read_time", 0) + counts.get("write_time", 0)
    return {
        "iops": round(_requests(counts), 1) if "reads" in counts else None,
        **{name: round(counts[key], 1) if key in counts else None for name, key in FIGURES.items()},
        "latency_ms": round(1000 * seconds / timed, 3) if timed else None,
    }


def _traffic(used: dict[str, Counts]) -> dict[str, float]:
    """Return the mean of each consumer's fraction of the requests and its fraction of the bytes.

    Either figure alone would hide a guest with many small requests, or one with few large ones.
    """
    requests, sizes = (
        _parts({run: of(each) for run, each in used.items()}) for of in (_requests, _bytes)
    )
    return _parts({run: requests[run] + sizes[run] for run in used})


def _parts(amounts: dict[str, float]) -> dict[str, float]:
    total = sum(amounts.values()) or 1
    return {run: amount / total for run, amount in amounts.items()}


def _sum(served: dict[str, Counts]) -> Counts:
    return {key: sum(each[key] for each in served.values()) for key in AMOUNTS}


def _requests(counts: Counts) -> float:
    return counts.get("reads", 0) + counts.get("writes", 0)


def _bytes(counts: Counts) -> float:
    return counts.get("read_bytes", 0) + counts.get("write_bytes", 0)


def _percent(part: float | None) -> float | None:
    return None if part is None else round(100 * min(1, part), 1)
