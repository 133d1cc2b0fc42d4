"""Reads what the policy files ask for each guest, and which of those settings are not in force."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from vm_iopolicy.actions import lost_policies
from vm_iopolicy.actions.warnings import unmatched_devices
from vm_iopolicy.doctor.facts import (
    READ_AHEAD,
    SCHEDULER,
    GuestFacts,
    MatchFacts,
    PolicySetting,
    UnmetSetting,
)
from vm_iopolicy.engine.findings import DRIFTED, UNENFORCEABLE
from vm_iopolicy.engine.settings import disk_controllers
from vm_iopolicy.host.block import disk_knobs, disks
from vm_iopolicy.host.cgroup import io_weight
from vm_iopolicy.hypervisors.inventory import Inventory
from vm_iopolicy.monitor import status_report
from vm_iopolicy.policy import store
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.state import pause
from vm_iopolicy.util.errors import Error, Gone, Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import DiskSettings
    from vm_iopolicy.policy.store import PolicySet

SETTINGS = {disk_knobs.Scheduler.kind: SCHEDULER, disk_knobs.ReadAhead.kind: READ_AHEAD}


def resolve(files: PolicySet, domain: DomainId) -> Policy | None:
    """Return the domain's policy. Return None also if its files conflict; see `problems`."""
    with suppress(Refused):
        return files.resolve(domain)
    return None


def disk_settings(policy: Policy | None, name: str) -> DiskSettings:
    return policy.disk(name, removable=False) if policy else {}


def with_policy(guest: GuestFacts, policy: Policy | None) -> GuestFacts:
    if not policy:
        return guest
    io = policy.settings.get("io", {})
    return guest._replace(
        is_strict=policy.settings.get("strict", False),
        has_io_priority=io.get("weight", 0) > io_weight.DEFAULT or bool(io.get("minimum")),
        has_weight=any(policy.has_weight_for(disk.name) for disk in guest.configs[0].disks),
    )


def problems(files: PolicySet, guests: list[GuestFacts]) -> list[str]:
    """Return the first line of each error in the files, which has its place and its cause."""
    found = [str(each) for each in files.problems]
    for guest in guests:
        try:
            files.resolve(guest.id or DomainId(guest.name, guest.uuid))
        except Refused as error:
            found.append(error.message)
    return list(dict.fromkeys(each.partition("\n")[0] for each in found))


def unmet_settings(files: PolicySet, paths: Paths) -> list[UnmetSetting]:
    """Return the settings that `status` would report as drifted or unenforceable."""
    # Edits that wait for `apply` or `resume` are not in force yet, and are not drift.
    loaded = store.last_loaded(paths)
    holds_edits = loaded.host.get("apply") == "manual" or pause.current(paths)
    in_force = loaded if loaded.generation and (holds_edits or loaded.waiting) else files
    found = []
    rows: list[tuple[str | None, dict[str, Any]]] = []
    rows += [(None, row) for row in status_report.host_settings(in_force, paths)]
    for domain in Inventory.connect().unless_congested().domains(in_force.host):
        has_policy = resolve(in_force, domain.id)
        if not (examined := has_policy and status_report.examine(domain, in_force, paths)):
            continue
        report = examined.report
        if report["unseen"]:
            found.append(
                UnmetSetting(domain.name, "", report["settings"][0]["reason"], is_unknown=True)
            )
        else:
            rows += [(domain.name, row) for row in report["settings"]]
    for name, row in rows:
        if row["state"] in (DRIFTED, UNENFORCEABLE):
            subject = "" if name else f"{row['name']}: "
            description = f"{subject}{row['key']} is {row['state']} ({row['reason']})"
            found.append(UnmetSetting(name, row["key"], description, row["state"] == DRIFTED))
    return found


def matches(files: PolicySet, paths: Paths) -> MatchFacts:
    domains = Inventory.connect().unless_congested().domains(files.host)
    lost = lost_policies.report(domains, files, paths)
    unmatched: list[tuple[str | None, str]] = [
        (None, f"{each['path']}: no domain is {' or '.join(each['patterns'])}")
        for each in status_report.unmatched_files(domains, files)
    ]
    for domain in domains if files.host.get("unmatched") != "ignore" else ():
        policy = resolve(files, domain.id)
        if policy and policy.unmatched_devices([], []):
            with suppress(Error), domain.access():
                found = unmatched_devices(domain.inspect(policy, files.host, paths))
                unmatched += [(domain.name, warning) for warning in found]
    return MatchFacts(tuple((each["domain"], each["message"]) for each in lost), tuple(unmatched))


def uncalibrated(files: PolicySet, paths: Paths) -> frozenset[str]:
    """Return the names of the physical disks that `auto` steers only for want of a model."""
    host = disk_controllers.HostDisks(files.host, paths)
    steered = host.disks_always_steered()
    return frozenset(
        disk.name
        for disk in (disks.physical() if disk_knobs.has_iocost() else ())
        if host.lacks_controller([disk]) and disk not in steered
    )


def queue_settings(files: PolicySet, paths: Paths) -> list[PolicySetting]:
    """Return the schedulers and read-ahead values that the policies set."""
    found = []
    for domain in Inventory.connect().domains(files.host):
        if not (policy := resolve(files, domain.id)):
            continue
        with suppress(Gone), domain.access():
            found += [
                PolicySetting(
                    domain.name, knob.address[0], SETTINGS[knob.kind], str(value).split()[0]
                )
                for knob, value in domain.inspect(policy, files.host, paths).host_targets()
                if knob.kind in SETTINGS
            ]
    return found
