"""Gathers what is known of the datastores that `top`, `status` and `metrics` show."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.qos import governor_status, steered_datastores
from vm_iopolicy.engine.settings import guest_storage, minimums
from vm_iopolicy.engine.settings.disk_controllers import THROTTLE, HostDisks
from vm_iopolicy.host import datastore_counters, datastores
from vm_iopolicy.host.datastores import Datastore
from vm_iopolicy.monitor.physical_disk_report import controller_of
from vm_iopolicy.util.errors import Error, cause

# Where a datastore's latency was measured.
BY_KERNEL, BY_SERVICE, BY_GUESTS = "kernel", "service", "guests"


class DatastoreView(NamedTuple):
    datastore: Datastore
    controller: str | None
    capacity: int | None = None  # The IOPS that minimums count on, if it is steered.
    # What the ledger asks of the service. It asks nothing while no guest there has a weight.
    entry: steered_datastores.SteeredDatastore | None = None
    report: steered_datastores.DatastoreReport | None = None
    trouble: str | None = None  # Why the service is not doing what the ledger asks.

    @property
    def sources(self) -> list[str]:
        """The keys of its counters in a `datastore_counters.Reading`."""
        return [*(device.number for device in self.datastore.devices), *self.datastore.nfs_servers]

    @property
    def is_steered(self) -> bool:
        return self.controller == THROTTLE

    def participant(self, key: str) -> steered_datastores.ParticipantReport | None:
        return self.report["participants"].get(key) if self.report else None

    def describe(self) -> dict[str, Any]:
        """Return the JSON fields that need no measurement of the caller's."""
        report = self.report
        latency = milliseconds(report["latency"]) if report else None
        return {
            "name": self.datastore.name,
            "id": self.datastore.id,
            "kind": self.datastore.kind,
            "disks": [disk.name for disk in self.datastore.disks],
            "controller": self.controller,
            "latency_ms": latency,
            "latency_by": None if latency is None else BY_SERVICE,
            "congested": report["congested"] if report else None,
            "threshold_ms": milliseconds(report["threshold"]) if report else None,
            "capacity_iops": self.capacity,
            "trouble": self.trouble,
        }


def views(used: Iterable[Datastore], host: HostDisks, ledger: Ledger) -> dict[str, DatastoreView]:
    """Return them by id. A plain disk that is not steered is left out: it is a physical disk."""
    every = sorted(datastores.merged(used), key=lambda each: each.name)
    found = _steered(list(filter(host.is_steered, every)), host, ledger)
    for each in (each for each in every if each.id not in found):
        if each.obstacle:
            found[each.id] = DatastoreView(each, None)
        elif each.kind != datastores.DISK:
            controllers = set(map(controller_of, each.disks))
            found[each.id] = DatastoreView(
                each, controllers.pop() if len(controllers) == 1 else None
            )
    return found


def _steered(chosen: list[Datastore], host: HostDisks, ledger: Ledger) -> dict[str, DatastoreView]:
    if not chosen:
        return {}
    try:
        entries = {each.id: each for each in steered_datastores.datastores(ledger)}
        trouble = governor_status.trouble(steered_datastores.REPORT)
        # The last report of a service that is stuck no longer describes the storage.
        reports = {} if trouble else steered_datastores.report()
        capacities = {each.id: minimums.capacity_of(each, host) for each in chosen}
    except (Error, OSError) as error:
        return {each.id: DatastoreView(each, THROTTLE, trouble=cause(error)) for each in chosen}
    if not governor_status.is_governed():
        trouble = guest_storage.NOT_STEERED
    found = {}
    for each in chosen:
        entry, report = entries.get(each.id), reports.get(each.id)
        why = report["trouble"] if report else trouble if entry else None
        if entry and report and not why:
            why = _guests_not_steered(entry, report)
        capacity = round(capacities[each.id] or 0) or None
        found[each.id] = DatastoreView(each, THROTTLE, capacity, entry, report, why)
    return found


def _guests_not_steered(
    entry: steered_datastores.SteeredDatastore, report: steered_datastores.DatastoreReport
) -> str | None:
    """A guest without a policy has no setting of its own that could report this."""
    causes = [
        f"{each['name']} is not being steered: {seen['trouble']}"
        for each in entry.participants
        if (seen := report["participants"].get(each["key"])) and seen["trouble"]
    ]
    return "; ".join(causes) or None


def read_counters(shown: Iterable[DatastoreView]) -> datastore_counters.Reading:
    found = [view.datastore for view in shown]
    numbers = {device.number for each in found for device in each.devices}
    return datastore_counters.read(numbers, any(each.nfs_servers for each in found))


def kernel_figures(done: datastore_counters.Counters, seconds: float) -> dict[str, Any]:
    """Return the JSON fields for the requests that the kernel completed in this time."""
    return {
        "iops": round(done.requests / seconds, 1),
        "bandwidth": round(done.bytes / seconds, 1),
        "latency_ms": round(done.time / done.requests, 3) if done.requests else None,
        "latency_by": BY_KERNEL if done.requests else None,
    }


def milliseconds(microseconds: int | None) -> float | None:
    return None if microseconds is None else round(microseconds / 1000, 3)
