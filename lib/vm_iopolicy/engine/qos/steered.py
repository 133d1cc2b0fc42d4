"""What the ledger tells the service about steered datastores, and what the service reports back."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypedDict

from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.qos.qos_targets import Reservation, Steering
from vm_iopolicy.host import kernel
from vm_iopolicy.util import files
from vm_iopolicy.util.paths import RUN_DIR

if TYPE_CHECKING:
    from vm_iopolicy.engine.ledger import Ledger

# The service writes or touches this file in each cycle, while the ledger has a `Steering`.
REPORT = f"{RUN_DIR}/steering.json"
REPORT_VERSION = 1


class DatastoreValue(TypedDict):
    devices: list[str]  # The numbers of the block devices whose counters show its latency.
    mounts: list[str]  # The NFS mount points whose counters show its latency.
    latency: int | None  # The stated latency target, in microseconds.
    capacity: dict[str, int]  # The stated capacity, by the policy's keys, such as `iops`.


class DiskValue(TypedDict):
    """One disk of a guest. A disk whose backing chain spans datastores is listed on each."""

    name: str
    weight: int | None  # The disk's own weight, which replaces the guest's.
    # The block device on which io.max counts and caps the disk, and the cgroup of that io.max.
    # Both are None if QEMU's throttle does that. Several disks can have the same pair.
    device: str | None
    cgroup: str | None


class GroupValue(TypedDict):
    name: str
    weight: int
    limit: dict[str, int]  # The total over all datastores. The group's `SharedLimit` enforces it.


class Participant(TypedDict):
    """A running guest, or one host job of a group."""

    name: str
    key: str  # A guest's key in the ledger, which under libvirt is its UUID, or a job's cgroup.
    cgroup: str | None
    weight: int
    group: GroupValue | None
    disks: list[DiskValue]


class SteeringValue(TypedDict):
    """One claim's part of a `Steering`. A guest lists itself, and the host lists its jobs."""

    datastore: DatastoreValue
    participants: list[Participant]


class SteeredDatastore(NamedTuple):
    id: str
    name: str
    settings: DatastoreValue
    participants: list[Participant]
    minimums: dict[str, int]  # The reserved IOPS, by the guest's name.


class ParticipantReport(TypedDict):
    trouble: str | None  # Why the service cannot count or cap it.
    unmet: int | None  # If its minimum is not being met, the IOPS that it gets.


class DatastoreReport(TypedDict):
    """What the service last saw of one datastore. Times are in microseconds."""

    trouble: str | None  # Why the service cannot steer it at present.
    latency: int | None
    threshold: int | None  # Above this latency it counts as congested.
    congested: bool
    misses_target: bool  # Whether the latency stays above the stated target despite the caps.
    capacity: int | None  # The IOPS that it has been seen to deliver when congested.
    participants: dict[str, ParticipantReport]  # By `Participant.key`.


def datastores(ledger: Ledger) -> list[SteeredDatastore]:
    """Return the datastores that the service is to steer."""
    reservations = {knob.scope: values for knob, values in ledger.requests_of_kind(Reservation)}
    found: dict[str, SteeredDatastore] = {}
    for knob, values in ledger.requests_of_kind(Steering):
        # A datastore that has been renamed has two entries until every guest has been updated.
        earlier = found[knob.id].participants if knob.id in found else []
        found[knob.id] = SteeredDatastore(
            knob.id,
            knob.name,
            values[-1]["datastore"],
            earlier + [each for value in values for each in value["participants"]],
            {each["name"]: each["iops"] for each in reservations.get(knob.scope, ())},
        )
    return list(found.values())


def report() -> dict[str, DatastoreReport]:
    """Return what the service last saw, by the datastore's id."""
    is_running = qos_targets.is_governed()
    found = files.read_record(kernel.path(REPORT), REPORT_VERSION) if is_running else None
    seen: dict[str, DatastoreReport] = (found or {}).get("datastores", {})
    return seen
