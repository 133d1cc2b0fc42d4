"""A sample and the standing of the settings, as Prometheus metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric

from vm_iopolicy.engine import findings
from vm_iopolicy.host.block.io_counters import Reading
from vm_iopolicy.monitor import status_report
from vm_iopolicy.monitor.sample import GUEST, JOBS, Sample, User, wanted

PREFIX = "vm_iopolicy_"
GAUGES = {
    "collected_timestamp_seconds": "When these metrics were collected.",
    "collection_success": "Whether the counters, and the settings, could be collected.",
    "service_up": "Whether vm-iopolicy.service runs, and its governor is working.",
    "guest_info": "A running guest, its group, and whether it has a policy.",
    "guest_responsive": "Whether a running guest's hypervisor and storage gave its counters.",
    "disk_info": "A guest's disk, and a physical device beneath it.",
    "disk_limit_iops": "The limit in force on a guest's disk, in requests a second.",
    "disk_limit_bytes_per_second": "The limit in force on a guest's disk.",
    "guest_limit_iops": "The policy's limit on all of a guest's disks, in requests a second.",
    "guest_limit_bytes_per_second": "The policy's limit on all of a guest's disks.",
    "group_limit_iops": "The policy's limit on a group, in requests a second.",
    "group_limit_bytes_per_second": "The policy's limit on a group.",
    "guest_weight": "The policy's weight for a guest on a physical device.",
    "guest_wanted_share_ratio": "A guest's share of a physical device if all on it were busy.",
    "guest_minimum_iops": "The policy's minimum for a guest, in requests a second.",
    "guest_minimum_unmet": "Whether a running guest's minimum is not being kept.",
    "device_info": "A physical device, and its I/O controller.",
    "device_speed_ratio": "The speed of a physical device, as a part of its model's.",
    "settings": "How many settings are in each state.",
    "setting_state": "The state of a domain's setting.",
    "host_setting_state": "The state of a setting of a physical device, or of a group's jobs.",
    "broken_files": "How many policy files have a fault.",
    "broken_file_info": "A policy file with a fault, and whether its last valid version is in use.",
    "refused_start_timestamp_seconds": "When a domain's latest start was refused.",
    "failure_timestamp_seconds": "When a change to a domain last failed, if none has worked since.",
    "migration_unresolved": "Whether a migration has been left for --resume or --abort.",
    "leftovers": "How many of the host's values could not be put back yet.",
    "files_waiting": "Whether edited files are waiting for apply.",
    "paused": "Whether repairs and refusals are paused.",
    "override_end_timestamp_seconds": "When the last of a domain's overrides ends.",
}
COUNTERS = {
    "disk_requests": "Requests to a guest's disk.",
    "disk_bytes": "Bytes to and from a guest's disk.",
    "guest_device_requests": "A guest's requests that went to a physical device.",
    "guest_device_bytes": "A guest's bytes that went to and from a physical device.",
    "guest_device_charged_seconds": "A physical device's time that iocost has charged to a guest.",
    "guest_device_weight_wait_seconds": "Time for which iocost has held a guest's requests back.",
    "guest_stalled_seconds": "Time in which one of a guest's threads on the host slept for I/O.",
    "jobs_device_requests": "Requests of a group's running host jobs to a physical device.",
    "jobs_device_bytes": "Bytes of a group's running host jobs to and from a physical device.",
}
SUMMARIES = {"disk_request_duration_seconds": "How long requests to a guest's disk have taken."}
STATES = (
    findings.ENFORCED,
    findings.PENDING,
    findings.DRIFTED,
    findings.UNENFORCEABLE,
    findings.NOT_APPLICABLE,
)
NOT_KEPT = (findings.DRIFTED, findings.UNENFORCEABLE)
WAYS = ("read", "write")


class Exposition:
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}
        self._seen: set[tuple[str, ...]] = set()

    def add(self, name: str, value: float, suffix: str = "", **labels: str) -> None:
        if name not in self._families:
            kind = "gauge" if name in GAUGES else "counter" if name in COUNTERS else "summary"
            self._families[name] = Metric(
                PREFIX + name, (GAUGES | COUNTERS | SUMMARIES)[name], kind
            )
        # node_exporter would drop the whole file for bytes that are not UTF-8, or a series twice.
        labels = {
            key: text.encode(errors="backslashreplace").decode() for key, text in labels.items()
        }
        whole = PREFIX + name + ("_total" if name in COUNTERS else suffix)
        if (series := (whole, *labels.values())) not in self._seen:
            self._seen.add(series)
            self._families[name].add_sample(whole, labels, float(value))

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())

    def text(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)  # type: ignore[arg-type, unused-ignore]
        return generate_latest(registry)

    def series(self) -> list[dict[str, Any]]:
        return [
            {"name": each.name, "labels": each.labels, "value": each.value}
            for family in self.collect()
            for each in family.samples
        ]


def add_sample(out: Exposition, sample: Sample) -> None:
    for disk, physical in sample.disks.items():
        out.add("device_info", 1, device=disk.name, controller=physical.controller or "none")
    shares = {disk: wanted(sample.users, disk) for disk in sample.disks}
    for user in sample.users:
        if user.kind == GUEST:
            _add_guest(out, user)
            for disk, claims in user.claims.items():
                labels = {"domain": user.name, "device": disk.name}
                if (share := shares.get(disk, {}).get(user.run)) is not None:
                    out.add("guest_weight", claims[0].weight, **labels)
                    out.add("guest_wanted_share_ratio", round(share / 100, 4), **labels)
        elif user.kind == JOBS:
            for disk, reading in user.uses.items():
                _add_amounts(out, "jobs_device", reading, group=user.name, device=disk.name)
    for group, limit in sample.group_limits.items():
        _add_limit(out, "group", limit, group=group)


def add_standing(out: Exposition, report: dict[str, Any]) -> None:
    states = Counter(each["state"] for each in status_report.settings(report))
    for state in STATES:
        out.add("settings", states[state], state=state)
    for domain in report["domains"]:
        for each in domain["settings"]:
            out.add("setting_state", 1, domain=domain["name"], key=each["key"], state=each["state"])
            if each["key"] == "io.minimum" and domain["running"]:
                out.add("guest_minimum_unmet", each["state"] in NOT_KEPT, domain=domain["name"])
    for each in report["host"]:
        out.add("host_setting_state", 1, subject=each["name"], key=each["key"], state=each["state"])
    for each in report["disks"]:
        out.add("device_speed_ratio", each["percent_of_model"] / 100, device=each["name"])
    out.add("broken_files", len({each["path"] for each in report["problems"]}))
    for each in report["problems"]:
        in_use = _truth(each["last_valid_in_use"])
        out.add("broken_file_info", 1, path=each["path"], last_valid_in_use=in_use)
    for name, incidents in (("refused_start", report["refused"]), ("failure", report["failures"])):
        for each in reversed(incidents):
            out.add(f"{name}_timestamp_seconds", _seconds(each["time"]), domain=each["domain"])
    for each in report["migrations"]:
        out.add("migration_unresolved", not each["running"], domain=each["domain"])
    out.add("leftovers", len(report["leftovers"]))
    out.add("files_waiting", report["waiting"])
    out.add("paused", bool(report["paused"]))
    for each in sorted(report["overrides"], key=lambda each: -_seconds(each["until"])):
        out.add("override_end_timestamp_seconds", _seconds(each["until"]), domain=each["domain"])


def _add_guest(out: Exposition, user: User) -> None:
    domain = user.name
    out.add("guest_info", 1, domain=domain, group=user.group or "", managed=_truth(user.managed))
    out.add("guest_responsive", not user.trouble, domain=domain)
    for drive in user.drives:
        labels = {"domain": domain, "disk": drive.name}
        for disk in drive.beneath:
            out.add("disk_info", 1, device=disk.name, **labels)
        _add_limit(out, "disk", drive.served.limit, **labels)
        if reading := drive.served.reading:
            _add_amounts(out, "disk", reading, **labels)
            for way in (each for each in WAYS if f"{each}_time" in reading.counts):
                for suffix, key in (("_sum", f"{way}_time"), ("_count", f"timed_{way}s")):
                    value = reading.counts[key]
                    out.add("disk_request_duration_seconds", value, suffix, direction=way, **labels)
    for disk, reading in user.uses.items():
        labels = {"domain": domain, "device": disk.name}
        if disk not in user.spread:
            _add_amounts(out, "guest_device", reading, **labels)
        for key, name in (("charged", "charged"), ("held", "weight_wait")):
            if key in reading.counts:
                out.add(f"guest_device_{name}_seconds", reading.counts[key], **labels)
    if user.pressure:
        out.add("guest_stalled_seconds", user.pressure.counts["stalled"], domain=domain)
    _add_limit(out, "guest", user.limit, domain=domain)
    if user.minimum:
        out.add("guest_minimum_iops", user.minimum, domain=domain)


def _add_amounts(out: Exposition, name: str, reading: Reading, **labels: str) -> None:
    for way in WAYS:
        out.add(f"{name}_requests", reading.counts[f"{way}s"], direction=way, **labels)
        out.add(f"{name}_bytes", reading.counts[f"{way}_bytes"], direction=way, **labels)


def _add_limit(out: Exposition, name: str, limit: Mapping[str, int], **labels: str) -> None:
    for key, value in limit.items():
        way, _, what = key.rpartition("_")
        unit = "iops" if what == "iops" else "bytes_per_second"
        out.add(f"{name}_limit_{unit}", value, direction=way or "total", **labels)


def _seconds(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()


def _truth(value: bool) -> str:
    return "true" if value else "false"
