"""Computes each cycle's cgroup adjustments from the QoS targets and the kernel's counters."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from vm_iopolicy.engine.qos import minimum_weights, steered_datastores
from vm_iopolicy.engine.qos.qos_targets import (
    AdaptiveRate,
    RateSettings,
    Reservation,
    ReservationValue,
    SharedLimit,
    SharedLimitValue,
)
from vm_iopolicy.engine.settings import shared_limits
from vm_iopolicy.governor.counter_rates import CounterRates
from vm_iopolicy.governor.dither import DitheredDivider
from vm_iopolicy.governor.divider import Flow, Member
from vm_iopolicy.governor.limit_usage import counted_towards
from vm_iopolicy.governor.rate.controlled_disk import ControlledDisk, CostFiles
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import cost_models, disk_knobs
from vm_iopolicy.host.block.io_counters import Counts
from vm_iopolicy.host.cgroup import adjustments, hierarchy, io_max, io_weight
from vm_iopolicy.host.cgroup.adjustments import Place

if TYPE_CHECKING:
    from vm_iopolicy.engine.ledger import Ledger

# A minimum counts as met within this fraction, and a cap counts as unchanged within half of it.
SLACK = 0.02


class QosTargets(NamedTuple):
    """The ledger's QoS targets. In each list of values, the one that is in force comes last."""

    rates: Sequence[tuple[AdaptiveRate, RateSettings]] = ()
    reservations: Sequence[tuple[Reservation, list[ReservationValue]]] = ()
    limits: Sequence[tuple[SharedLimit, list[SharedLimitValue]]] = ()
    datastores: Sequence[steered_datastores.SteeredDatastore] = ()

    @classmethod
    def of(cls, ledger: Ledger) -> QosTargets:
        rates = ledger.requests_of_kind(AdaptiveRate)
        return cls(
            [(rate, RateSettings.of(values[-1])) for rate, values in rates],
            ledger.requests_of_kind(Reservation),
            ledger.requests_of_kind(SharedLimit),
            steered_datastores.datastores(ledger),
        )

    def is_empty(self) -> bool:
        return not any(self)

    def limited_cgroups(self) -> set[str]:
        """Return the cgroups of the guests that are members of a shared limit."""
        return {each["member"] for _, values in self.limits for each in values if each["member"]}


class SteeredMember(NamedTuple):
    """What steering knows of a member of a shared limit."""

    weight: int
    # The use per second of each throttle that only QEMU can count and cap, by a name for it.
    in_qemu: dict[str, Counts]


class Cycle:
    """The steps of the governor's cycle, and what they remember from one cycle to the next."""

    def __init__(self) -> None:
        # By disk number, each with the sequence number, model and settings that it was made for.
        self._disks: dict[str, tuple[object, ControlledDisk]] = {}
        self._rate_counters = CounterRates()
        self._counters = CounterRates()
        self._lines: dict[Place, str] = {}
        self._unmet: dict[str, dict[str, int]] = {}
        self._dividers: dict[tuple[str, str, int, bool], DitheredDivider] = {}
        self._floors: dict[str | None, float] = {}
        self._caps: dict[tuple[Place, str], int] = {}
        self._steered: Mapping[str, SteeredMember] = {}
        # For steering, by the policy's keys: the caps that it is to write, by the throttle's name,
        # and each steered member's present part of its shared limits, by cgroup.
        self.caps_in_qemu: dict[str, dict[str, int]] = {}
        self.parts: dict[str, dict[str, float]] = {}

    @property
    def disks(self) -> dict[str, ControlledDisk]:
        return {number: disk for number, (_, disk) in self._disks.items()}

    def lines(self, steered_caps: Mapping[Place, dict[str, int]] = {}) -> dict[Place, str]:
        """Return the adjustments that should be in the cgroup files now.

        `steered_caps` has steering's fields of io.max. Each holds unless a limit is lower.
        """
        of_disks = (disk.lines().items() for disk in self.disks.values())
        found = self._lines | {place: line for lines in of_disks for place, line in lines}
        for (file, device), caps in steered_caps.items():
            line = found.get((file, device)) or adjustments.original_lines(file).get(device, "")
            limits = io_max.limits_in(line)
            limits |= {field: min(cap, limits.get(field, cap)) for field, cap in caps.items()}
            found[file, device] = io_max.limit_line(limits)
        return found

    def report(self) -> dict[str, dict[str, Any]]:
        """Return the report that other processes read with `governor_status.report`."""
        found = {number: {"rate": 100, "latency": None} for number in self._unmet}
        found |= {number: disk.report() for number, disk in self.disks.items()}
        return {n: seen | {"unmet": self._unmet.get(n, {})} for n, seen in found.items()}

    def find_disks(self, targets: QosTargets) -> None:
        """Update the set of disks whose rates are controlled."""
        known, self._disks = self._disks, {}
        controls = adjustments.original_lines(disk_knobs.CostControl.file) if targets.rates else {}
        costs = adjustments.original_lines(disk_knobs.CostModel.file) if targets.rates else {}
        for rate, settings in targets.rates:
            _, number, sequence = rate.address
            is_ours = controls.get(number, "").startswith("enable=1 ctrl=user")
            if not (is_ours and (model := _model(number, costs))):
                continue
            # What was learnt under another model or latency target no longer applies.
            if known.get(number, (None,))[0] != (origin := (sequence, model, settings)):
                known[number] = origin, ControlledDisk(number, model, settings, self._rate_counters)
            self._disks[number] = known[number]

    def control_rates(self) -> None:
        """Measure each disk, and let its iocost rate follow its speed."""
        self._rate_counters.next_cycle()
        if self._disks:
            files = CostFiles.read()
            for disk in self.disks.values():
                disk.observe(files)

    def share(self, targets: QosTargets, members: Mapping[str, SteeredMember] = {}) -> None:
        """Compute the weights that keep the minimums, and the caps that divide shared limits."""
        self._counters.next_cycle()
        self._steered, self.caps_in_qemu, self.parts = members, {}, {}
        self._lines, self._unmet, self._floors = {}, {}, {}
        for knob, reservations in targets.reservations:
            if knob.is_of_group:
                self._floors |= _floors(reservations)
            else:
                self._keep_minimums(knob.scope, reservations)
        self._divide_limits({knob.scope: values for knob, values in targets.limits})

    def _keep_minimums(self, disk: str, reservations: list[ReservationValue]) -> None:
        if not (model := _model(disk, adjustments.original_lines(disk_knobs.CostModel.file))):
            return
        percent = self.disks[disk].report()["rate"] if disk in self._disks else 100
        capacity = cost_models.small_requests(model) * percent / 100
        reserved = {r["cgroup"]: r["iops"] / capacity for r in reservations if r["cgroup"]}
        planned = minimum_weights.plan(self._tree("", disk, reserved))
        for cgroup, weight in planned.weights.items():
            self._lines[f"{hierarchy.TOP}{cgroup}/io.weight", disk] = str(weight)
        self._unmet[disk] = {
            cgroup: math.floor(share * capacity)
            for cgroup, share in planned.shares.items()
            if share < (1 - SLACK) * reserved.get(cgroup, 0)
        }

    def _tree(self, cgroup: str, disk: str, reserved: dict[str, float]) -> minimum_weights.Node:
        """Return the cgroups that are using the disk, down to the guests that have a minimum."""
        is_above = any(guest.startswith(f"{cgroup}/") for guest in reserved)
        # Idle cgroups are visited too, because a rate needs two readings of the counters.
        below = [
            self._tree(c, disk, reserved) for c in (hierarchy.children(cgroup) if is_above else ())
        ]
        children = [child for child in below if self._counters.is_using(child.cgroup, disk)]
        return minimum_weights.Node(
            cgroup, io_weight.on_disk(cgroup, disk), reserved.get(cgroup, 0), (*children,)
        )

    def _divide_limits(self, limits: dict[str, list[SharedLimitValue]]) -> None:
        known, self._dividers = self._dividers, {}
        caps: dict[Place, dict[str, int]] = {}
        for cgroup, values in limits.items():
            for key, limit in values[-1]["limit"].items():
                members = self._members(cgroup, values, key)
                # Only the kernel rounds a limit on requests.
                is_rounded = "iops" in key and any(
                    field != key for member in members.values() for _, field in member.used
                )
                name = cgroup, key, limit, is_rounded
                divider = known.get(name) or DitheredDivider(limit, is_rounded, io_max.iops_step)
                self._dividers[name] = divider
                for member, flows in divider.divide(members).items():
                    for (device, field), cap in flows.items():
                        if field == key:
                            line = self.caps_in_qemu.setdefault(device, {})
                        else:
                            line = caps.setdefault((f"{hierarchy.TOP}{member}/io.max", device), {})
                        line[field] = min(cap, line.get(field, cap))
                    if member in self._steered:
                        self._note_part(member, key, members[member], max(flows.values()))
        self._set_caps(caps)
        for cgroup, values in limits.items():
            for disk, pieces in (p for value in values for p in value.get("pieces", {}).items()):
                self._let_pieces_pass(f"{hierarchy.TOP}{cgroup}/io.max", disk, pieces)

    def _let_pieces_pass(self, file: str, disk: str, pieces: int) -> None:
        """Raise the outer limit on a disk, because io.max counts each piece of a split request.

        The members' caps hold the limit meanwhile, and they end together with this adjustment.
        """
        limits = io_max.limits_in(adjustments.original_lines(file).get(disk, ""))
        raised = {field: n * pieces for field, n in limits.items() if "iops" in field}
        if raised and max(raised.values()) < io_max.UNLIMITED_IOPS:
            self._lines.setdefault((file, disk), io_max.limit_line(limits | raised))

    def _note_part(self, cgroup: str, key: str, member: Member, cap: int) -> None:
        """The cap is that of the member's busiest flow, and its part is that of all its flows."""
        part = cap * (member.total / max(member.used.values()) if member.total else 1)
        parts = self.parts.setdefault(cgroup, {})
        parts[key] = min(part, parts.get(key, part))

    def _set_caps(self, caps: dict[Place, dict[str, int]]) -> None:
        """Keep a cap that has hardly changed, because each write restarts the kernel's count."""
        earlier, self._caps = self._caps, {}
        for (file, device), fields in caps.items():
            limits = io_max.limits_in(adjustments.original_lines(file).get(device, ""))
            for field, cap in fields.items():
                key = (file, device), field
                old = earlier.get(key, 0)
                chosen = self._caps[key] = old if abs(cap - old) <= SLACK / 2 * cap else cap
                if "bps" in field or chosen < io_max.UNLIMITED_IOPS:
                    limits[field] = min(chosen, limits.get(field, chosen))
            if limits:
                self._lines[file, device] = io_max.limit_line(limits)

    def _members(self, cgroup: str, values: list[SharedLimitValue], key: str) -> dict[str, Member]:
        """Return the cgroups that share a limit, with what each has used of the limit `key`.

        A flow in QEMU has `key` in place of a field of io.max.
        """
        recorded = {value["member"]: value for value in values}
        all_disks = sorted({disk for value in values for disk in value["disks"]})
        found = {}
        for member in [cgroup] if cgroup in recorded else hierarchy.children(cgroup):
            if not kernel_files.exists(f"{hierarchy.TOP}{member}/io.max"):
                continue
            own = recorded.get(member)
            devices, disks = (own["devices"], own["disks"]) if own else (all_disks, all_disks)
            flows = [(device, field) for device in devices for field in shared_limits.IO_MAX[key]]
            used: dict[Flow, float] = {flow: self._counters.used(member, *flow) for flow in flows}
            if member in self._steered:
                weight, in_qemu = self._steered[member]
                used |= {
                    (name, key): counted_towards(counts, key) for name, counts in in_qemu.items()
                }
            else:
                weight = max((io_weight.on_disk(member, disk) for disk in disks), default=1)
            floor = self._floors.get(member, 0) * (1 if "iops" in key else cost_models.PAGE)
            if used:
                found[member] = Member(weight, floor, used)
        return found


def _floors(reservations: list[ReservationValue]) -> dict[str | None, float]:
    """Return a group's minimums by cgroup, scaled down if its limit has been lowered since."""
    scale = min(1, reservations[-1]["of"] / sum(guest["iops"] for guest in reservations))
    return {guest["cgroup"]: scale * guest["iops"] for guest in reservations}


def _model(disk: str, lines: dict[str, str]) -> dict[str, int] | None:
    line = lines.get(disk, "")
    return (
        disk_knobs.CostModel.parse(line) if kernel_files.exists(f"/sys/dev/block/{disk}") else None
    )
