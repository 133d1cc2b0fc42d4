"""Applies the settings that belong to no guest: latency targets, and the groups of host jobs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.engine import requirement_checks, requirements
from vm_iopolicy.engine.findings import DRIFTED, ENFORCED, PENDING, UNENFORCEABLE, Finding
from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.engine.ledger import Ledger, locked, steered_ids
from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.engine.settings import shared_limits, weights
from vm_iopolicy.engine.settings.disk_controllers import BFQ, HostDisks, SharedStorage
from vm_iopolicy.engine.settings.guest_storage import NOT_STEERED, Beneath
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.engine.transaction import Change, log_changes
from vm_iopolicy.host import hung_storage
from vm_iopolicy.host.block import disk_knobs, disks
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import hierarchy, io_weight, jobs
from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import limit_rates
from vm_iopolicy.state import domain_files
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.host.datastores import Datastore
    from vm_iopolicy.policy.runtime.setting_types import GroupIo
    from vm_iopolicy.policy.store import PolicySet

# In the ledger, the host holds these settings as if it were a guest.
CLAIMANT = Guest("this host", domain_files.HOST, [], io_processes=())
NO_DISK = "no disk has a model; run: vm-iopolicy calibrate DISK"


class JobDisks(NamedTuple):
    """The host's disks, sorted for host jobs. A job may use any of them."""

    answering: list[Disk]
    shared: list[SharedStorage]
    # Running guests are ranked by I/O class on these disks, and iocost would end that.
    ranked_by_class: list[Disk]
    steered: dict[Datastore, SharedStorage]


def groups_with_jobs(policies: PolicySet) -> list[str]:
    return [name for name in policies.compiled["groups"] if jobs.of_group(name)]


def assess(policies: PolicySet, paths: Paths) -> list[tuple[str, Requirement]]:
    """Return the requirements, each with the name of the disk or group that it is about."""
    groups = groups_with_jobs(policies)
    joined = steered_ids(paths, domain_files.HOST) if groups else ()
    host = HostDisks(policies.host, paths, joined)
    found = [(disk.name, _latency(disk, each, host)) for disk, each in host.latencies().items()]
    steered: dict[Datastore, SharedStorage] = {}
    if host.named_datastores or joined:
        from vm_iopolicy.engine.settings import steering_participants

        steered = steering_participants.of_host(
            policies, groups if hierarchy.has_io() else [], host
        )
        found += _datastore_latencies(host, steered)
    if groups and hierarchy.has_io():
        used = _job_disks(host, paths, steered)
        return found + [(g, each) for g in groups for each in _group(g, policies, host, used)]
    return found + [(name, _without_controller(policies.group(name))) for name in groups]


def targets(policies: PolicySet, paths: Paths) -> list[Target]:
    return requirements.targets_of([setting for _, setting in assess(policies, paths)])


def apply(policies: PolicySet, paths: Paths, reverted: bool | None = None) -> list[Change]:
    """Apply the host's settings, or restore the originals if the host is marked as reverted.

    If `reverted` is not None, that mark is first set or cleared.
    """
    is_idle = domain_files.HOST not in Ledger(paths).claims and not targets(policies, paths)
    if reverted is not None:
        domain_files.set_reverted(paths, domain_files.HOST, reverted and not is_idle)
    if is_idle:
        return []
    with locked(paths) as ledger:
        wanted = (
            [] if domain_files.is_reverted(paths, domain_files.HOST) else targets(policies, paths)
        )
        changes = ledger.apply(CLAIMANT, wanted)
    log_changes(CLAIMANT.name, changes)
    return changes


def findings(policies: PolicySet, paths: Paths) -> list[tuple[str, Finding]]:
    ledger, found = Ledger(paths), []
    for subject, setting in assess(policies, paths):
        finding = requirement_checks.verify(setting, CLAIMANT, ledger)
        if finding.state == DRIFTED and domain_files.is_reverted(paths, domain_files.HOST):
            finding = finding.with_state(PENDING, "reverted until the next apply")
        found.append((subject, finding))
    return found


def warnings(policies: PolicySet, paths: Paths) -> list[str]:
    found = findings(policies, paths)
    return [f"{about}: {each.describe()}" for about, each in found if each.state == UNENFORCEABLE]


def _latency(disk: Disk, latency: int, host: HostDisks) -> Requirement:
    setting = Requirement("latency", spelling.setting("latency", latency))
    if host.choice(disk) in (BFQ, "off"):
        why = f"a latency target needs iocost, but host.yaml says controller: {host.choice(disk)}"
        return setting.with_state(UNENFORCEABLE, why)
    if not hung_storage.answers(disk.number):
        return setting.with_state(UNENFORCEABLE, f"{disk.name} does not answer")
    shared = host.shared(disk)
    if shared.control.obstacle:
        return setting.with_state(UNENFORCEABLE, shared.control.obstacle)
    return setting._replace(targets=shared.control.targets, reason=shared.describe())


def _datastore_latencies(
    host: HostDisks, steered: dict[Datastore, SharedStorage]
) -> Iterator[tuple[str, Requirement]]:
    """Leave out the datastores that iocost can share, whose disks have the target."""
    for datastore in host.named_datastores:
        if not (latency := host.datastore_settings(datastore).get("latency")):
            continue
        setting = Requirement("latency", spelling.setting("latency", latency))
        if shared := steered.get(datastore):
            setting = setting._replace(targets=shared.control.targets, reason=shared.describe())
            if not governor_status.is_governed():
                setting = setting.with_state(UNENFORCEABLE, NOT_STEERED)
            yield datastore.name, setting
        elif datastore.obstacle:
            why = f"{datastore.obstacle}, and host.yaml does not let the service steer it"
            yield datastore.name, setting.with_state(UNENFORCEABLE, why)


def _job_disks(host: HostDisks, paths: Paths, steered: dict[Datastore, SharedStorage]) -> JobDisks:
    every = [disk for disk in disks.physical() if hung_storage.answers(disk.number)]
    beneath_steered = {disk for datastore in steered for disk in datastore.disks}
    shared = {disk: host.shared(disk) for disk in every if disk not in beneath_steered}
    shared = {disk: each for disk, each in shared.items() if each.control.controller}
    ledger = Ledger(paths)
    ranked = [disk for disk in shared if _is_ranked_by_class(disk, host, ledger)]
    return JobDisks(every, [each for d, each in shared.items() if d not in ranked], ranked, steered)


def _without_controller(io: GroupIo) -> Requirement:
    weight = io.get("weight", io_weight.DEFAULT)
    return Requirement("io.weight", str(weight), (), UNENFORCEABLE, shared_limits.NO_CONTROLLER)


def _group(name: str, policies: PolicySet, host: HostDisks, used: JobDisks) -> list[Requirement]:
    io, cgroup = policies.group(name), hierarchy.slice_of(name)
    every, shared, ranked, steered = used
    capped = [each for datastore, each in steered.items() if datastore.devices]
    escapes = [f"jobs cannot be capped on {each.name}" for each in steered if not each.devices]
    beneath = Beneath(shared + capped, [], escapes)
    weight = io.get("weight", io_weight.DEFAULT)
    obstacles = [f"{disk.name} ranks its guests by I/O class; use ionice" for disk in ranked]
    obstacles += [] if beneath.shared or ranked else [NO_DISK]
    obstacles += [NOT_STEERED] if capped and not governor_status.is_governed() else []
    counted = jobs.accounted(name)
    on_bfq = [each.disk for each in shared if each.disk and each.control.controller == BFQ]
    on_bfq += host.on_bfq(cgroup)
    value = io_weight.value_of(weight, [disk.number for disk in on_bfq])
    setting = Requirement(
        "io.weight",
        str(weight),
        [*counted, *beneath.targets(), Target(io_weight.of(cgroup), value)],
        UNENFORCEABLE if obstacles else ENFORCED,
        "; ".join(obstacles) or beneath.describe(),
    )
    found = [setting if "weight" in io else weights.unless_unenforceable(setting)]
    if rates := limit_rates.rates(io.get("limit", {}), None):
        devices = shared_limits.Devices(every)
        limited = [*counted, *shared_limits.targets_for(name, cgroup, rates, devices)]
        found.append(
            shared_limits.qualified(Requirement("io.limit", spelling.limit(rates), limited), rates)
        )
    return found


def _is_ranked_by_class(disk: Disk, host: HostDisks, ledger: Ledger) -> bool:
    schedulers = ledger.requested(disk_knobs.Scheduler.of(disk))
    return disk_knobs.DEADLINE in schedulers and not host.shares_by_weight(disk)
