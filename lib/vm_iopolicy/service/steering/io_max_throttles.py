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
        # For each capped flow, the IOPS that it is to get, and the rounded IOPS that it has.
        self._iops: dict[Flow, tuple[float, int]] = {}
        self._used: dict[Flow, float] = {}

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
        """A flow that fills a rounded cap is shown with what it would use under the exact cap."""
        found = {}
        for (cgroup, device), counts in used.items():
            for direction in ("read", "write"):
                flow = Flow(cgroup, (device,), direction)
                iops, scale = counts.get(f"{direction}s", 0), 1.0
                if flow in self._iops and iops >= NEARLY * min(self._iops[flow]):
                    self._used[flow], scale = iops, self._iops[flow][0] / iops
                found[flow] = Rate(scale * iops, scale * counts.get(f"{direction}_bytes", 0))
        return found

    def limit(self, flow: Flow) -> Rate:
        """The governor keeps each field within the limit when it writes it."""
        return UNLIMITED

    def cap_in_force(self, place: Place) -> dict[str, int]:
        fields = self.fields.get((_file(place[0]), place[1]), {})
        return {KEYS[field]: cap for field, cap in fields.items()}

    def set_caps(self, caps: dict[Flow, Rate]) -> None:
        self._steps = {
            device: self._steps.get(device) or io_max.iops_step(device)
            for device in {flow.names[0] for flow in caps}
        }
        rounded: dict[Flow, int] = {}
        for step in set(self._steps.values()):
            rounded |= self._round(
                {f: cap.iops for f, cap in caps.items() if self._steps[f.names[0]] == step}, step
            )
        self._iops = {flow: (cap.iops, rounded[flow]) for flow, cap in caps.items()}
        self._used, self.fields = {}, {}
        for flow, cap in caps.items():
            fields = self.fields.setdefault((_file(flow.owner), flow.names[0]), {})
            fields[f"{flow.direction[0]}iops"] = max(io_max.LOWEST_LIMIT, rounded[flow])
            fields[f"{flow.direction[0]}bps"] = max(io_max.LOWEST_LIMIT, round(cap.bps))

    def _round(self, caps: dict[Flow, float], step: int) -> dict[Flow, int]:
        dither, names = self._dithers[step], {flow: str(flow) for flow in caps}
        busy = caps.keys() & self._used.keys()
        for flow in busy:
            dither.make_up(names[flow], self._iops[flow][1] - self._used[flow])
        by_name = {names[flow]: cap for flow, cap in caps.items()}
        rounded = dither.round(by_name, {names[flow] for flow in busy}, step)
        return {flow: rounded[name] for flow, name in names.items()}


def _file(cgroup: str) -> str:
    return f"{hierarchy.TOP}{cgroup}/io.max"
