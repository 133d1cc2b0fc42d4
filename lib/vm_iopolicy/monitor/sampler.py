"""Takes samples for `top` and `metrics`, of guests with and without a policy."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol

from vm_iopolicy.engine import expected_shares, host_wide
from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.engine.settings import disk_controllers, minimums, shared_limits
from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.host import disk_access
from vm_iopolicy.host.block import disks, io_counters, queues
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.block.io_counters import Reading, Served
from vm_iopolicy.host.cgroup import hierarchy, io_weight, jobs
from vm_iopolicy.hypervisors import detect
from vm_iopolicy.monitor.sample import GUEST, HOST, JOBS, Caps, Drive, Physical, Sample, User
from vm_iopolicy.monitor.timeouts import TimedCalls
from vm_iopolicy.policy import store
from vm_iopolicy.policy.runtime import tiers
from vm_iopolicy.state import domain_state
from vm_iopolicy.util.errors import Error, Gone, Refused, Unreachable
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy

# In seconds. A hypervisor gets longer than a guest, since its daemon may have to start first.
FOR_GUEST, FOR_HYPERVISOR = 3.0, 15.0
UNSERVED = Served(None, {}, {})


class CounterReader(Protocol):
    """One running guest. Either call may hang."""

    name: str
    uuid: str | None
    key: str  # Names it in notes.
    run: str
    trouble: str | None  # Why a disk has no reading.

    def describe(self) -> Guest:
        """Comes first. Its scope is the cgroup that it is in, if it has one to itself."""

    def read(self) -> dict[str, Served]: ...


class Source(Protocol):
    title: str

    def running(self) -> Sequence[CounterReader]: ...


class _Known(NamedTuple):
    user: User
    guest: Guest
    beneath: dict[str, list[Disk]]  # By the name of the guest's disk.


class Sampler:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._listings = TimedCalls(FOR_HYPERVISOR)
        self._descriptions, self._readings = TimedCalls(FOR_GUEST), TimedCalls(FOR_GUEST)
        self._limited: dict[str, Callable[[], Caps]] = {}
        self._sources = _sources()

    def take(self) -> Sample:
        policies = store.load(self._paths)
        host = disk_controllers.Host(policies.host, self._paths)
        taps, failures = self._running()
        described = self._descriptions.run(
            {tap.run: partial(self._describe, tap, policies, host) for tap in taps}
        )
        known = {run: each for run, each in described.items() if isinstance(each, _Known)}
        # The kernel's counts belong together, so they come before any wait for a QEMU.
        at, physical = time.monotonic(), {disk: _physical(disk) for disk in disks.physical()}
        counted = {run: _counted(each) for run, each in known.items()}
        self._limited = {}
        others = [*self._jobs(policies, [*physical]), _rest([*physical])]
        served = self._readings.run({tap.run: tap.read for tap in taps if tap.run in known})
        guests = []
        for tap in taps:
            answer = served.get(tap.run, described[tap.run])
            if isinstance(answer, Gone):
                continue
            trouble = cause(answer) if isinstance(answer, BaseException) else tap.trouble
            user = counted.get(tap.run, User(GUEST, tap.name, tap.run))
            if tap.run in known:
                user = _with_drives(
                    user, known[tap.run], answer if isinstance(answer, dict) else {}
                )
                if user.caps:
                    self._limited[tap.run] = partial(_reread, tap, known[tap.run].guest)
            guests.append(user._replace(trouble=trouble))
        groups = {
            name: policies.group(name).get("limit", {}) for name in policies.compiled["groups"]
        }
        limits = {name: tiers.ceilings(limit) for name, limit in groups.items()}
        return Sample(at, physical, guests + others, limits, failures)

    def take_caps(self) -> dict[str, Caps]:
        """By run: a cheap look at those that had a limit in the last sample."""
        found = self._readings.run(self._limited)
        return {run: caps for run, caps in found.items() if isinstance(caps, dict)}

    def _running(self) -> tuple[list[CounterReader], list[BaseException]]:
        taps: list[CounterReader] = []
        failures: list[BaseException] = []
        found = self._listings.run({each.title: each.running for each in self._sources})
        for position, (title, answer) in enumerate(found.items()):
            if not isinstance(answer, BaseException):
                taps += answer
            # Few Xen hosts have a libvirtd as well.
            elif not (position and isinstance(answer, Refused)):
                is_named = title.lower() in cause(answer).lower()
                failures.append(answer if is_named else Unreachable(f"{title}: {cause(answer)}"))
        return taps, failures

    def _describe(
        self, tap: CounterReader, policies: store.PolicySet, host: disk_controllers.Host
    ) -> _Known:
        guest = tap.describe()
        beneath = {
            disk.name: disk_controllers.physical_disks(guest._replace(disks=[disk]))[0]
            for disk in guest.disks
            if disk.path or not disk.removable
        }
        known = _Known(User(GUEST, tap.name, tap.run), guest, beneath)
        try:
            reverted = domain_state.is_reverted(self._paths, tap.key)
            return _with_policy(
                known, None if reverted else policies.resolve(tap.name, tap.uuid), host
            )
        except (Error, OSError):
            # `status` names the fault. The guest's I/O is there all the same.
            return _with_policy(known, None, host)

    def _jobs(self, policies: store.PolicySet, physical: list[Disk]) -> Iterator[User]:
        for group in host_wide.groups_with_jobs(policies):
            units = [f"{hierarchy.slice_of(group)}/{name}" for name in jobs.of_group(group)]
            common = policies.group(group).get("weight", io_weight.DEFAULT)
            claims = [
                expected_shares.Competitor(unit, io_weight.DEFAULT, group, common) for unit in units
            ]
            user = _of_cgroups(User(JOBS, group, f"{JOBS}:{group}"), units, physical)
            if caps := _kernel_caps(units):
                self._limited[user.run] = partial(_kernel_caps, units)
            yield user._replace(
                group=group,
                managed=True,
                weighted=True,
                claims=dict.fromkeys(physical, claims),
                caps=caps,
            )


def _sources() -> list[Source]:
    return detect.connect_each(_xen, _libvirt)


def _xen() -> Source:
    from vm_iopolicy.hypervisors.xen import counters

    return counters.Source()


def _libvirt() -> Source:
    from vm_iopolicy.hypervisors.libvirt import counters

    return counters.Source()


def _physical(disk: Disk) -> Physical:
    controller = disk_controllers.IOCOST if queues.iocost_is_on(disk) else None
    with suppress(OSError, disk_access.Hung):
        if not controller and queues.Scheduler.of(disk).read().startswith(disk_controllers.BFQ):
            controller = disk_controllers.BFQ
    return Physical(io_counters.of_device(disk.name), controller)


def _with_policy(known: _Known, policy: Policy | None, host: disk_controllers.Host) -> _Known:
    user, guest, beneath = known
    used = {disk for each in beneath.values() for disk in each}
    user = user._replace(
        claims={d: [expected_shares.competitor(guest, policy, d, host)] for d in used}
    )
    if policy:
        limit = policy.settings.get("io", {}).get("limit", {})
        user = user._replace(
            group=policy.settings.get("group"),
            managed=True,
            weighted=disk_controllers.is_weighted(policy),
            limit=tiers.ceilings(shared_limits.sized(limit, shared_limits.counted(guest.disks))[0]),
            minimum=minimums.iops_of(policy),
        )
    return known._replace(user=user)


def _counted(known: _Known) -> User:
    if not (scope := known.guest.scope):
        return known.user
    user = _of_cgroups(known.user, [scope], [*known.user.claims])
    return user._replace(pressure=io_counters.pressure(scope))


def _rest(physical: list[Disk]) -> User:
    own = [each for each in hierarchy.children("") if each != hierarchy.MACHINES]
    return _of_cgroups(User(HOST, HOST, HOST), own, physical)


def _of_cgroups(user: User, names: list[str], on: list[Disk]) -> User:
    found = {name: each for name in names if (each := io_counters.of_cgroup(name, on))}
    if not found:
        return user
    uses = {disk: io_counters.together(each[disk] for each in found.values()) for disk in on}
    return user._replace(uses=uses, counted_by=" ".join(found))


def _with_drives(user: User, known: _Known, served: dict[str, Served]) -> User:
    drives = []
    for disk in (each for each in known.guest.disks if each.name in known.beneath):
        own, beneath = served.get(disk.name, UNSERVED), known.beneath[disk.name]
        uses = (own.cgroup and io_counters.of_cgroup(own.cgroup, beneath)) or user.uses
        held = [uses[each] for each in beneath if each in uses]
        costs = io_counters.together(held) if held else None
        drives.append(Drive(disk.name, beneath, disk.removable, own, costs))
    user = user._replace(drives=drives, caps=_caps(known.guest, served))
    if user.counted_by:
        return user
    # Without a cgroup, what passes no page cache must have reached the disks beneath.
    direct = {disk.name for disk in known.guest.disks if disk.direct}
    parts: dict[Disk, list[Reading]] = {}
    for drive in drives:
        if drive.name in direct and (reading := drive.served.reading):
            for each in drive.beneath:
                parts.setdefault(each, []).append(
                    io_counters.together([reading], 1 / len(drive.beneath))
                )
    return user._replace(
        uses={disk: io_counters.together(each) for disk, each in parts.items()},
        spread={disk for each in drives if len(each.beneath) > 1 for disk in each.beneath},
    )


def _reread(tap: CounterReader, guest: Guest) -> Caps:
    return _caps(guest, tap.read())


def _caps(guest: Guest, served: dict[str, Served]) -> Caps:
    own = {(name, key): cap for name, each in served.items() for key, cap in each.caps.items()}
    return own | _kernel_caps([guest.scope] if guest.scope else [])


def _kernel_caps(members: list[str]) -> Caps:
    """A group's limit tells nothing of a member that the governor has given its own part."""
    found = [
        io_counters.caps(each) or io_counters.caps(each.rpartition("/")[0]) for each in members
    ]
    return {("", key): cap for caps in found for key, cap in caps.items()}
