"""Reads the I/O counters of every running guest, with or without a policy, and of the host."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

from vm_iopolicy.engine import expected_shares, host_wide
from vm_iopolicy.engine.guest import BlockJob, Guest
from vm_iopolicy.engine.ledger import Ledger, steered_ids
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.settings import disk_controllers, guest_images, minimums, shared_limits
from vm_iopolicy.engine.settings.host_datastores import HostDatastores
from vm_iopolicy.host.block import disks, io_counters
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.block.io_counters import Reading, Served
from vm_iopolicy.host.cgroup import hierarchy, io_weight, jobs
from vm_iopolicy.host.datastores import Datastore
from vm_iopolicy.hypervisors import detect
from vm_iopolicy.monitor import datastore_state, physical_disk_report
from vm_iopolicy.monitor.datastore_state import DatastoreView
from vm_iopolicy.monitor.sample import (
    GUEST,
    HOST,
    JOBS,
    OF_GROUP,
    OF_GUEST,
    Consumer,
    DiskCounters,
    GuestDiskCounters,
    MaxRates,
    Sample,
)
from vm_iopolicy.monitor.timed_calls import NoAnswer, TimedCalls
from vm_iopolicy.policy import store
from vm_iopolicy.policy.runtime import limit_rates
from vm_iopolicy.state import domain_files
from vm_iopolicy.util.errors import Error, Gone, Refused, Unreachable, cause
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.domain_id import DomainId
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import HostSettings

# Timeouts in seconds. A hypervisor gets longer, because its daemon may have to start first.
GUEST_TIMEOUT, HYPERVISOR_TIMEOUT = 3.0, 15.0
NO_COUNTERS = Served(None, {}, {})


class CounterReader(Protocol):
    """Reads the counters of one running guest. Either method may hang."""

    name: str
    id: DomainId
    key: str  # The domain's key in the state directory.
    instance: str
    trouble: str | None  # Why a disk has no reading.
    jobs: list[BlockJob]  # As `read` has found them.

    def describe(self) -> Guest:
        """Return the guest and its disks. Call this before `read`.

        The guest's `scope` is its cgroup, if it has a cgroup of its own.
        """

    def read(self) -> dict[str, Served]: ...


class CounterSource(Protocol):
    """Lists the running guests of one hypervisor."""

    title: str

    def running(self, host: HostSettings) -> Sequence[CounterReader]: ...


class _Described(NamedTuple):
    """A running guest whose disks and policy are known, and whose counters are still to be read."""

    consumer: Consumer
    guest: Guest
    beneath: dict[str, list[Disk]]  # By the name of the guest's disk.
    datastores: dict[str, tuple[Datastore, ...]]  # The same.
    policy: Policy | None = None


class Sampler:
    """Takes samples. A guest that does not answer is reported without its counters."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._listings = TimedCalls(HYPERVISOR_TIMEOUT)
        self._descriptions, self._readings = TimedCalls(GUEST_TIMEOUT), TimedCalls(GUEST_TIMEOUT)
        self._limited: dict[str, Callable[[], MaxRates]] = {}
        self._sources = detect.connect_each(_xen, _libvirt)

    def take(self) -> Sample:
        policies = store.load(self._paths)
        host = disk_controllers.HostDisks(policies.host, self._paths, steered_ids(self._paths))
        describe = partial(self._describe, policies, host, host.datastores)
        readers, failures = self._running(policies.host)
        described = self._descriptions.run(
            {reader.instance: partial(describe, reader) for reader in readers}
        )
        known = {
            instance: each for instance, each in described.items() if isinstance(each, _Described)
        }
        ledger = Ledger(self._paths)
        views = datastore_state.views(
            (one for each in known.values() for on in each.datastores.values() for one in on),
            host,
            ledger,
        )
        known = {instance: _with_datastores(each, views) for instance, each in known.items()}
        steered = {
            disk for view in views.values() if view.is_steered for disk in view.datastore.disks
        }
        # The kernel's counters are compared with each other, so read them all before asking a QEMU.
        at, of_datastores = time.monotonic(), datastore_state.read_counters(views.values())
        physical = {disk: _physical(disk, disk in steered) for disk in disks.physical()}
        counted = {instance: _with_cgroup_counters(each) for instance, each in known.items()}
        self._limited = {}
        applied = _applied_shared_limits(ledger)
        others = [*self._jobs(policies, [*physical], applied), _rest_of_host([*physical])]
        served = self._readings.run(
            {reader.instance: reader.read for reader in readers if reader.instance in known}
        )
        guests = []
        for reader in readers:
            answer = served.get(reader.instance, described[reader.instance])
            if isinstance(answer, Gone):
                continue
            trouble = cause(answer) if isinstance(answer, BaseException) else reader.trouble
            consumer = counted.get(reader.instance, Consumer(GUEST, reader.name, reader.instance))
            if reader.instance in known:
                consumer = _with_drives(
                    consumer,
                    known[reader.instance],
                    answer if isinstance(answer, dict) else {},
                    views,
                )
                consumer = _with_shared_limits(consumer, known[reader.instance].guest, applied)
                if consumer.max_rates:
                    self._limited[reader.instance] = partial(
                        _reread, reader, known[reader.instance].guest
                    )
            guests.append(
                consumer._replace(trouble=trouble, id=reader.id, key=reader.key, jobs=reader.jobs)
            )
        groups = {
            name: policies.group(name).get("limit", {}) for name in policies.compiled["groups"]
        }
        limits = {name: limit_rates.ceilings(limit) for name, limit in groups.items()}
        return Sample(at, physical, guests + others, limits, failures, views, of_datastores)

    def take_max_rates(self) -> dict[str, MaxRates]:
        """Read only the limits and their use, for the consumers that had one in the last sample."""
        found = self._readings.run(self._limited)
        return {
            instance: max_rates
            for instance, max_rates in found.items()
            if isinstance(max_rates, dict)
        }

    def _running(self, host: HostSettings) -> tuple[list[CounterReader], list[BaseException]]:
        readers: list[CounterReader] = []
        failures: list[BaseException] = []
        found = self._listings.run(
            {each.title: partial(each.running, host) for each in self._sources}
        )
        for position, (title, answer) in enumerate(found.items()):
            if not isinstance(answer, BaseException):
                readers += answer
            # On a Xen host libvirt is the second source, and it is normal that it is absent.
            elif not (position and isinstance(answer, Refused)):
                # A hypervisor's own errors name it already.
                is_named = isinstance(answer, Error) and not isinstance(answer, NoAnswer)
                failures.append(answer if is_named else Unreachable(f"{title}: {cause(answer)}"))
        return readers, failures

    def _describe(
        self,
        policies: store.PolicySet,
        host: disk_controllers.HostDisks,
        stores: HostDatastores,
        reader: CounterReader,
    ) -> _Described:
        guest = reader.describe()
        beneath = {
            disk.name: guest_images.physical_disks(guest._replace(disks=[disk]))[0]
            for disk in guest.disks
            if disk.path or not disk.removable
        }
        on = {disk.name: stores.of_disks([disk]) for disk in guest.disks}
        known = _Described(
            Consumer(GUEST, reader.name, reader.instance, stored_on=on), guest, beneath, on
        )
        try:
            reverted = domain_files.is_reverted(self._paths, reader.key)
            return _with_policy(known, None if reverted else policies.resolve(reader.id), host)
        except (Error, OSError):
            # `status` reports the error in the policy. The guest's I/O must still be counted.
            return _with_policy(known, None, host)

    def _jobs(
        self, policies: store.PolicySet, physical: list[Disk], applied: dict[str, dict[str, int]]
    ) -> Iterator[Consumer]:
        for group in host_wide.groups_with_jobs(policies):
            units = [f"{hierarchy.slice_of(group)}/{name}" for name in jobs.of_group(group)]
            group_weight = policies.group(group).get("weight", io_weight.DEFAULT)
            competitors = [
                expected_shares.Competitor(unit, io_weight.DEFAULT, group, group_weight)
                for unit in units
            ]
            consumer = _of_cgroups(Consumer(JOBS, group, f"{JOBS}:{group}"), units, physical)
            if max_rates := _kernel_max_rates(units):
                self._limited[consumer.instance] = partial(_kernel_max_rates, units)
            yield consumer._replace(
                group=group,
                managed=True,
                weighted=True,
                competitors=dict.fromkeys(physical, competitors),
                max_rates=max_rates,
                shared_limits={OF_GROUP: applied.get(hierarchy.slice_of(group), {})},
            )


def _xen() -> CounterSource:
    from vm_iopolicy.hypervisors.xen import counters

    return counters.GuestList()


def _libvirt() -> CounterSource:
    from vm_iopolicy.hypervisors.libvirt import counters

    return counters.GuestList()


def _physical(disk: Disk, is_steered: bool) -> DiskCounters:
    controller = physical_disk_report.controller_of(disk) or (
        disk_controllers.THROTTLE if is_steered else None
    )
    return DiskCounters(io_counters.of_device(disk.name), controller)


def _with_policy(
    known: _Described, policy: Policy | None, host: disk_controllers.HostDisks
) -> _Described:
    consumer, guest, beneath = known.consumer, known.guest, known.beneath
    used = {disk for each in beneath.values() for disk in each}
    consumer = consumer._replace(
        competitors={d: [expected_shares.competitor(guest, policy, d, host)] for d in used}
    )
    if policy:
        limit = policy.settings.get("io", {}).get("limit", {})
        consumer = consumer._replace(
            group=policy.settings.get("group"),
            managed=True,
            weighted=policy.is_weighted,
            limit=limit_rates.ceilings(
                shared_limits.sized(limit, shared_limits.counted(guest.disks))[0]
            ),
            minimum=minimums.iops_of(policy),
        )
    return known._replace(consumer=consumer, policy=policy)


def _with_datastores(known: _Described, views: dict[str, DatastoreView]) -> _Described:
    drives: dict[str, list[str]] = {}
    for name, found in known.datastores.items():
        for each in (each for each in found if each.id in views):
            drives.setdefault(each.id, []).append(name)
    on_datastores, on_disks = {}, dict(known.consumer.competitors)
    for key, names in drives.items():
        view = views[key]
        participants = view.entry.participants if view.entry else ()
        on_datastores[key] = expected_shares.on_datastore(
            known.guest.name, known.policy, names, view.capacity, participants
        )
        # On a steered disk, a minimum is a part of the datastore's capacity, and not of a model.
        if view.is_steered:
            on_disks |= {d: [on_datastores[key]] for d in view.datastore.disks if d in on_disks}
    consumer = known.consumer._replace(on_datastores=on_datastores, competitors=on_disks)
    return known._replace(consumer=consumer)


def _with_cgroup_counters(known: _Described) -> Consumer:
    if not (scope := known.guest.scope):
        return known.consumer
    consumer = _of_cgroups(known.consumer, [scope], [*known.consumer.competitors])
    return consumer._replace(pressure=io_counters.pressure(scope))


def _rest_of_host(physical: list[Disk]) -> Consumer:
    own = [each for each in hierarchy.children("") if each != hierarchy.MACHINES]
    return _of_cgroups(Consumer(HOST, HOST, HOST), own, physical)


def _of_cgroups(consumer: Consumer, names: list[str], on: list[Disk]) -> Consumer:
    found = {name: each for name in names if (each := io_counters.of_cgroup(name, on))}
    if not found:
        return consumer
    uses = {disk: io_counters.together(each[disk] for each in found.values()) for disk in on}
    return consumer._replace(uses=uses, counted_by=" ".join(found))


def _with_drives(
    consumer: Consumer,
    known: _Described,
    served: dict[str, Served],
    views: dict[str, DatastoreView],
) -> Consumer:
    drives = []
    for disk in (each for each in known.guest.disks if each.name in known.beneath):
        own, beneath = served.get(disk.name, NO_COUNTERS), known.beneath[disk.name]
        uses = (own.cgroup and io_counters.of_cgroup(own.cgroup, beneath)) or consumer.uses
        on_disks = [uses[each] for each in beneath if each in uses]
        costs = io_counters.together(on_disks) if on_disks else None
        on = [each.id for each in known.datastores[disk.name] if each.id in views]
        cap = _cap(known.guest, disk.name, [views[key] for key in on])
        drives.append(GuestDiskCounters(disk.name, beneath, disk.removable, own, costs, on, cap))
    consumer = consumer._replace(drives=drives, max_rates=_max_rates(known.guest, served))
    if consumer.counted_by:
        return consumer
    # The guest has no cgroup to count its I/O. Its direct I/O must have reached the physical disks.
    direct = {disk.name for disk in known.guest.disks if disk.direct}
    parts: dict[Disk, list[Reading]] = {}
    for drive in drives:
        if drive.name in direct and (reading := drive.served.reading):
            for each in drive.beneath:
                parts.setdefault(each, []).append(
                    io_counters.together([reading], 1 / len(drive.beneath))
                )
    return consumer._replace(
        uses={disk: io_counters.together(each) for disk, each in parts.items()},
        spread={disk for each in drives if len(each.beneath) > 1 for disk in each.beneath},
    )


def _cap(guest: Guest, disk: str, views: list[DatastoreView]) -> dict[str, int]:
    """Return the service's cap on a disk. Each datastore beneath it may have asked for one."""
    lowest: dict[str, int] = {}
    for seen in filter(None, (view.participant(guest.uuid) for view in views)):
        for key, rate in seen["caps"].get(disk, {}).items():
            lowest[key] = min(rate, lowest.get(key, rate))
    return lowest


def _applied_shared_limits(ledger: Ledger) -> dict[str, dict[str, int]]:
    """Return the shared limits by cgroup. A policy's limit may be waiting for a restart."""
    try:
        found = ledger.requests_of_kind(qos_targets.SharedLimit)
        return {knob.scope: values[-1]["limit"] for knob, values in found}
    except (Error, OSError):
        # `status` reports a ledger that cannot be read.
        return {}


def _with_shared_limits(
    consumer: Consumer, guest: Guest, applied: dict[str, dict[str, int]]
) -> Consumer:
    scope = guest.scope or ""
    cgroups = {OF_GUEST: scope, OF_GROUP: scope.rpartition("/")[0]}
    return consumer._replace(
        shared_limits={whose: applied[each] for whose, each in cgroups.items() if each in applied}
    )


def _reread(reader: CounterReader, guest: Guest) -> MaxRates:
    return _max_rates(guest, reader.read())


def _max_rates(guest: Guest, served: dict[str, Served]) -> MaxRates:
    own = {
        (name, key): max_rate
        for name, each in served.items()
        for key, max_rate in each.max_rates.items()
    }
    return own | _kernel_max_rates([guest.scope] if guest.scope else [])


def _kernel_max_rates(members: list[str]) -> MaxRates:
    """Return each member's own limits, such as its part of a shared limit, or else its group's."""
    found = [
        io_counters.max_rates(each) or io_counters.max_rates(each.rpartition("/")[0])
        for each in members
    ]
    return {("", key): max_rate for max_rates in found for key, max_rate in max_rates.items()}
