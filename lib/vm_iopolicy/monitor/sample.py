"""The records that hold a host's I/O counters and expected shares at one moment."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from vm_iopolicy.engine import expected_shares
from vm_iopolicy.engine.guest import BlockJob
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.block.io_counters import MaxRate, Reading, Served
from vm_iopolicy.host.datastore_counters import Reading as DatastoreReading
from vm_iopolicy.host.datastores import Datastore
from vm_iopolicy.monitor.datastore_state import DatastoreView
from vm_iopolicy.policy.runtime.domain_id import DomainId

GUEST, JOBS, HOST = "guest", "jobs", "host"
# Whose limit holds a guest's disk.
OF_DISK, OF_GUEST, OF_GROUP = "disk", "io.limit", "group"
NOTHING: Mapping[Any, Any] = MappingProxyType({})

# The limits and caps in force, and their use. A key is the name of a guest's disk, or "" for
# a limit on all of its disks, and the name of the limit.
MaxRates = dict[tuple[str, str], MaxRate]


class GuestDiskCounters(NamedTuple):
    """The counters of one of a guest's disks."""

    name: str
    beneath: Sequence[Disk]
    removable: bool
    served: Served
    costs: Reading | None  # iocost's counts, from the disk's own cgroup or else from the guest's.
    datastores: Sequence[str] = ()  # The ids of those beneath it that the sample has.
    cap: Mapping[str, int] = NOTHING  # The service's cap on it, by the keys of a limit.


class Consumer(NamedTuple):
    """A source of I/O: a guest, all the host jobs of one group, or the rest of the host."""

    kind: str
    name: str
    instance: str  # Identifies it in a sample. A guest gets a new value when it starts again.
    group: str | None = None
    managed: bool = False
    weighted: bool = False
    drives: Sequence[GuestDiskCounters] = ()
    uses: Mapping[Disk, Reading] = NOTHING  # Its I/O on each physical disk.
    counted_by: str = ""  # The cgroups that `uses` is read from. If empty, it comes from `drives`.
    spread: Collection[Disk] = ()  # The disks on which `uses` is only an even split of a total.
    # How it competes on each physical disk that it uses. Each host job is one competitor.
    competitors: Mapping[Disk, Sequence[expected_shares.Competitor]] = NOTHING
    on_datastores: Mapping[str, expected_shares.Competitor] = NOTHING  # By the datastore's id.
    max_rates: Mapping[tuple[str, str], MaxRate] = NOTHING
    limit: Mapping[str, int] = NOTHING  # The policy's limit on all of its disks together.
    # The limits that have been applied outside the hypervisor, by OF_GUEST and OF_GROUP.
    shared_limits: Mapping[str, Mapping[str, int]] = NOTHING
    minimum: int = 0
    pressure: Reading | None = None
    trouble: str | None = None  # Why some of its counters are missing.
    id: DomainId | None = None  # This and the next three are only for a guest.
    key: str = ""  # Its key in the state directory.
    jobs: Sequence[BlockJob] = ()
    stored_on: Mapping[str, Sequence[Datastore]] = NOTHING  # By its disks' names.

    def competitors_on(self, place: Disk | str) -> Sequence[expected_shares.Competitor]:
        """`place` is a physical disk, or a datastore's id."""
        if isinstance(place, Disk):
            return self.competitors.get(place, ())
        return [self.on_datastores[place]] if place in self.on_datastores else []


class DiskCounters(NamedTuple):
    reading: Reading | None
    controller: str | None


class Sample(NamedTuple):
    at: float
    disks: dict[Disk, DiskCounters]
    consumers: list[Consumer]
    group_limits: dict[str, dict[str, int]]
    failures: list[BaseException]  # One for each hypervisor whose guests could not be listed.
    datastores: Mapping[str, DatastoreView]  # By id.
    datastore_counters: DatastoreReading


def expected_percentages(consumers: Iterable[Consumer], place: Disk | str) -> dict[str, float]:
    """Return the percentage of a disk or datastore that each gets if all are busy, by `instance`.

    The result is empty unless a policy gives one of them a weight.
    """
    users = [consumer for consumer in consumers if consumer.competitors_on(place)]
    if not any(consumer.weighted for consumer in users):
        return {}
    competitors = [
        (consumer.instance, competitor)
        for consumer in users
        for competitor in consumer.competitors_on(place)
    ]
    percentages: dict[str, float] = {}
    for (instance, _), share in zip(
        competitors, expected_shares.divide([c for _, c in competitors]), strict=True
    ):
        percentages[instance] = percentages.get(instance, 0) + share
    return percentages
