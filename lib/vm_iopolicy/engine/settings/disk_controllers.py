"""Finds the physical disks beneath a guest, and chooses the I/O controller for each of them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.host import disk_access
from vm_iopolicy.host.block import cost_models, disks, queues
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import io_weight
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.settings import HostDisk, HostSettings

IOCOST, BFQ, BAND = "iocost", "bfq", "dm-band"


class Control(NamedTuple):
    """The controller that makes weights work on one physical disk, or why there is none."""

    controller: str | None
    targets: Sequence[Target] = ()
    obstacle: str = ""


class HostDisks:
    """The settings in host.yaml and the stored models, matched to this host's disks."""

    def __init__(self, settings: HostSettings, paths: Paths) -> None:
        self._paths = paths
        self._named: dict[Disk, HostDisk] = {}
        self.unmatched: list[str] = []
        for path, entry in settings.get("disks", {}).items():
            beneath = disks.locate(os.path.join("/dev", path)).disks
            if not beneath:
                self.unmatched.append(path)
            for disk in beneath:
                self._named[disk] = {**self._named.get(disk, {}), **entry}

    def choice(self, disk: Disk) -> str:
        """Return the disk's `controller` in host.yaml."""
        return self._named.get(disk, {}).get("controller", "auto")

    def model(self, disk: Disk) -> dict[str, int] | None:
        return self._named.get(disk, {}).get("model") or cost_models.load(self._paths, disk)

    def latencies(self) -> dict[Disk, int]:
        return {disk: entry["latency"] for disk, entry in self._named.items() if "latency" in entry}

    def on_bfq(self, cgroup: str | None) -> list[Disk]:
        """Return the disks on which this cgroup's weight needs a BFQ weight now.

        A weight on a hung disk can be neither added nor removed, so such a disk counts if the
        cgroup already has a weight on it.
        """

        def has_bfq(disk: Disk) -> bool:
            if not disk_access.answers(disk.number):
                return cgroup is not None and disk.number in io_weight.of(cgroup).read()["bfq"]
            return bool(queues.Scheduler.of(disk).read() == queues.FAIR_BFQ)

        return [d for d in self._named if self.choice(d) in (BFQ, "off") and has_bfq(d)]

    def shares_by_weight(self, disk: Disk) -> bool:
        return queues.iocost_is_on(disk) or queues.Scheduler.of(disk).read() == queues.FAIR_BFQ

    def control(self, disk: Disk) -> Control:
        choice = self.choice(disk)
        if choice == BFQ:
            return Control(BFQ, [Target(queues.Scheduler.of(disk), queues.FAIR_BFQ)])
        if choice == "off":
            if queues.iocost_is_on(disk) and "ctrl=user" in queues.CostModel.of(disk).read():
                return Control(IOCOST)
            if queues.Scheduler.of(disk).read() == queues.FAIR_BFQ:
                return Control(BFQ)
            return Control(None, (), f"{disk.name} has no I/O controller, and host.yaml says off")
        if not queues.has_iocost():
            return Control(None, (), "this kernel has no iocost, or cgroup v2 is not in use")
        model = self.model(disk)
        if not model:
            has = "measured model" if queues.iocost_is_on(disk) else "I/O controller"
            remedy = f"run: vm-iopolicy calibrate {disk.name}"
            return Control(None, (), f"{disk.name} has no {has}; {remedy}")
        entry = self._named.get(disk, {})
        charged = cost_models.by_count(model) if choice == BAND else model
        settings = qos_targets.RateSettings(entry.get("adaptive", True), entry.get("latency"))
        return Control(BAND if choice == BAND else IOCOST, iocost(disk, model, settings, charged))


def iocost(
    disk: Disk,
    model: dict[str, int],
    settings: qos_targets.RateSettings,
    charged: dict[str, int] | None = None,
) -> list[Target]:
    """Return the targets that turn iocost on. The kernel gets `charged`, or else `model`."""
    qos_line = queues.CostControl.line(model, settings.latency, settings.adaptive)
    # Set the model first: a fixed rate on the kernel's default model would throttle the whole disk.
    return [
        Target(queues.CostModel.of(disk), queues.CostModel.line(charged or model)),
        Target(qos_targets.AdaptiveRate.of(disk), settings._asdict()),
        Target(queues.CostControl.of(disk), qos_line),
    ]


def is_weighted(policy: Policy) -> bool:
    """Return whether the policy has a setting that needs weights to work."""
    io = policy.settings.get("io", {})
    return bool(
        "weight" in io or io.get("minimum") or policy.disk_weights or "group" in policy.settings
    )


def physical_disks(guest: Guest) -> tuple[list[Disk], list[str]]:
    """Return the physical disks beneath the guest, and why some of its disks have none."""
    found: dict[str, Disk] = {}
    obstacles = []
    for disk in guest.disks:
        if disk.removable:
            continue
        path, kind, _ = disk.data
        if path is None:
            obstacles.append(f"{disk.name} is {kind} storage, which bypasses this host's disks")
            continue
        storage = disks.locate(path)
        if disk.passthrough:
            obstacles.append(f"{disk.name} is a LUN, whose commands no controller sees")
        elif storage.obstacle:
            obstacles.append(f"{disk.name}: {storage.obstacle}")
        else:
            found |= {each.number: each for each in storage.disks}
    return list(found.values()), obstacles
