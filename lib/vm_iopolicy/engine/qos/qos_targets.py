"""QoS targets tell the governor what to do. They are ledger entries, and change no kernel setting.

This module also reads the governor's report, to tell whether the targets are being met.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence

from vm_iopolicy.host import kernel
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import hierarchy, io_weight
from vm_iopolicy.util import files
from vm_iopolicy.util.knob import Knob, Target, Value
from vm_iopolicy.util.light_typing import TYPE_CHECKING, Any, NamedTuple, TypedDict
from vm_iopolicy.util.paths import RUN_DIR

if TYPE_CHECKING:
    from typing import NotRequired

SERVICE = f"{hierarchy.TOP}/system.slice/vm-iopolicy.service/cgroup.procs"
REPORT = f"{RUN_DIR}/governor.json"
REPORT_VERSION = 1
# The governor touches its report after each successful cycle. A report that is older than this
# many seconds means that the governor is not working.
LONGEST_SILENCE = 20
# When the filesystem fills up, the governor removes its adjustments. That frees a block or two,
# which is not enough for it to continue.
FEWEST_FREE_BLOCKS = 16
DATASTORE = "datastore:"  # The scope of a steered datastore is this prefix and the datastore's id.


class QosTarget(Knob):
    """Address: a name for messages, then the scope, and for a disk its sequence number."""

    title = ""

    @classmethod
    def of(cls, disk: Disk) -> Knob:
        return cls(disk.name, disk.number, disk.sequence)

    @property
    def name(self) -> str:
        return self.address[0]

    @property
    def scope(self) -> str:
        """What the target applies to: a disk's number, a cgroup's path, or a steered datastore."""
        return self.address[1]

    def describe(self) -> str:
        return f"{self.title} {self.name}"

    def exists(self) -> bool:
        return True

    def read(self) -> None:
        return None

    def matches(self, found: Value, wanted: Value) -> bool:
        return True

    def is_recorded(self, recorded: Value, wanted: Value) -> bool:
        """Return whether the value that the ledger has for a domain is up to date."""
        return bool(recorded == wanted)


class AdaptiveRate(QosTarget):
    """iocost's rate on a disk is to follow the disk's real speed. Value: see `RateSettings`."""

    kind = "pace"
    title = "the rate control of"


class RateSettings(NamedTuple):
    adaptive: bool = True  # If false, the governor only watches the disk.
    latency: int | None = None  # The configured latency target, in microseconds.

    @classmethod
    def of(cls, value: Value) -> RateSettings:
        """Read the value of an `AdaptiveRate`. Release 0.4.0 stored just `True`."""
        fields = value if isinstance(value, dict) else {}
        return cls(fields.get("adaptive", True), fields.get("latency"))


class Steering(QosTarget):
    """The service is to hold the weights on a datastore with caps. Value: `SteeringValue`.

    It has the kind of `AdaptiveRate`, because release 0.4.0 fails on a new kind. That release looks
    for a disk whose number is the scope, finds none, and ignores the entry.
    """

    kind = AdaptiveRate.kind
    title = "the steering of"

    @property
    def id(self) -> str:
        return self.scope.removeprefix(DATASTORE)


class SharedLimit(QosTarget):
    """A limit on a cgroup, which the governor divides among the cgroup's members and disks."""

    kind = "allowance"
    title = "the shared limit of"


class SharedLimitValue(TypedDict):
    """What one member of a `SharedLimit` records."""

    limit: dict[str, int]  # By the policy's keys, such as `iops` and `read_bandwidth`.
    member: str | None  # The member's cgroup. None stands for a group's host jobs.
    devices: list[str]  # The numbers of the devices on which this member's I/O is counted.
    disks: list[str]  # The physical disks, on which members without a record are counted.
    # For a disk that splits the requests of the member's volumes, the most pieces of one request.
    pieces: NotRequired[dict[str, int]]


class Reservation(QosTarget):
    """The guests' minimums on one disk or steered datastore, or within the limit of one group."""

    kind = "promise"
    title = "the minimum on"

    @property
    def is_of_group(self) -> bool:
        return self.scope.startswith("/")

    def is_recorded(self, recorded: Value, wanted: Value) -> bool:
        """A steered datastore's capacity may be learnt, and a change in it is not drift."""
        if recorded and self.scope.startswith(DATASTORE):
            recorded = recorded | {"of": wanted["of"]}
        return super().is_recorded(recorded, wanted)


class ReservationValue(TypedDict):
    """One guest's part of a `Reservation`."""

    name: str
    cgroup: str | None  # None until the guest runs.
    iops: int
    of: int  # The IOPS that the disk or the group can reserve in all.


# Returns the target values that all domains have for a knob.
Requested = Callable[[Knob], Sequence[Value]]


def is_governed() -> bool:
    """Return whether the service, and so the governor, is running."""
    return bool(kernel.read_optional(SERVICE))


def overbooking(requested: Requested, targets: Sequence[Target]) -> str | None:
    """Return why the reservations among the targets do not fit beside the existing ones."""
    for knob, value in targets:
        if not isinstance(knob, Reservation):
            continue
        new: ReservationValue = value
        others = _iops_by_guest(requested(knob))
        if others.pop(new["name"], 0) >= new["iops"]:
            continue
        if sum(others.values()) + new["iops"] > new["of"]:
            taken = ", ".join(f"{iops} for {name}" for name, iops in sorted(others.items()))
            return (
                f"{knob.name} cannot keep a minimum of {new['iops']} IOPS: "
                f"it can reserve {new['of']} IOPS in all"
                + (taken and f", and has reserved {taken}")
            )
    return None


def report() -> dict[str, Any]:
    """Return what the governor last saw, by disk number. `PerformanceReport.report` has the fields.

    The further field `unmet` has, by cgroup, the IOPS that are left for each unmet minimum.
    """
    found = files.read_record(kernel.path(REPORT), REPORT_VERSION) if is_governed() else None
    disks: dict[str, Any] = (found or {}).get("disks", {})
    return disks


def shortfall(requested: Requested, key: str, targets: Sequence[Target]) -> str | None:
    """Return why the setting `key` is not being met, although all its targets are applied."""
    for knob, value in targets:
        if isinstance(knob, Reservation | SharedLimit) and (why := trouble()):
            return why
        if isinstance(knob, Reservation) and (why := _unmet_minimum(requested, knob, value)):
            return why
        if not isinstance(knob, AdaptiveRate):
            continue
        if key == "latency" and (latency := report().get(knob.scope, {}).get("latency")):
            return missed_latency(latency)
        if key.endswith("weight") and _is_behind(knob, targets):
            cause = (
                "less load does not help"
                if RateSettings.of(value).adaptive
                else "adaptive is false"
            )
            return f"unmet: requests queue in {knob.name} itself, and {cause}"
    return None


def missed_latency(microseconds: int) -> str:
    return f"unmet: requests take {microseconds / 1000:.3g} ms, and less load does not help"


def trouble(report_file: str = REPORT) -> str | None:
    """Return why the governor cannot do its work although the service runs."""
    if not is_governed():
        return None
    try:
        if os.statvfs(kernel.path(RUN_DIR)).f_bavail < FEWEST_FREE_BLOCKS:
            return f"the filesystem of {RUN_DIR} is full, so the governor cannot work"
        silence = time.time() - os.path.getmtime(kernel.path(report_file))
    except FileNotFoundError:
        return None
    if silence < LONGEST_SILENCE:
        return None
    return f"the governor has done nothing for {silence:.0f} s; see: journalctl -u vm-iopolicy"


def _unmet_minimum(requested: Requested, knob: Reservation, own: ReservationValue) -> str | None:
    if (total := sum(_iops_by_guest(requested(knob)).values())) > own["of"]:
        return f"unmet: {knob.name} can now reserve only {own['of']} IOPS, but {total} are reserved"
    seen = report().get(knob.scope, {})
    if (possible := seen.get("unmet", {}).get(own["cgroup"])) is None:
        return None
    speed = f"{knob.name} runs at {seen['rate']}% of its model"
    return f"unmet: {speed}, which leaves about {possible} IOPS"


def _is_behind(rate: AdaptiveRate, targets: Sequence[Target]) -> bool:
    """Return whether the governor reports that the targets' cgroup gets less than its share."""
    own = [knob.address[0] for knob, _ in targets if isinstance(knob, io_weight.UnitWeight)]
    behind = report().get(rate.scope, {}).get("behind", ())
    # A group's weight is on its slice, which is the parent of the guests' and jobs' cgroups.
    return any(cgroup in own or cgroup.rpartition("/")[0] in own for cgroup in behind)


def _iops_by_guest(reservations: Sequence[ReservationValue]) -> dict[str, int]:
    """Count each name once, because a Xen guest that reboots is two domains for a moment."""
    return {reservation["name"]: reservation["iops"] for reservation in reservations}
