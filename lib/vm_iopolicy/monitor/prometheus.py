"""Turns a sample and the status report into Prometheus metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import Metric

from vm_iopolicy.engine import findings
from vm_iopolicy.host.block.io_counters import Reading
from vm_iopolicy.monitor import held_back, status_report
from vm_iopolicy.monitor.datastore_state import DatastoreView
from vm_iopolicy.monitor.sample import GUEST, JOBS, Consumer, Sample, expected_percentages

PREFIX = "vm_iopolicy_"
GAUGES = {
    "collected_timestamp_seconds": "When these metrics were collected.",
    "collection_success": "1 if this part (counters or settings) could be collected.",
    "service_up": "1 if vm-iopolicy.service is running and its governor is working.",
    "guest_info": "A running guest, its group, and whether it has a policy.",
    "guest_job_info": "A backup or a block job that is open on a guest's disk.",
    "guest_responsive": "1 if a running guest's counters could be read.",
    "disk_info": "A guest's disk, and a physical device beneath it.",
    "disk_limit_iops": "The limit in force on a guest's disk, in requests a second.",
    "disk_limit_bytes_per_second": "The limit in force on a guest's disk, in bytes a second.",
    "guest_limit_iops": "A guest's io.limit, for all of its disks, in requests a second.",
    "guest_limit_bytes_per_second": "A guest's io.limit, for all of its disks, in bytes a second.",
    "group_limit_iops": "The policy's limit on a group, in requests a second.",
    "group_limit_bytes_per_second": "The policy's limit on a group, in bytes a second.",
    "guest_weight": "The policy's weight for a guest on a physical device.",
    "guest_wanted_share_ratio": "A guest's share of a physical device if all guests were busy.",
    "guest_minimum_iops": "The policy's minimum for a guest, in requests a second.",
    "guest_minimum_unmet": "1 if a running guest's minimum is drifted or unenforceable.",
    "device_info": "A physical device, and its I/O controller.",
    "device_speed_ratio": "A physical device's measured speed, divided by its calibrated speed.",
    "datastore_info": "A datastore that is not a plain local disk, and its controller.",
    "datastore_latency_seconds": "A steered datastore's latency, as the service last measured it.",
    "datastore_threshold_seconds": "The latency above which a steered datastore is congested.",
    "datastore_congested": "1 if a steered datastore is congested.",
    "datastore_capacity_iops": "A steered datastore's stated or learnt requests a second.",
    "disk_datastore_info": "A guest's disk, and a datastore beneath it.",
    "disk_cap_iops": "The service's present cap on a guest's disk, in requests a second.",
    "disk_cap_bytes_per_second": "The service's present cap on a guest's disk, in bytes a second.",
    "guest_datastore_weight": "The policy's weight for a guest on a datastore.",
    "guest_datastore_wanted_share_ratio": "A guest's share of a datastore if all guests were busy.",
    "settings": "The number of settings in each state.",
    "setting_state": "The state of a domain's setting.",
    "host_setting_state": "The state of a setting of a physical device, or of a group's jobs.",
    "broken_files": "The number of policy files with an error, and of faults of the host.",
    "broken_file_info": "A file with an error, and whether its last valid version is in use.",
    "refused_start_timestamp_seconds": "When a domain's latest start was refused.",
    "failure_timestamp_seconds": "When a change to a domain failed, if none has succeeded since.",
    "migration_unresolved": "1 if a migration is waiting for --resume or --abort.",
    "leftovers": "The number of the host's original values that are not restored yet.",
    "files_waiting": "1 if edited policy files are waiting for apply or resume.",
    "paused": "1 during a pause, in which drift is not repaired and no start is refused.",
    "override_end_timestamp_seconds": "When the last of a domain's overrides ends.",
    "group_override_end_timestamp_seconds": "When the last of a group's overrides ends.",
    "policy_lost": "1 for a domain that has lost its policy, as after a rename or a clone.",
}
COUNTERS = {
    "disk_requests": "Requests to a guest's disk.",
    "disk_bytes": "Bytes to and from a guest's disk.",
    "disk_flushes": "Flushes of a guest's disk.",
    "guest_held_back_seconds": "Time for which a guest was held back: by limit, cap or weight.",
    "guest_minimum_missed_seconds": "Time in which a busy guest got less than its minimum.",
    "guest_device_requests": "A guest's requests that went to a physical device.",
    "guest_device_bytes": "A guest's bytes that went to and from a physical device.",
    "guest_device_charged_seconds": "A physical device's time that iocost has charged to a guest.",
    "guest_device_weight_wait_seconds": "Time for which iocost has held a guest's requests back.",
    "guest_stalled_seconds": "Time in which one of a guest's host threads waited for I/O.",
    "datastore_bytes": "This host's bytes to and from a datastore, as the kernel counts them.",
    "jobs_device_requests": "Requests of a group's running host jobs to a physical device.",
    "jobs_device_bytes": "Bytes of a group's running host jobs to and from a physical device.",
}
SUMMARIES = {
    "disk_request_duration_seconds": "How long requests to a guest's disk have taken.",
    "datastore_request_duration_seconds": "How long requests to a datastore have taken.",
}
STATES = (
    findings.ENFORCED,
    findings.PENDING,
    findings.DRIFTED,
    findings.UNENFORCEABLE,
    findings.NOT_APPLICABLE,
)
UNMET = (findings.DRIFTED, findings.UNENFORCEABLE)
DIRECTIONS = ("read", "write")


class Exposition:
    """The metrics of one run. Only the first value that is added for a series is kept."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}
        self._seen: set[tuple[str, ...]] = set()

    def add(self, name: str, value: float, suffix: str = "", **labels: str) -> None:
        if name not in self._families:
            kind = "gauge" if name in GAUGES else "counter" if name in COUNTERS else "summary"
            self._families[name] = Metric(
                PREFIX + name, (GAUGES | COUNTERS | SUMMARIES)[name], kind
            )
        # node_exporter would drop the whole file for invalid UTF-8 or for a duplicate series.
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
    shares = {disk: expected_percentages(sample.consumers, disk) for disk in sample.disks}
    for consumer in sample.consumers:
        if consumer.kind == GUEST:
            _add_guest(out, consumer)
            for disk, competitors in consumer.competitors.items():
                labels = {"domain": consumer.name, "device": disk.name}
                if (share := shares.get(disk, {}).get(consumer.instance)) is not None:
                    out.add("guest_weight", competitors[0].weight, **labels)
                    out.add("guest_wanted_share_ratio", round(share / 100, 4), **labels)
        elif consumer.kind == JOBS:
            for disk, reading in consumer.uses.items():
                _add_amounts(out, "jobs_device", reading, group=consumer.name, device=disk.name)
    for name, held in held_back.read().items():
        for why in held_back.CAUSES:
            out.add("guest_held_back_seconds", held["seconds"][why], domain=name, by=why)
        out.add("guest_minimum_missed_seconds", held["seconds"]["missed"], domain=name)
    for view in sample.datastores.values():
        _add_datastore(out, view, sample)
    for group, limit in sample.group_limits.items():
        _add_rates(out, "group_limit", limit, group=group)


def add_status(out: Exposition, report: dict[str, Any]) -> None:
    states = Counter(each["state"] for each in status_report.settings(report))
    for state in STATES:
        out.add("settings", states[state], state=state)
    for domain in report["domains"]:
        for each in domain["settings"]:
            out.add("setting_state", 1, domain=domain["name"], key=each["key"], state=each["state"])
            if each["key"] == "io.minimum" and domain["running"]:
                out.add("guest_minimum_unmet", each["state"] in UNMET, domain=domain["name"])
    for each in report["host"]:
        out.add("host_setting_state", 1, subject=each["name"], key=each["key"], state=each["state"])
    for each in report["disks"]:
        out.add("device_speed_ratio", each["percent_of_model"] / 100, device=each["name"])
    out.add("broken_files", len({each["path"] for each in report["problems"]}))
    for each in report["problems"]:
        in_use = _boolean_label(each["last_valid_in_use"])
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
    for each in sorted(report["group_overrides"], key=lambda each: -_seconds(each["until"])):
        out.add(
            "group_override_end_timestamp_seconds", _seconds(each["until"]), group=each["group"]
        )
    for each in report["lost_policies"]:
        out.add("policy_lost", 1, domain=each["domain"])


def _add_datastore(out: Exposition, view: DatastoreView, sample: Sample) -> None:
    key, described = view.datastore.id, view.describe()
    named = {"datastore": view.datastore.name}
    controller = view.controller or "none"
    out.add("datastore_info", 1, id=key, kind=view.datastore.kind, controller=controller, **named)
    for name, field, scale in (
        ("latency_seconds", "latency_ms", 1000),
        ("threshold_seconds", "threshold_ms", 1000),
        ("congested", "congested", 1),
        ("capacity_iops", "capacity_iops", 1),
    ):
        if described[field] is not None:
            out.add(f"datastore_{name}", described[field] / scale, **named)
    sources = view.sources
    if done := [each for (of, _), each in sample.datastore_counters.items() if of in sources]:
        requests, size, milliseconds = map(sum, zip(*done, strict=True))
        out.add("datastore_bytes", size, **named)
        out.add("datastore_request_duration_seconds", milliseconds / 1000, "_sum", **named)
        out.add("datastore_request_duration_seconds", requests, "_count", **named)
    wanted = expected_percentages(sample.consumers, key)
    for consumer in (each for each in sample.consumers if key in each.on_datastores):
        labels = {"domain": consumer.name, **named}
        for drive in (each for each in consumer.drives if key in each.datastores):
            out.add("disk_datastore_info", 1, disk=drive.name, **labels)
        if (share := wanted.get(consumer.instance)) is not None:
            out.add("guest_datastore_weight", consumer.on_datastores[key].weight, **labels)
            out.add("guest_datastore_wanted_share_ratio", round(share / 100, 4), **labels)


def _add_guest(out: Exposition, consumer: Consumer) -> None:
    domain = consumer.name
    out.add(
        "guest_info",
        1,
        domain=domain,
        group=consumer.group or "",
        managed=_boolean_label(consumer.managed),
    )
    out.add("guest_responsive", not consumer.trouble, domain=domain)
    for job in consumer.jobs:
        out.add("guest_job_info", 1, domain=domain, disk=job.disk, kind=job.kind)
    for drive in consumer.drives:
        labels = {"domain": domain, "disk": drive.name}
        for disk in drive.beneath:
            out.add("disk_info", 1, device=disk.name, **labels)
        _add_rates(out, "disk_limit", drive.served.limit, **labels)
        _add_rates(out, "disk_cap", drive.cap, **labels)
        if reading := drive.served.reading:
            _add_amounts(out, "disk", reading, **labels)
            out.add("disk_flushes", reading.counts.get("flushes", 0), **labels)
            for direction in (each for each in DIRECTIONS if f"{each}_time" in reading.counts):
                for suffix, key in (
                    ("_sum", f"{direction}_time"),
                    ("_count", f"timed_{direction}s"),
                ):
                    value = reading.counts[key]
                    out.add(
                        "disk_request_duration_seconds",
                        value,
                        suffix,
                        direction=direction,
                        **labels,
                    )
    for disk, reading in consumer.uses.items():
        labels = {"domain": domain, "device": disk.name}
        if disk not in consumer.spread:
            _add_amounts(out, "guest_device", reading, **labels)
        for key, name in (("charged", "charged"), ("held", "weight_wait")):
            if key in reading.counts:
                out.add(f"guest_device_{name}_seconds", reading.counts[key], **labels)
    if consumer.pressure:
        out.add("guest_stalled_seconds", consumer.pressure.counts["stalled"], domain=domain)
    _add_rates(out, "guest_limit", consumer.limit, domain=domain)
    if consumer.minimum:
        out.add("guest_minimum_iops", consumer.minimum, domain=domain)


def _add_amounts(out: Exposition, name: str, reading: Reading, **labels: str) -> None:
    for direction in DIRECTIONS:
        out.add(f"{name}_requests", reading.counts[f"{direction}s"], direction=direction, **labels)
        out.add(
            f"{name}_bytes", reading.counts[f"{direction}_bytes"], direction=direction, **labels
        )


def _add_rates(out: Exposition, name: str, rates: Mapping[str, int], **labels: str) -> None:
    for key, value in rates.items():
        direction, _, what = key.rpartition("_")
        unit = "iops" if what == "iops" else "bytes_per_second"
        out.add(f"{name}_{unit}", value, direction=direction or "total", **labels)


def _seconds(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()


def _boolean_label(value: bool) -> str:
    return "true" if value else "false"
