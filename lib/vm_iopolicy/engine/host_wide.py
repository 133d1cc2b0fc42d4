"""What the host holds for no guest in particular: latency targets, and groups that have jobs."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.engine import ledger, requirements
from vm_iopolicy.engine.findings import DRIFTED, ENFORCED, PENDING, UNENFORCEABLE, Finding
from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.engine.settings import shared_limits, weights
from vm_iopolicy.engine.settings.disk_controllers import BFQ, Control, Host, Requirement
from vm_iopolicy.engine.transaction import Change, log_changes
from vm_iopolicy.host import disk_access
from vm_iopolicy.host.block import disks, queues
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import hierarchy, io_weight, jobs
from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import tiers
from vm_iopolicy.state import domain_state
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.settings import GroupIo
    from vm_iopolicy.policy.store import PolicySet

CLAIMANT = Guest("this host", domain_state.HOST, [], io_processes=())
NO_DISK = "no disk has a model; run: vm-iopolicy calibrate DISK"


class JobDisks(NamedTuple):
    """Nothing tells which disks a job will use, so it is every one that can be controlled."""

    answering: list[Disk]
    controls: dict[Disk, Control]
    ranked_by_class: list[Disk]  # iocost would end the ranking that running guests have there.


def groups_with_jobs(policies: PolicySet) -> list[str]:
    return [name for name in policies.compiled["groups"] if jobs.of_group(name)]


def demands(policies: PolicySet, paths: Paths) -> list[tuple[str, Requirement]]:
    """Each with the disk or group that it is about."""
    host = Host(policies.host, paths)
    found = [(disk.name, _latency(disk, each, host)) for disk, each in host.latencies().items()]
    groups = groups_with_jobs(policies)
    if groups and hierarchy.has_io():
        used = _job_disks(host, paths)
        return found + [(g, each) for g in groups for each in _group(g, policies, host, used)]
    return found + [(name, _without_controller(policies.group(name))) for name in groups]


def wants(policies: PolicySet, paths: Paths) -> list[Target]:
    return requirements.targets_of([setting for _, setting in demands(policies, paths)])


def apply(policies: PolicySet, paths: Paths, reverted: bool | None = None) -> list[Change]:
    """`reverted` sets or lifts the mark that keeps the host without them."""
    is_idle = domain_state.HOST not in ledger.Ledger(paths).claims and not wants(policies, paths)
    if reverted is not None:
        domain_state.set_reverted(paths, domain_state.HOST, reverted and not is_idle)
    if is_idle:
        return []
    with ledger.locked(paths) as book:
        wanted = (
            [] if domain_state.is_reverted(paths, domain_state.HOST) else wants(policies, paths)
        )
        changes = book.apply(CLAIMANT, wanted)
    log_changes(CLAIMANT.name, changes)
    return changes


def findings(policies: PolicySet, paths: Paths) -> list[tuple[str, Finding]]:
    book, found = ledger.Ledger(paths), []
    for subject, setting in demands(policies, paths):
        finding = requirements.verify(setting, CLAIMANT, book)
        if finding.state == DRIFTED and domain_state.is_reverted(paths, domain_state.HOST):
            finding = finding.with_state(PENDING, "reverted until the next apply")
        found.append((subject, finding))
    return found


def warnings(policies: PolicySet, paths: Paths) -> list[str]:
    found = findings(policies, paths)
    return [f"{about}: {each.describe()}" for about, each in found if each.state == UNENFORCEABLE]


def _latency(disk: Disk, latency: int, host: Host) -> Requirement:
    setting = Requirement("latency", spelling.setting("latency", latency))
    if host.choice(disk) in (BFQ, "off"):
        why = f"it takes iocost, and host.yaml says {host.choice(disk)}"
        return setting.with_state(UNENFORCEABLE, why)
    if not disk_access.answers(disk.number):
        return setting.with_state(UNENFORCEABLE, f"{disk.name} does not answer")
    control = host.control(disk)
    if control.obstacle:
        return setting.with_state(UNENFORCEABLE, control.obstacle)
    return setting._replace(wants=control.wants, reason=weights.how(disk, control))


def _job_disks(host: Host, paths: Paths) -> JobDisks:
    every = [disk for disk in disks.physical() if disk_access.answers(disk.number)]
    controls = {disk: each for disk in every if (each := host.control(disk)).controller}
    book = ledger.Ledger(paths)
    ranked = [disk for disk in controls if _is_ranked_by_class(disk, host, book)]
    return JobDisks(every, {d: each for d, each in controls.items() if d not in ranked}, ranked)


def _without_controller(io: GroupIo) -> Requirement:
    weight = io.get("weight", io_weight.DEFAULT)
    return Requirement("io.weight", str(weight), (), UNENFORCEABLE, shared_limits.NO_CONTROLLER)


def _group(name: str, policies: PolicySet, host: Host, used: JobDisks) -> list[Requirement]:
    io, cgroup = policies.group(name), hierarchy.slice_of(name)
    every, controls, ranked = used
    weight = io.get("weight", io_weight.DEFAULT)
    obstacles = [f"{disk.name} is left to its guests' classes; use ionice" for disk in ranked]
    obstacles += [] if controls or ranked else [NO_DISK]
    counted = jobs.accounted(name)
    on_bfq = [disk for disk, each in controls.items() if each.controller == BFQ]
    on_bfq += host.on_bfq(cgroup)
    value = io_weight.value_of(weight, [disk.number for disk in on_bfq])
    mechanism = [want for control in controls.values() for want in control.wants]
    means = ", ".join(weights.how(disk, control) for disk, control in controls.items())
    found = [
        Requirement(
            "io.weight",
            str(weight),
            [*counted, *mechanism, Target(io_weight.of(cgroup), value)],
            UNENFORCEABLE if obstacles else ENFORCED,
            "; ".join(obstacles) or means,
        )
    ]
    if rates := tiers.rates(io.get("limit", {}), None):
        held = [*counted, *shared_limits.wants(name, cgroup, rates, every)]
        found.append(
            shared_limits.qualified(Requirement("io.limit", spelling.limit(rates), held), rates)
        )
    return found


def _is_ranked_by_class(disk: Disk, host: Host, book: ledger.Ledger) -> bool:
    wishes = book.requested(queues.Scheduler.of(disk))
    return queues.DEADLINE in wishes and not host.shares_by_weight(disk)
