"""Chooses the controller that shares each physical disk or datastore by weight."""

from __future__ import annotations

import os
from collections.abc import Sequence

from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.host import hung_storage
from vm_iopolicy.host.block import cost_models, disk_knobs, disks
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import io_weight
from vm_iopolicy.util.knob import Knob, Target
from vm_iopolicy.util.light_typing import TYPE_CHECKING, NamedTuple
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.engine.settings.host_datastores import HostDatastores
    from vm_iopolicy.host.datastores import Datastore
    from vm_iopolicy.policy.runtime.setting_types import HostDatastore, HostDisk, HostSettings

IOCOST, BFQ, BAND, THROTTLE = "iocost", "bfq", "dm-band", "throttle"


class Control(NamedTuple):
    """The controller that makes weights work on a disk or datastore, or why there is none."""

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
        # Hooks need not look for datastores on a host where none can be named or steered.
        self.datastores: HostDatastores | None = None
        self.named_datastores: tuple[Datastore, ...] = ()
        if settings.get("datastores") or may_steer(settings):
            self._find_datastores(settings)

    def is_steered(self, datastore: Datastore) -> bool:
        """Return whether the service holds the weights on it. `auto` leaves them to iocost."""
        return self.datastore_settings(datastore).get("controller") == THROTTLE

    def datastore_settings(self, datastore: Datastore) -> HostDatastore:
        return self.datastores.settings(datastore) if self.datastores else {}

    def _find_datastores(self, settings: HostSettings) -> None:
        """Find what host.yaml names, and pass each entry on to the physical disks beneath it."""
        from vm_iopolicy.engine.settings.host_datastores import HostDatastores
        from vm_iopolicy.host import datastores

        found = self.datastores = HostDatastores(settings)
        named = [*found.matched()]
        for name in settings.get("datastores", {}):
            for source in (name,) if ":" in name else (f"/dev/{name}", f"/dev/mapper/{name}"):
                named += [each for each in found.locate(source).datastores if each.name == name]
        for path, entry in settings.get("disks", {}).items():
            if entry.get("controller") == THROTTLE:
                named += found.locate(os.path.join("/dev", path)).datastores
        self.named_datastores = datastores.merged(named)
        for datastore in self.named_datastores:
            if self.is_steered(datastore) or datastore.obstacle:
                continue
            own = found.settings(datastore)
            for disk in datastore.disks:
                of_disk = self._named.setdefault(disk, {})
                if "latency" in own:
                    of_disk["latency"] = own["latency"]
                if own.get("controller", "auto") != "auto" or self.choice(disk) == THROTTLE:
                    of_disk["controller"] = own.get("controller", "auto")

    def choice(self, disk: Disk) -> str:
        """Return the disk's `controller` in host.yaml."""
        return self._named.get(disk, {}).get("controller", "auto")

    def model(self, disk: Disk) -> dict[str, int] | None:
        return self._named.get(disk, {}).get("model") or cost_models.load(self._paths, disk)

    def latencies(self) -> dict[Disk, int]:
        """Return the latency targets of the disks that are not steered."""
        return {
            disk: entry["latency"]
            for disk, entry in self._named.items()
            if "latency" in entry and self.choice(disk) != THROTTLE
        }

    def on_bfq(self, cgroup: str | None) -> list[Disk]:
        """Return the disks on which this cgroup's weight needs a BFQ weight now.

        A weight on a hung disk can be neither added nor removed, so such a disk counts if the
        cgroup already has a weight on it.
        """

        def needs_bfq(disk: Disk) -> bool:
            if not hung_storage.answers(disk.number):
                return cgroup is not None and disk.number in io_weight.of(cgroup).read()["bfq"]
            return bool(disk_knobs.Scheduler.of(disk).read() == disk_knobs.FAIR_BFQ)

        return [d for d in self._named if self.choice(d) in (BFQ, "off") and needs_bfq(d)]

    def shares_by_weight(self, disk: Disk) -> bool:
        return (
            disk_knobs.iocost_is_on(disk)
            or disk_knobs.Scheduler.of(disk).read() == disk_knobs.FAIR_BFQ
        )

    def shared(self, disk: Disk) -> SharedStorage:
        return SharedStorage(disk.name, self.control(disk), qos_targets.Reservation.of(disk), disk)

    def control(self, disk: Disk) -> Control:
        choice = self.choice(disk)
        if choice == THROTTLE:
            return Control(THROTTLE)
        if choice == BFQ:
            return Control(BFQ, [Target(disk_knobs.Scheduler.of(disk), disk_knobs.FAIR_BFQ)])
        if choice == "off":
            if (
                disk_knobs.iocost_is_on(disk)
                and "ctrl=user" in disk_knobs.CostModel.of(disk).read()
            ):
                return Control(IOCOST)
            if disk_knobs.Scheduler.of(disk).read() == disk_knobs.FAIR_BFQ:
                return Control(BFQ)
            return Control(None, (), f"{disk.name} has no I/O controller, and host.yaml says off")
        if not disk_knobs.has_iocost():
            return Control(None, (), "this kernel has no iocost, or cgroup v2 is not in use")
        model = self.model(disk)
        if not model:
            has = "measured model" if disk_knobs.iocost_is_on(disk) else "I/O controller"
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
    qos_line = disk_knobs.CostControl.line(model, settings.latency, settings.adaptive)
    # Set the model first: a fixed rate on the kernel's default model would throttle the whole disk.
    return [
        Target(disk_knobs.CostModel.of(disk), disk_knobs.CostModel.line(charged or model)),
        Target(qos_targets.AdaptiveRate.of(disk), settings._asdict()),
        Target(disk_knobs.CostControl.of(disk), qos_line),
    ]


def may_steer(settings: HostSettings) -> bool:
    """Return whether `HostDisks.is_steered` can be true, without finding any datastore."""
    entries = [*settings.get("disks", {}).values(), *settings.get("datastores", {}).values()]
    return any(entry.get("controller") == THROTTLE for entry in entries)


class SharedStorage(NamedTuple):
    """A physical disk or a steered datastore, with the controller that shares it."""

    name: str
    control: Control
    reservations: Knob
    disk: Disk | None = None
    steered: Datastore | None = None

    def describe(self) -> str:
        """Describe the controller, for the reason of a finding."""
        both = self.disk and self.control.controller != BFQ and has_bfq(self.disk)
        caveat = " (its BFQ scheduler may skew the shares)" if both else ""
        return f"{self.control.controller} on {self.name}{caveat}"


def has_bfq(disk: Disk) -> bool:
    return bool(disk_knobs.Scheduler.of(disk).read().startswith(BFQ))
