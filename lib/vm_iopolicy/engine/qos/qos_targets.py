"""QoS targets tell the governor what to do. They are ledger entries, not kernel settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.util.knob import Knob, Target, Value
from vm_iopolicy.util.light_typing import TYPE_CHECKING, NamedTuple, TypedDict

if TYPE_CHECKING:
    from typing import NotRequired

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


def is_passive(target: Target) -> bool:
    """Return whether the target has a guest take part in steering that it does not need itself."""
    return isinstance(target.knob, Steering) and bool(target.value.get("is_passive"))


def steered_ids(targets: Iterable[Target]) -> set[str]:
    """Return the ids of the datastores that these targets need to have steered."""
    active = (target.knob for target in targets if not is_passive(target))
    return {knob.id for knob in active if isinstance(knob, Steering)}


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


def overbooking(requested: Requested, targets: Sequence[Target]) -> str | None:
    """Return why the reservations among the targets do not fit beside the existing ones."""
    for knob, value in targets:
        if not isinstance(knob, Reservation):
            continue
        new: ReservationValue = value
        others = iops_by_guest(requested(knob))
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


def iops_by_guest(reservations: Sequence[ReservationValue]) -> dict[str, int]:
    """Count each name once, because a Xen guest that reboots is two domains for a moment."""
    return {reservation["name"]: reservation["iops"] for reservation in reservations}
