"""Builds the report on the state of every setting, for `status`, `metrics` and `doctor`."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from vm_iopolicy.actions import lost_policies
from vm_iopolicy.actions.warnings import all_warnings, unmatched_devices
from vm_iopolicy.engine import host_wide
from vm_iopolicy.engine.findings import DRIFTED, ENFORCED, PENDING, UNENFORCEABLE, Finding
from vm_iopolicy.engine.guest import GuestDisk
from vm_iopolicy.engine.ledger import Ledger, steered_ids
from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.engine.settings.disk_controllers import HostDisks
from vm_iopolicy.engine.settings.guest_images import images_of
from vm_iopolicy.host import hung_storage
from vm_iopolicy.migration import journal, worker_unit
from vm_iopolicy.monitor import datastore_report, held_back, physical_disk_report
from vm_iopolicy.policy import store
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.policy.runtime import patterns
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.policy.runtime.problems import Problem
from vm_iopolicy.state import disk_full_fallback, domain_files, pause
from vm_iopolicy.util import times
from vm_iopolicy.util.errors import Busy, Error, Gone, Refused, Unreachable, cause
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain, Inspection
    from vm_iopolicy.hypervisors.inventory import Inventory


RECENT_SECONDS = 3600


class Examined(NamedTuple):
    report: dict[str, Any]
    # Empty unless the domain runs, is managed and could be examined.
    disks_in_use: Sequence[GuestDisk]


def report(
    inventory: Inventory, paths: Paths, names: list[str], with_datastores: bool = True
) -> dict[str, Any]:
    """Return the report of `status --json`. Without `names` it covers every domain and the host.

    Measuring the datastores takes time, so a caller that does not show them can leave them out.
    """
    policies = store.load(paths)
    domains = inventory.select(inventory.domains(policies.host), names)
    examined = [each for domain in domains if (each := examine(domain, policies, paths))]
    reports = [each.report for each in examined]
    chosen = {domain.key for domain in domains}
    incidents = [
        each
        for each in domain_files.incidents(paths)
        if domain_files.key_of(each) in chosen
        or (not names and _outlasts_its_domain(each, policies))
    ]
    of_host = [] if names else host_settings(policies, paths)
    return {
        **interventions(paths, [domain.name for domain in domains] if names else None),
        "service_running": governor_status.is_governed(),
        "governor_trouble": governor_status.trouble(),
        "domains": [each for each in reports if each["managed"]],
        "host": of_host,
        "disks": physical_disk_report.governed_disks(),
        "datastores": _datastores(examined, policies, paths, bool(names))
        if with_datastores
        else [],
        "unmanaged": [each["name"] for each in reports if not each["managed"]],
        "refused": [each for each in incidents if each["refused"]],
        "failures": [each for each in incidents if not each["refused"]],
        "problems": [
            {"path": each.path, "message": str(each), "last_valid_in_use": each.last_valid_in_use}
            for each in [*policies.problems, *_unreadable_overrides(paths), *_host_faults(paths)]
        ],
        "migrations": list(_migrations(paths, names)),
        "lost_policies": lost_policies.report(domains, policies, paths),
        "unmatched_files": [] if names else unmatched_files(domains, policies),
        "waiting": policies.waiting,
        "leftovers": [knob.describe() for knob in Ledger(paths).leftovers()],
        "warnings": [] if names else inventory.warnings(policies),
    }


def _outlasts_its_domain(incident: dict[str, Any], policies: store.PolicySet) -> bool:
    """A transient guest that was refused does not exist, but will be tried again.

    Its own file shows that. If only a glob or a tag can match it, it may also have been deleted.
    """
    if incident["phase"] == domain_files.START:
        return False
    domain = DomainId(incident["domain"], incident["uuid"])
    ranks = policies.matching(domain).values()
    if (not ranks and policies.has_files(domain)) or any(rank[0] > patterns.GLOB for rank in ranks):
        return True
    is_recent = incident["time"] > times.timestamp(time.time() - RECENT_SECONDS)
    return is_recent and bool(ranks or policies.compiled["tags"])


def interventions(paths: Paths, names: list[str] | None = None) -> dict[str, Any]:
    """Return the pause, the active overrides, and those that have ended but are still in effect."""
    paused = pause.current(paths)
    in_force, unlifted = [], []
    for name, overrides in records.read_all(paths)[0].items():
        if names is None or name in names:
            in_force += records.report(name, records.in_force(overrides))
            unlifted += records.report(name, [each for each in overrides if each.has_ended()])
    groups = records.read_all(paths, records.GROUPS)[0]
    return {
        "paused": paused and paused.report(),
        "overrides": in_force,
        "unlifted": unlifted,
        "group_overrides": [
            row
            for group, overrides in groups.items()
            for row in records.report(group, records.in_force(overrides), "group")
        ],
    }


def settings(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the settings of the domains and of the host. `name` says whose each setting is."""
    rows = [{"name": d["name"], **each} for d in report["domains"] for each in d["settings"]]
    return [*rows, *report["host"]]


def examine(domain: Domain, policies: store.PolicySet, paths: Paths) -> Examined | None:
    """Return one domain's part of the report, or None if the domain no longer exists."""
    reverted = domain_files.is_reverted(paths, domain.key)
    findings: list[Finding] = []
    warnings, unmatched = [], []
    disks: Sequence[GuestDisk] = ()
    tags: Sequence[str] = ()
    running = unseen = False
    try:
        with domain.access():
            running = domain.is_running()
            tags = domain.id.tags() if policies.compiled["tags"] else ()
            only_overrides = reverted and records.in_force(records.read(paths, domain.name))
            policy = policies.resolve(domain.id, bool(only_overrides))
            if policy or not domain.is_untouched(paths):
                inspection = domain.inspect(policy, policies.host, paths)
                warnings, unmatched = all_warnings(inspection), unmatched_devices(inspection)
                inspection.check()
                ledger = Ledger(paths)
                findings = inspection.findings(ledger) + inspection.leftover_settings(ledger)
                findings = [_during_job(each, inspection) for each in findings]
                disks = inspection.guest.disks if running else ()
                if inspection.busy:
                    warnings.append(f"changes wait while the domain {inspection.busy}")
    except Gone:
        return None
    except (Error, OSError) as error:
        policy = None
        unseen = isinstance(error, Unreachable | Busy) or not isinstance(error, Refused)
        findings = [Finding("policy", "-", UNENFORCEABLE, cause(error))]
    if reverted and policy and policy.has_overrides:
        warnings.append("its files are reverted until the next apply")
    elif reverted:
        why = "reverted until the next apply"
        findings = [
            each._replace(state=PENDING, reason=why) if each.state in (DRIFTED, PENDING) else each
            for each in findings
        ]
    found = {
        "name": domain.name,
        "uuid": domain.uuid,
        "tags": list(tags),
        "running": running,
        "managed": bool(policy or findings),
        "reverted": reverted,
        "unseen": unseen,
        "settings": [finding.as_json() for finding in findings],
        "warnings": warnings,
        "unmatched": [] if policies.host.get("unmatched") == "ignore" else unmatched,
    }
    return Examined(found, disks)


def _during_job(finding: Finding, inspection: Inspection) -> Finding:
    """The kernel sees a job's requests as the guest's own, in its minimum and its group's limit."""
    if not (inspection.jobs and finding.state == ENFORCED):
        return finding
    counted = f"the host counts the requests of its {inspection.jobs[0].kind} as the guest's"
    seen = held_back.read().get(inspection.guest.name)
    if finding.key == "io.minimum" and seen and seen["missed_with"] is not None:
        why = f"unmet: the guest got {seen['missed_with']:.0f} IOPS; {counted}"
        return finding.with_state(UNENFORCEABLE, why)
    if finding.key in ("io.minimum", "group.limit"):
        return finding.with_state(ENFORCED, "; ".join(filter(None, [finding.reason, counted])))
    return finding


def unmatched_files(domains: list[Domain], policies: store.PolicySet) -> list[dict[str, Any]]:
    """Return the files that match no domain, each with the patterns of its `match`."""
    if policies.host.get("unmatched") == "ignore":
        return []
    unused: dict[str, list[str]] = {}
    # A domain whose tags cannot be read is reported by itself, and might match any file.
    with suppress(Refused):
        for path, pattern in policies.unmatched([domain.id for domain in domains]):
            unused.setdefault(path, []).append(pattern)
    return [
        {"path": path, "patterns": found}
        for path, found in unused.items()
        if len(found) == len(policies.file(path)["patterns"])
    ]


def _datastores(
    examined: list[Examined], policies: store.PolicySet, paths: Paths, has_names: bool
) -> list[dict[str, Any]]:
    try:
        host = HostDisks(policies.host, paths, steered_ids(paths))
        disks = (disk for each in examined for disk in each.disks_in_use if not _is_hung(disk))
        used = [*host.datastores.of_disks(disks)]
        used += [] if has_names else filter(host.is_steered, host.named_datastores)
        names = [each.report["name"] for each in examined] if has_names else []
        return datastore_report.rows(used, host, Ledger(paths), names)
    except (Error, OSError):
        # The settings of the host and of its guests meet the same fault, and report it.
        return []


def _is_hung(disk: GuestDisk) -> bool:
    """Finding a datastore reads the identity of its disks, and a hung disk is left alone."""
    beneath = (each for image in images_of([disk]) if image.storage for each in image.storage.disks)
    return any(hung_storage.is_hung(each.number) for each in beneath)


def _unreadable_overrides(paths: Paths) -> list[Problem]:
    cause = "these overrides cannot be read, and are ignored"
    hint = "install the release that wrote the file, or remove it"
    return [
        Problem.of_file(path, cause, hint)
        for folder in (records.FOLDER, records.GROUPS)
        for path in records.read_all(paths, folder)[1]
    ]


def _host_faults(paths: Paths) -> list[Problem]:
    # A mount point is absolute already, and stays as it is.
    hung = [os.path.join("/dev", name) for name in hung_storage.hung()]
    found = [Problem.of_file(path, "does not answer") for path in hung]
    if full := disk_full_fallback.full_filesystem_message(paths):
        found.append(Problem.of_file(paths.state, full))
    return found


def host_settings(policies: store.PolicySet, paths: Paths) -> list[dict[str, Any]]:
    """Return the settings of the physical disks and of the groups' host jobs."""
    try:
        found = host_wide.findings(policies, paths)
    except (Error, OSError) as error:
        found = [("host.yaml", Finding("policy", "-", UNENFORCEABLE, cause(error)))]
    return [{"name": name, **finding.as_json()} for name, finding in found]


def _migrations(paths: Paths, names: list[str]) -> Iterator[dict[str, Any]]:
    for each in journal.everything(paths):
        if not names or each.name in names:
            is_running = worker_unit.running(each.name) is not None
            progress = f"is being migrated to {each.peer}, at the step {each.step}"
            yield {
                "domain": each.name,
                "role": each.role,
                "peer": each.peer,
                "running": is_running,
                "message": progress if is_running else each.describe(),
            }
