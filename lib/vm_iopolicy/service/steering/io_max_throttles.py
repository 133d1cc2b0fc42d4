"""Counts a guest's I/O in its cgroup's io.stat, and computes its caps as fields of io.max.

The kernel does not deliver a low cap on requests exactly. It rounds the cap to a step, each write
costs about one request, and a full queue of reads holds up the writes. So the requests that a busy
place really got are compared with its cap, and the difference is added to its next cap.
"""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.governor.dither import Dither
from vm_iopolicy.governor.steering.controller_types import UNLIMITED, Rate
from vm_iopolicy.host import datastore_counters, kernel_files
from vm_iopolicy.host.block.io_counters import AMOUNTS, Counts, Reading
from vm_iopolicy.host.cgroup import adjustments, hierarchy, io_max
from vm_iopolicy.service.steering.rate_sums import total_of
from vm_iopolicy.service.steering.throttle_types import Flow, Place

KEYS = {"riops": "read_iops", "wiops": "write_iops"}
KEYS |= {"rbps": "read_bandwidth", "wbps": "write_bandwidth"}
# A place is busy if it uses this much of its cap, apart from the one request that a write costs.
BUSY = 0.7
# A place can be ahead of its cap or behind it by one of the kernel's steps, and by this much of the
# cap. Any further shortfall is taken to be requests that the guest did not want.
MOST_OWED = 0.1
# A few requests say little about the mix of reads and writes, and a wrong mix makes the next cap
# wrong. So the earlier mix counts for as much as this many requests.
EARLIER_MIX = 50


class _Cap(NamedTuple):
    """The cap on requests of one place, per second."""

    exact: float  # For each direction.
    written: int
    read_part: float
    owed: float  # The requests of both directions by which it is behind the exact cap.

    @property
    def total(self) -> float:
        """What the exact cap allows in both directions together."""
        return self.exact / max(self.read_part, 1 - self.read_part)


class IoMaxThrottles:
    """Works out the fields of io.max. The governor writes them, with its other adjustments."""

    def __init__(self) -> None:
        self.fields: dict[adjustments.Place, dict[str, int]] = {}
        self._steps: dict[str, int] = {}  # By device.
        self._caps: dict[Place, _Cap] = {}
        # What has been seen since the caps were set.
        self._read_parts: dict[Place, float] = {}
        self._owed: dict[Place, float] = {}  # To the busy places.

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
        """What a busy place is still owed counts as used, so it is seen to fill its exact cap.

        That amount is bounded. A shortfall that the next caps do not make up for therefore shows.
        """
        found = {}
        for place, counts in used.items():
            total, reads = total_of(counts).iops, counts.get("reads", 0)
            read_part, shown = reads / total if total else 0.5, total
            if (cap := self._caps.get(place)) and total:
                read_part = (reads + EARLIER_MIX * cap.read_part) / (total + EARLIER_MIX)
                if max(reads, total - reads) + 1 >= BUSY * min(cap.exact, cap.written):
                    self._owed[place] = _owed_after(cap, total, self._steps[place[1]])
                    shown += self._owed[place] - cap.owed
            self._read_parts[place] = read_part
            for direction, part in (("read", read_part), ("write", 1 - read_part)):
                size = counts.get(f"{direction}_bytes", 0) * (shown / total if total else 1)
                found[Flow(place[0], (place[1],), direction)] = Rate(part * shown, size)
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
        earlier, self._caps = self._caps, {}
        for place, iops in exact.items():
            owed = self._owed.get(place, earlier[place].owed if place in earlier else 0)
            self._caps[place] = _Cap(iops, 0, self._read_parts.get(place, 0.5), owed)
        for step in set(self._steps.values()):
            self._round(step)
        self._read_parts, self._owed, self.fields = {}, {}, {}
        for flow, cap in caps.items():
            fields = self.fields.setdefault((_file(flow.owner), flow.names[0]), {})
            fields[f"{flow.direction[0]}iops"] = self._caps[flow.places[0]].written
            fields[f"{flow.direction[0]}bps"] = max(io_max.LOWEST_LIMIT, round(cap.bps))

    def _round(self, step: int) -> None:
        """Choose the values to write on the devices that have this step."""
        caps = {place: cap for place, cap in self._caps.items() if self._steps[place[1]] == step}
        due = {
            str(place): max(io_max.LOWEST_LIMIT, cap.exact * (1 + cap.owed / cap.total))
            for place, cap in caps.items()
        }
        # What is owed includes the errors of earlier rounding, so the dither must not keep them.
        rounded = Dither().round(due, set(map(str, self._owed)), step)
        self._caps |= {at: cap._replace(written=rounded[str(at)]) for at, cap in caps.items()}


def _owed_after(cap: _Cap, used: float, step: int) -> float:
    """An amount that is beyond the bound of a new cap can only shrink."""
    bound = cap.total * (step / cap.exact + MOST_OWED)
    return max(min(cap.owed, -bound), min(max(cap.owed, bound), cap.owed + cap.total - used))


def _file(cgroup: str) -> str:
    return f"{hierarchy.TOP}{cgroup}/io.max"
