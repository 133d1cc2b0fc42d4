"""What the ledger tells the service about steered datastores, and what the service reports back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, NotRequired, Protocol, TypedDict, TypeVar

from vm_iopolicy.engine.findings import PENDING, UNENFORCEABLE, State
from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.engine.qos.qos_targets import Reservation, Steering
from vm_iopolicy.host import kernel_files
from vm_iopolicy.util import files
from vm_iopolicy.util.knob import Knob, Target, Value
from vm_iopolicy.util.paths import RUN_DIR

# The service writes or touches this file in each cycle, while the ledger has a `Steering`.
REPORT = f"{RUN_DIR}/steering.json"
REPORT_VERSION = 1


class DatastoreValue(TypedDict):
    devices: list[str]  # The numbers of the block devices whose counters show its latency.
    nfs_servers: list[str]  # The NFS servers whose counters show its latency.
    latency: int | None  # The stated latency target, in microseconds.
    capacity: dict[str, int]  # The stated capacity, by the policy's keys, such as `iops`.
    # Whether those counters miss some of its disks, such as QEMU's own network disks.
    has_unseen_disks: NotRequired[bool]


class DiskValue(TypedDict):
    """One disk of a guest. A disk whose backing chain spans datastores is listed on each."""

    name: str
    weight: int | None  # The disk's own weight, which replaces the guest's.
    # The block device on which io.max counts and caps the disk, and the cgroup of that io.max.
    # Both are None if QEMU's throttle does that. Several disks can have the same pair.
    device: str | None
    cgroup: str | None
    # For a disk with an own weight, the name of an earlier disk whose cap it shares.
    competes_as: NotRequired[str]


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
    # A guest without a weight takes part, but is no reason to steer the datastore.
    is_passive: NotRequired[bool]


class SteeredDatastore(NamedTuple):
    id: str
    name: str
    settings: DatastoreValue
    participants: list[Participant]
    minimums: dict[str, int]  # The reserved IOPS, by the guest's name.


class ParticipantReport(TypedDict):
    trouble: str | None  # Why the service cannot count or cap it.
    unmet: int | None  # If its minimum is not being met, the IOPS that it gets.
    # What it used in the last cycle, and its requests' mean time in microseconds. In QEMU,
    # that time includes the wait for the throttle.
    iops: int
    bandwidth: int
    latency: int | None
    caps: dict[str, dict[str, int]]  # The caps in force, by the disk's name and the policy's keys.


class DatastoreReport(TypedDict):
    """What the service last saw of one datastore. Times are in microseconds."""

    trouble: str | None  # Why the service cannot steer it at present.
    latency: int | None
    threshold: int | None  # Above this latency it counts as congested.
    congested: bool
    misses_target: bool  # Whether the latency stays above the stated target despite the caps.
    capacity: int | None  # The IOPS that it has been seen to deliver when congested.
    participants: dict[str, ParticipantReport]  # By `Participant.key`.


K = TypeVar("K", bound=Knob)


class Requests(Protocol):
    """The part of the ledger that is read here. The ledger itself imports this package."""

    def requests_of_kind(self, kind: type[K]) -> list[tuple[K, list[Value]]]: ...


def datastores(ledger: Requests) -> list[SteeredDatastore]:
    """Return the datastores that the service is to steer."""
    reservations = {knob.scope: values for knob, values in ledger.requests_of_kind(Reservation)}
    # A datastore that has been renamed has two entries until every guest has been updated.
    by_id: dict[str, tuple[Steering, list[SteeringValue]]] = {}
    for knob, values in ledger.requests_of_kind(Steering):
        by_id[knob.id] = knob, by_id.get(knob.id, (knob, []))[1] + values
    found = []
    for knob, values in by_id.values():
        if all(value.get("is_passive") for value in values):
            continue
        # Each guest knows only the LUNs and servers beneath its own disks.
        settings = values[-1]["datastore"].copy()
        for source in ("devices", "nfs_servers"):
            settings[source] = sorted({n for value in values for n in value["datastore"][source]})
        if any(value["datastore"].get("has_unseen_disks") for value in values):
            settings["has_unseen_disks"] = True
        participants = [each for value in values for each in value["participants"]]
        minimums = {each["name"]: each["iops"] for each in reservations.get(knob.scope, ())}
        found.append(SteeredDatastore(knob.id, knob.name, settings, participants, minimums))
    return found


def report() -> dict[str, DatastoreReport]:
    """Return what the service last saw, by the datastore's id."""
    is_running = governor_status.is_governed()
    found = files.read_record(kernel_files.path(REPORT), REPORT_VERSION) if is_running else None
    seen: dict[str, DatastoreReport] = (found or {}).get("datastores", {})
    return seen


def shortfall(key: str, targets: Sequence[Target]) -> tuple[State, str] | None:
    """Return why the setting `key` does not hold on one of the targets' steered datastores."""
    if why := governor_status.trouble(REPORT):
        return UNENFORCEABLE, why
    reports, waiting = report(), None
    for knob, value in targets:
        if not isinstance(knob, Steering):
            continue
        if not (seen := reports.get(knob.id)):
            waiting = f"the service has not seen {knob.name} yet"
            continue
        if seen["trouble"]:
            return UNENFORCEABLE, f"{knob.name} is not being steered: {seen['trouble']}"
        if key == "latency":
            if seen["misses_target"] and (latency := seen["latency"]):
                return UNENFORCEABLE, governor_status.missed_latency(latency)
            continue
        for participant in value["participants"]:
            if not (own := seen["participants"].get(participant["key"])):
                waiting = f"the service has not seen {participant['name']} on {knob.name} yet"
            elif own["trouble"]:
                return UNENFORCEABLE, f"it is not being steered on {knob.name}: {own['trouble']}"
            elif key == "io.minimum" and own["unmet"] is not None:
                return UNENFORCEABLE, f"unmet: it gets about {own['unmet']} IOPS from {knob.name}"
    return (PENDING, waiting) if waiting else None
