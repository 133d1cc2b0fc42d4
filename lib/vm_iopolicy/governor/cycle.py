"""Computes each round's cgroup adjustments from the ledger's terms and the kernel's counters."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from vm_iopolicy.engine.qos import minimum_weights, qos_targets
from vm_iopolicy.engine.settings import shared_limits
from vm_iopolicy.governor.counter_rates import Gauges
from vm_iopolicy.governor.dither import Rationer
from vm_iopolicy.governor.divider import Member
from vm_iopolicy.governor.rate.controlled_disk import CostFiles, PacedDisk
from vm_iopolicy.host import kernel
from vm_iopolicy.host.block import cost_models, queues
from vm_iopolicy.host.cgroup import adjustments, hierarchy, io_weight
from vm_iopolicy.host.cgroup.adjustments import Place

# A minimum counts as met, and a cap as unchanged, within this.
SLACK = 0.02

Holdings = dict[str, Any]


class Cycle:
    def __init__(self) -> None:
        self._paced: dict[str, tuple[object, PacedDisk]] = {}  # With what each was made from.
        self._pacing_gauges = Gauges()
        self._gauges = Gauges()
        self._lines: dict[Place, str] = {}
        self._unmet: dict[str, dict[str, int]] = {}
        self._dividers: dict[tuple[str, str, int], Rationer] = {}
        self._floors: dict[str, float] = {}
        self._caps: dict[tuple[Place, str], int] = {}

    @property
    def disks(self) -> dict[str, PacedDisk]:
        return {number: disk for number, (_, disk) in self._paced.items()}

    def lines(self) -> dict[Place, str]:
        paced = (disk.lines().items() for disk in self.disks.values())
        return self._lines | {place: line for lines in paced for place, line in lines}

    def report(self) -> dict[str, dict[str, Any]]:
        """For `terms.report`."""
        found = {number: {"rate": 100, "latency": None} for number in self._unmet}
        found |= {number: disk.report() for number, disk in self.disks.items()}
        return {n: seen | {"unmet": self._unmet.get(n, {})} for n, seen in found.items()}

    def find_disks(self, holdings: Holdings) -> None:
        """Finds the disks whose rates are to be controlled."""
        known, self._paced = self._paced, {}
        paces = list(_terms(holdings, qos_targets.AdaptiveRate))
        controls = adjustments.original_lines(queues.CostControl.file) if paces else {}
        costs = adjustments.original_lines(queues.CostModel.file) if paces else {}
        for (_, number, sequence), wishes in paces:
            is_ours = controls.get(number, "").startswith("enable=1 ctrl=user")
            if not (is_ours and (model := _model(number, costs))):
                continue
            pacing = qos_targets.Pacing.of(wishes[-1])
            # What was learnt under another model or target is void.
            if known.get(number, (None,))[0] != (origin := (sequence, model, pacing)):
                known[number] = origin, PacedDisk(number, model, pacing, self._pacing_gauges)
            self._paced[number] = known[number]

    def pace(self) -> None:
        """Follows the disks' speeds."""
        self._pacing_gauges.next_round()
        if self._paced:
            files = CostFiles.read()
            for disk in self.disks.values():
                disk.observe(files)

    def share(self, holdings: Holdings) -> None:
        """Keeps minimums, and divides limits."""
        self._gauges.next_round()
        self._lines, self._unmet, self._floors = {}, {}, {}
        for address, promises in _terms(holdings, qos_targets.Reservation):
            if address[1].startswith("/"):
                self._floors |= _floors(promises)
            else:
                self._keep(address[1], promises)
        self._divide(
            {address[1]: each for address, each in _terms(holdings, qos_targets.SharedLimit)}
        )

    def _keep(self, disk: str, promises: list[dict[str, Any]]) -> None:
        if not (model := _model(disk, adjustments.original_lines(queues.CostModel.file))):
            return
        percent = self.disks[disk].report()["rate"] if disk in self._paced else 100
        capacity = cost_models.small_requests(model) * percent / 100
        owed = {each["cgroup"]: each["iops"] / capacity for each in promises if each["cgroup"]}
        planned = minimum_weights.plan(self._tree("", disk, owed))
        for cgroup, weight in planned.weights.items():
            self._lines[f"{hierarchy.TOP}{cgroup}/io.weight", disk] = str(weight)
        self._unmet[disk] = {
            cgroup: math.floor(share * capacity)
            for cgroup, share in planned.shares.items()
            if share < (1 - SLACK) * owed.get(cgroup, 0)
        }

    def _tree(self, cgroup: str, disk: str, owed: dict[str, float]) -> minimum_weights.Node:
        """Those who are using the disk, down to the guests that have a minimum."""
        is_above = any(each.startswith(f"{cgroup}/") for each in owed)
        # All are looked at, since a rate takes two readings.
        below = [
            self._tree(c, disk, owed) for c in (hierarchy.children(cgroup) if is_above else ())
        ]
        children = [child for child in below if self._gauges.is_using(child.cgroup, disk)]
        return minimum_weights.Node(
            cgroup, io_weight.on_disk(cgroup, disk), owed.get(cgroup, 0), (*children,)
        )

    def _divide(self, allowances: dict[str, list[dict[str, Any]]]) -> None:
        known, self._dividers = self._dividers, {}
        caps: dict[Place, dict[str, int]] = {}
        for cgroup, wishes in allowances.items():
            for key, limit in wishes[-1]["limit"].items():
                name = cgroup, key, limit
                divider = known.get(name) or Rationer(limit, "iops" in key, hierarchy.iops_step)
                self._dividers[name] = divider
                for member, flows in divider.divide(self._members(cgroup, wishes, key)).items():
                    for (device, field), cap in flows.items():
                        line = caps.setdefault((f"{hierarchy.TOP}{member}/io.max", device), {})
                        line[field] = min(cap, line.get(field, cap))
        self._hold(caps)

    def _hold(self, caps: dict[Place, dict[str, int]]) -> None:
        """Each write starts the kernel's count afresh, so a cap that has hardly moved stays."""
        earlier, self._caps = self._caps, {}
        for (file, device), fields in caps.items():
            limits = hierarchy.limits_in(adjustments.original_lines(file).get(device, ""))
            for field, cap in fields.items():
                key = (file, device), field
                old = earlier.get(key, 0)
                held = self._caps[key] = old if abs(cap - old) <= SLACK / 2 * cap else cap
                if "bps" in field or held < hierarchy.UNLIMITED_IOPS:
                    limits[field] = min(held, limits.get(field, held))
            if limits:
                self._lines[file, device] = hierarchy.limit_line(limits)

    def _members(self, cgroup: str, wishes: list[dict[str, Any]], key: str) -> dict[str, Member]:
        named = {each["member"]: each for each in wishes}
        disks = sorted({disk for each in wishes for disk in each["disks"]})
        found = {}
        for member in [cgroup] if cgroup in named else hierarchy.children(cgroup):
            if not kernel.exists(f"{hierarchy.TOP}{member}/io.max"):
                continue
            wish = named.get(member, {"devices": disks, "disks": disks})
            flows = [
                (device, field) for device in wish["devices"] for field in shared_limits.IO_MAX[key]
            ]
            found[member] = Member(
                max((io_weight.on_disk(member, disk) for disk in wish["disks"]), default=1),
                self._floors.get(member, 0) * (1 if "iops" in key else cost_models.PAGE),
                {flow: self._gauges.used(member, *flow) for flow in flows},
            )
        return found


def has_targets(holdings: Holdings) -> bool:
    return any(True for kind in qos_targets.KINDS for _ in _terms(holdings, kind))


def _terms(
    holdings: Holdings, kind: type[qos_targets.QosTarget]
) -> Iterator[tuple[list[str], list[Any]]]:
    for holding in holdings.values():
        if holding["knob"][0] == kind.kind and holding["wants"]:
            # The latest wish comes last.
            wishes = sorted(holding["wants"].values(), key=lambda v: v == holding["written"])
            yield holding["knob"][1:], wishes


def _floors(promises: list[dict[str, Any]]) -> dict[str, float]:
    """Within a group's limit, which may have been lowered since they were made."""
    scale = min(1, promises[-1]["of"] / sum(each["iops"] for each in promises))
    return {each["cgroup"]: scale * each["iops"] for each in promises}


def _model(disk: str, lines: dict[str, str]) -> dict[str, int] | None:
    line = lines.get(disk, "")
    return queues.CostModel.parse(line) if kernel.exists(f"/sys/dev/block/{disk}") else None
