"""Counts a guest's I/O in its cgroup's io.stat, and computes its caps as fields of io.max."""

from __future__ import annotations

from collections import defaultdict

from vm_iopolicy.governor.dither import Dither
from vm_iopolicy.governor.divider import NEARLY
from vm_iopolicy.governor.steering.controller_types import UNLIMITED, Rate
from vm_iopolicy.host import datastore_counters, kernel_files
from vm_iopolicy.host.block.io_counters import AMOUNTS, Counts, Reading
from vm_iopolicy.host.cgroup import adjustments, hierarchy, io_max
from vm_iopolicy.service.steering.throttle_types import Flow, Place

KEYS = {"riops": "read_iops", "wiops": "write_iops"}
KEYS |= {"rbps": "read_bandwidth", "wbps": "write_bandwidth"}


class IoMaxThrottles:
    """Works out the fields of io.max. The governor writes them, with its other adjustments."""

    def __init__(self) -> None:
        self.fields: dict[adjustments.Place, dict[str, int]] = {}
        self._dithers: dict[int, Dither] = defaultdict(Dither)  # By the kernel's step.
        self._steps: dict[str, int] = {}  # By device.
        # For each capped place, the IOPS that each direction is to get, and the rounded IOPS.
        self._iops: dict[Place, tuple[float, int]] = {}
        self._used: dict[Place, float] = {}  # In the busier direction, if that filled its cap.

    def reading(self, place: Place) -> Reading | None:
        cgroup, device = place
        counts = hierarchy.counters_in(hierarchy.counter_lines(cgroup).get(device, ""))
        found = {key: counts.get(field, 0) for key, field in AMOUNTS.items()}
        # A cgroup has no times. Those of the device are all that a ZFS pool shows of its latency.
        for done in datastore_counters.read([device], with_nfs=False).values():
            found |= {"timed_reads": done.requests, "read_time": done.time / 1000}
        return Reading.now(found)

    def trouble(self, place: Place) -> str | None:
        has_controller = kernel_files.exists(_file(place[0]))
        return None if has_controller else "its cgroup has no io controller"

    def flows(self, used: dict[Place, Counts]) -> dict[Flow, Rate]:
        """A place that fills a rounded cap is shown with what it would use under the exact cap."""
        found = {}
        for place, counts in used.items():
            most, scale = max(counts.get("reads", 0), counts.get("writes", 0)), 1.0
            if place in self._iops and most >= NEARLY * min(self._iops[place]):
                self._used[place], scale = most, self._iops[place][0] / most
            for direction in ("read", "write"):
                found[Flow(place[0], (place[1],), direction)] = Rate(
                    scale * counts.get(f"{direction}s", 0),
                    scale * counts.get(f"{direction}_bytes", 0),
                )
        return found

    def limit(self, flow: Flow) -> Rate:
        """The governor keeps each field within the limit when it writes it."""
        return UNLIMITED

    def cap_in_force(self, place: Place) -> dict[str, int]:
        fields = self.fields.get((_file(place[0]), place[1]), {})
        return {KEYS[field]: cap for field, cap in fields.items()}

    def set_caps(self, caps: dict[Flow, Rate]) -> None:
        """Reads and writes wait in one queue of the guest's, so they are rounded the same way."""
        exact: dict[Place, float] = {}
        for flow, cap in caps.items():
            exact[flow.places[0]] = max(cap.iops, exact.get(flow.places[0], 0))
        self._steps = {
            device: self._steps.get(device) or io_max.iops_step(device)
            for device in {device for _, device in exact}
        }
        rounded: dict[Place, int] = {}
        for step in set(self._steps.values()):
            rounded |= self._round(
                {place: cap for place, cap in exact.items() if self._steps[place[1]] == step}, step
            )
        self._iops = {place: (cap, rounded[place]) for place, cap in exact.items()}
        self._used, self.fields = {}, {}
        for flow, cap in caps.items():
            fields = self.fields.setdefault((_file(flow.owner), flow.names[0]), {})
            fields[f"{flow.direction[0]}iops"] = max(io_max.LOWEST_LIMIT, rounded[flow.places[0]])
            fields[f"{flow.direction[0]}bps"] = max(io_max.LOWEST_LIMIT, round(cap.bps))

    def _round(self, caps: dict[Place, float], step: int) -> dict[Place, int]:
        dither, names = self._dithers[step], {place: str(place) for place in caps}
        busy = caps.keys() & self._used.keys()
        for place in busy:
            dither.make_up(names[place], self._iops[place][1] - self._used[place])
        by_name = {names[place]: cap for place, cap in caps.items()}
        rounded = dither.round(by_name, {names[place] for place in busy}, step)
        return {place: rounded[name] for place, name in names.items()}


def _file(cgroup: str) -> str:
    return f"{hierarchy.TOP}{cgroup}/io.max"
