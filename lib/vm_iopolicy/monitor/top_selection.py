"""Narrows a report of `top` to some guests, and adds up the guests of each group."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from vm_iopolicy.monitor.sample import GUEST, HOST
from vm_iopolicy.policy.runtime import patterns

SUMS = ("iops", "read_iops", "write_iops", "read_bandwidth", "write_bandwidth")
THROTTLES = ("at_limit_percent", "at_cap_percent", "weight_wait_percent")


def only(report: dict[str, Any], globs: list[str]) -> dict[str, Any]:
    """Keep the guests whose names match. Their shares are still those among all guests."""
    if not globs:
        return report
    names = {
        glob: [g["name"] for g in report["guests"] if patterns.matches(glob, g["name"])]
        for glob in globs
    }
    chosen = {name for found in names.values() for name in found}
    guests = [each for each in report["guests"] if each["name"] in chosen]
    unmatched = [glob for glob, found in names.items() if not found]
    return report | {"guests": guests, "others": [], "unmatched": unmatched}


def with_groups(report: dict[str, Any]) -> dict[str, Any]:
    """Add a row for each group, the busiest first. The guests without a group share one."""
    members = defaultdict(list)
    for consumer in report["guests"] + report["others"]:
        if consumer["kind"] != HOST:
            members[consumer["group"]].append(consumer)
    rows = [_group(name, consumers) for name, consumers in members.items()]
    return report | {"groups": sorted(rows, key=lambda row: (-row["noise"], -row["iops"]))}


def _group(name: str | None, consumers: list[dict[str, Any]]) -> dict[str, Any]:
    disks = [disk for consumer in consumers for disk in consumer["disks"]]
    timed = [disk for disk in disks if disk["latency_ms"] is not None and disk["iops"]]
    requests = sum(disk["iops"] for disk in timed)
    waited = sum(disk["iops"] * disk["latency_ms"] for disk in timed)
    return {
        "name": name,
        "guests": sum(consumer["kind"] == GUEST for consumer in consumers),
        "busiest": max(consumers, key=lambda consumer: consumer["noise"])["name"],
        "noise": round(min(100, sum(consumer["noise"] for consumer in consumers)), 1),
        **{key: round(sum(disk[key] or 0 for disk in disks), 1) for key in SUMS},
        "latency_ms": round(waited / requests, 3) if requests else None,
        **{
            key: max((disk[key] for disk in disks if disk[key] is not None), default=None)
            for key in THROTTLES
        },
    }
