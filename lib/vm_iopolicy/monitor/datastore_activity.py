"""Computes a datastore's rates, latency and shares from two samples. It does no I/O."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vm_iopolicy.host import datastore_counters
from vm_iopolicy.host.block.io_counters import Counts
from vm_iopolicy.monitor import datastore_state, io_figures
from vm_iopolicy.monitor.datastore_state import DatastoreView
from vm_iopolicy.monitor.sample import Consumer, Sample, expected_percentages


class DatastoreShares:
    """How the guests shared one datastore between two samples.

    `served` has the rates of each guest's disks, by `instance` and then by the disk's name.
    """

    def __init__(
        self,
        view: DatastoreView,
        before: Sample,
        after: Sample,
        served: Mapping[str, Mapping[str, Counts]],
    ) -> None:
        self._view, self._id = view, view.datastore.id
        self._seconds = after.at - before.at
        self._done = datastore_counters.between(
            before.datastore_counters, after.datastore_counters, view.sources
        )
        throttled = {
            (consumer.instance, drive)
            for consumer in (*before.consumers, *after.consumers)
            for drive, _ in consumer.max_rates
        }
        self._used: dict[str, Counts] = {}
        # The times of these disks include no wait for a limit or a cap.
        self._unthrottled: list[Counts] = []
        for consumer in after.consumers:
            instance = consumer.instance
            own = {
                drive.name: served[instance][drive.name]
                for drive in consumer.drives
                if self._id in drive.datastores and drive.name in served[instance]
            }
            if own:
                self._used[instance] = io_figures.total(own.values())
            self._unthrottled += [
                own[drive.name]
                for drive in consumer.drives
                if drive.name in own and len(drive.datastores) == 1
                if throttled.isdisjoint([(instance, drive.name), (instance, "")])
            ]
        self.fractions = io_figures.shares(self._used)
        busy = [c for c in after.consumers if io_figures.requests(self._used.get(c.instance, {}))]
        self._wanted = expected_percentages(busy, self._id)
        self.is_congested = bool(view.report and view.report["congested"])

    def row(self) -> dict[str, Any]:
        row = self._view.describe()
        if self._done and self._seconds:
            return row | datastore_state.kernel_figures(self._done, self._seconds)
        used = io_figures.total(self._used.values())
        row["iops"] = round(io_figures.requests(used), 1) if self._used else None
        row["bandwidth"] = round(io_figures.size(used), 1) if self._used else None
        if (latency := io_figures.latency_ms(self._unthrottled)) is not None:
            row |= {"latency_ms": latency, "latency_by": datastore_state.BY_GUESTS}
        return row

    def share_row(self, consumer: Consumer) -> dict[str, Any]:
        wanted = self._wanted.get(consumer.instance)
        return {
            "datastore": self._view.datastore.name,
            "percent": io_figures.percent(self.fractions.get(consumer.instance)),
            "wanted_percent": None if wanted is None else round(wanted, 1),
            "weight": consumer.competitors_on(self._id)[0].weight,
        }
