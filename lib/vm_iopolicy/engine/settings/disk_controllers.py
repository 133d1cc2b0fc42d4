"""Chooses the controller that shares each physical disk or datastore by weight."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Sequence

from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.host import hung_storage
from vm_iopolicy.host.block import cost_models, disk_knobs, disks
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import hierarchy, io_weight
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.knob import Knob, Target
from vm_iopolicy.util.light_typing import TYPE_CHECKING, Final, Literal, NamedTuple
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.engine.settings.host_datastores import HostDatastores
    from vm_iopolicy.host.datastores import Datastore
    from vm_iopolicy.policy.runtime.setting_types import HostDatastore, HostDisk, HostSettings

IOCOST, BFQ, BAND, THROTTLE = "iocost", "bfq", "dm-band", "throttle"
IN_MEMORY = ("tmpfs", "ramfs")  # Guests on these filesystems compete for no storage.
WHOLE_DEVICES = ("disk", "md")  # The kinds of datastore that include every volume on a device.

# When the service steers a datastore.
WhenSteered = Literal["by-request", "for-latency", "when-needed", "instead-of-iocost", "never"]
BY_REQUEST: Final = "by-request"  # Always, because host.yaml says `controller: throttle`.
FOR_LATENCY: Final = "for-latency"  # Always, because only steering can keep its latency target.
WHEN_NEEDED: Final = "when-needed"  # While a running guest has a setting that needs it.
# It has iocost, except while a running guest with a weight writes through LUKS or a thin pool.
INSTEAD_OF_IOCOST: Final = "instead-of-iocost"
NEVER: Final = "never"
ALWAYS = (BY_REQUEST, FOR_LATENCY)


class Control(NamedTuple):
    """The controller that makes weights work on a disk or datastore, or why there is none."""

    controller: str | None
    targets: Sequence[Target] = ()
    obstacle: str = ""


class HostDisks:
    """The settings in host.yaml and the stored models, matched to this host's disks."""

    def __init__(
        self, settings: HostSettings, paths: Paths, steered_ids: Collection[str] = ()
    ) -> None:
        """`steered_ids` are the datastores that are steered for the sake of some guest."""
        self._paths = paths
        self.allows_steering = allows_steering(settings)
        self.steered_ids = steered_ids if self.allows_steering else ()
        self._models: dict[Disk, dict[str, int] | None] = {}
        self._named: dict[Disk, HostDisk] = {}
        self.unmatched: list[str] = []
        self._settings = settings
        entries = settings.get("disks", {})
        beneath = {path: disks.locate(os.path.join("/dev", path)).disks for path in entries}
        for path, entry in entries.items():
            if not beneath[path]:
                self.unmatched.append(path)
            for disk in beneath[path]:
                self._named[disk] = {**self._named.get(disk, {}), **entry}
        # The entries of `disks` that have their disks steered. No other controller keeps the
        # latency target of an uncalibrated disk.
        self._steered_paths = [
            path
            for path, entry in entries.items()
            if entry.get("controller") == THROTTLE
            or ("latency" in entry and self.lacks_controller(beneath[path]))
        ]
        # Without such entries, a hook looks for datastores only if its guest may be steered.
        self.has_datastore_entries = bool(settings.get("datastores") or self._steered_paths)
        self.named_datastores: tuple[Datastore, ...] = ()
        if self.has_datastore_entries:
            self._find_datastores(settings)

    @functools.cached_property
    def datastores(self) -> HostDatastores:
        from vm_iopolicy.engine.settings.host_datastores import HostDatastores

        return HostDatastores(self._settings, self.steered_ids, self._steered_paths)

    def when_steered(self, datastore: Datastore) -> WhenSteered:
        """Choose between steering and the controllers of the datastore's physical disks."""
        entry = self.datastore_settings(datastore)
        chosen = entry.get("controller", "auto")
        if chosen == THROTTLE and self.allows_steering:
            return BY_REQUEST
        if chosen != "auto" or datastore.kind in IN_MEMORY:
            return NEVER
        if self.lacks_controller(datastore.disks, bool(datastore.obstacle)):
            return FOR_LATENCY if "latency" in entry else WHEN_NEEDED
        # Steering a pool on several disks would leave iocost on for the plain volumes beside it.
        is_whole = datastore.kind in WHOLE_DEVICES and not datastore.obstacle
        return INSTEAD_OF_IOCOST if is_whole and self.may_leave_iocost(datastore.disks) else NEVER

    def is_steered(self, datastore: Datastore) -> bool:
        """Return whether the service holds the weights on it, for host.yaml or for some guest."""
        return datastore.id in self.steered_ids or self.when_steered(datastore) in ALWAYS

    def lacks_controller(self, beneath: Sequence[Disk], has_obstacle: bool = False) -> bool:
        """Return whether `auto` has only steering for the storage on these physical disks.

        One calibrated disk is enough to keep iocost, because a migration adds a LUN to a volume.
        """
        if has_obstacle:
            return self.allows_steering and all(self.choice(disk) != "off" for disk in beneath)
        if not (self.allows_steering and beneath and hierarchy.has_io()):
            return False
        if any(
            self.choice(disk) != "auto" or (disk_knobs.has_iocost() and self._has_model(disk))
            for disk in beneath
        ):
            return False
        from vm_iopolicy.host.block import remote_devices

        # A guest has a migration's LUN to itself, and caps there would only slow it down.
        return not all(remote_devices.is_migration_export(disk.name) for disk in beneath)

    def may_leave_iocost(self, beneath: Sequence[Disk]) -> bool:
        """Return whether these disks are calibrated, and nothing in host.yaml needs iocost."""
        return bool(self.allows_steering and beneath and disk_knobs.has_iocost()) and all(
            self.choice(disk) == "auto"
            and "latency" not in self._named.get(disk, {})
            and self._has_model(disk)
            for disk in beneath
        )

    def _has_model(self, disk: Disk) -> bool:
        """A damaged model or a hung disk is reported by the settings that need the model."""
        try:
            return bool(self.model(disk))
        except Error:
            return True

    def datastore_settings(self, datastore: Datastore) -> HostDatastore:
        return self.datastores.settings(datastore) if self.has_datastore_entries else {}

    def _find_datastores(self, settings: HostSettings) -> None:
        """Find what host.yaml names, and pass each entry on to the physical disks beneath it."""
        from vm_iopolicy.host import datastores

        found = self.datastores
        named = [*found.matched()]
        for name in settings.get("datastores", {}):
            for source in (name,) if ":" in name else (f"/dev/{name}", f"/dev/mapper/{name}"):
                named += [each for each in found.locate(source).datastores if each.name == name]
        for path in self._steered_paths:
            named += found.locate(os.path.join("/dev", path)).datastores
        self.named_datastores = datastores.merged(named)
        for datastore in self.named_datastores:
            if self.when_steered(datastore) in ALWAYS or datastore.obstacle:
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
        chosen = self._named.get(disk, {}).get("controller", "auto")
        return "auto" if chosen == THROTTLE and not self.allows_steering else chosen

    def model(self, disk: Disk) -> dict[str, int] | None:
        if disk not in self._models:
            stated = self._named.get(disk, {}).get("model")
            self._models[disk] = stated or cost_models.load(self._paths, disk)
        return self._models[disk]

    def disks_always_steered(self) -> set[Disk]:
        always = (each for each in self.named_datastores if self.when_steered(each) in ALWAYS)
        return {disk for each in always for disk in each.disks}

    def latencies(self) -> dict[Disk, int]:
        """Return the latency targets of the disks that are not steered."""
        steered = self.disks_always_steered()
        return {
            disk: entry["latency"]
            for disk, entry in self._named.items()
            if "latency" in entry and self.choice(disk) != THROTTLE
            if not (disk in steered and self.lacks_controller([disk]))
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


def allows_steering(settings: HostSettings) -> bool:
    return settings.get("steering") != "off"


def names_throttle(settings: HostSettings) -> bool:
    """Return whether any entry of host.yaml says `controller: throttle`."""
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
