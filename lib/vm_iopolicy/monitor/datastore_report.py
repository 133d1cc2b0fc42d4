"""Describes the datastores for `status`: their load and latency, and their guests' shares."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable
from typing import Any

from vm_iopolicy.engine import expected_shares
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.qos import steered_datastores
from vm_iopolicy.engine.settings.disk_controllers import HostDisks
from vm_iopolicy.host import datastore_counters
from vm_iopolicy.host.datastores import Datastore
from vm_iopolicy.monitor import datastore_state, io_figures
from vm_iopolicy.monitor.datastore_state import DatastoreView

# For how many seconds the kernel's counters are watched, where the service does not watch them.
MEASURED_FOR = 0.25


def rows(
    used: Iterable[Datastore], host: HostDisks, ledger: Ledger, names: Collection[str]
) -> list[dict[str, Any]]:
    """Return `datastores` of `status --json`. With `names`, only those guests are listed."""
    views = datastore_state.views(used, host, ledger).values()
    measured = _measure([] if names else [v for v in views if v.sources and not v.report])
    found = []
    for view in views:
        guests = _guests(view, view.entry) if view.entry else []
        counted = [each for each in guests if each["iops"] is not None]
        totals = {
            key: round(sum(each[key] for each in counted), 1) if counted else None
            for key in ("iops", "bandwidth")
        }
        listed = [each for each in guests if not names or each["name"] in names]
        figures = measured.get(view.datastore.id, totals)
        found.append(view.describe() | figures | {"guests": listed})
    return found


def _measure(views: list[DatastoreView]) -> dict[str, dict[str, Any]]:
    if not views:
        return {}
    began, before = time.monotonic(), datastore_state.read_counters(views)
    time.sleep(MEASURED_FOR)
    seconds, after = time.monotonic() - began, datastore_state.read_counters(views)
    return {
        view.datastore.id: datastore_state.kernel_figures(done, seconds)
        for view in views
        if (done := datastore_counters.between(before, after, view.sources))
    }


def _guests(
    view: DatastoreView, entry: steered_datastores.SteeredDatastore
) -> list[dict[str, Any]]:
    """Return the guests and host jobs on a steered datastore, with the largest share first."""
    participants = {each["key"]: each for each in entry.participants}
    seen = {key: report for key in participants if (report := view.participant(key))}
    fractions = io_figures.shares(
        {
            key: {"reads": each["iops"], "read_bytes": each["bandwidth"]}
            for key, each in seen.items()
        }
    )
    competitors = {
        key: expected_shares.of_participant(each, entry, view.capacity)
        for key, each in participants.items()
    }
    busy = {key: each for key, each in competitors.items() if fractions.get(key)}
    wanted = dict(zip(busy, expected_shares.divide([*busy.values()]), strict=True))
    found = [
        {
            "name": each.name,
            "group": each.group,
            "weight": each.weight,
            "iops": seen[key]["iops"] if key in seen else None,
            "bandwidth": seen[key]["bandwidth"] if key in seen else None,
            "percent": io_figures.percent(fractions.get(key)),
            "wanted_percent": round(wanted[key], 1) if key in wanted else None,
            "caps": seen[key]["caps"] if key in seen else {},
        }
        for key, each in competitors.items()
    ]
    return sorted(found, key=lambda each: (-(each["percent"] or 0), each["name"]))
