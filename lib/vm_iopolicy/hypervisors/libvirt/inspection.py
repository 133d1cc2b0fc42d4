"""Compares one libvirt domain with its policy, and lists the changes that it needs.

A domain has up to two definitions: the live one of the running guest, and the stored one for its
next start. Each gets a revision of its own. Nothing here changes the domain.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from vm_iopolicy.engine import requirement_checks, requirements
from vm_iopolicy.engine.change_text import NEXT_START, NOW, PlanStep
from vm_iopolicy.engine.findings import DRIFTED, ENFORCED, PENDING, Finding, in_order
from vm_iopolicy.engine.guest import BlockJob, GuestDisk
from vm_iopolicy.engine.ledger import Ledger, steered_ids
from vm_iopolicy.engine.settings import disk_controllers
from vm_iopolicy.engine.transaction import Change
from vm_iopolicy.host import cpus
from vm_iopolicy.hypervisors.base import DomainPlan
from vm_iopolicy.hypervisors.libvirt import (
    block_jobs,
    definition_trial,
    guest_description,
    knobs,
    transient_findings,
)
from vm_iopolicy.hypervisors.libvirt.connection import DomainHandle
from vm_iopolicy.hypervisors.libvirt.host_requirements import requirements_on_host
from vm_iopolicy.hypervisors.libvirt.settings import native_aio, render, slot_text, verification
from vm_iopolicy.hypervisors.libvirt.settings.iothreads import main_loop_cpus
from vm_iopolicy.hypervisors.libvirt.settings.render import Revision
from vm_iopolicy.hypervisors.libvirt.xml import guest_memory, originals
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, members, split
from vm_iopolicy.hypervisors.libvirt.xml.originals import SlotOriginal
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute
from vm_iopolicy.util import cpulist
from vm_iopolicy.util.errors import Error, Gone
from vm_iopolicy.util.knob import Target, Value
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import HostSettings

RATES = ("iotune", "inbound", "outbound")


class Inspection:
    def __init__(
        self,
        domain: DomainHandle,
        policy: Policy | None,
        host: HostSettings,
        paths: Paths,
        with_jobs: bool = True,
    ) -> None:
        self.domain = domain
        self.policy = policy
        domain.refuse_if_stalled()
        self.busy = domain.why_unchangeable()
        stored_xml, live_xml = domain.stored_xml(), domain.live_xml()
        self.stored = Definition(stored_xml) if stored_xml else None
        self.live = Definition(live_xml) if live_xml else None
        definition = self.live or self.stored
        if not definition:
            raise Gone(f"{domain.name} has gone")
        self.definition = definition
        self.running = bool(self.live)
        self.guest = guest_description.guest_of(definition, running=bool(self.live))
        self.jobs: list[BlockJob] = []
        if self.live and not self.busy:
            if not self.guest.process:
                self.busy = "is starting or stopping"
            elif with_jobs and block_jobs.may_have_any(domain.name):
                self.jobs = block_jobs.of(domain, self.live.disks)
                self.live.has_jobs = bool(self.jobs)
        self._job_limit = policy.settings.get("jobs", {}).get("bandwidth") if policy else None
        self._job_bandwidths = block_jobs.bandwidths(domain, self.jobs, self._job_limit)
        # Defining the domain could undo the change that a job makes as it ends, and lose its data.
        self.defers_stored = any(map(block_jobs.may_edit_definition, self.jobs)) or (
            next(definition.root.iter("mirror"), None) is not None
        )
        if self.live and policy and not self.busy:
            self._ask_for_sizes(policy)
        self._rejected: dict[str, str] = {}
        self.next_start = self.stored and self._stored_revision(self.stored, host, paths)
        self.now = self.live and self._without_unpinning(
            self.live, render.revise(self.live, policy, host, render.RUNNING, self._rejected)
        )
        self.revisions = [revision for revision in (self.now, self.next_start) if revision]
        self.guest = self.guest._replace(disks=list(map(self._with_next_cache, self.guest.disks)))
        self.host = disk_controllers.HostDisks(host, paths, steered_ids(paths, self.guest.uuid))
        self.host_requirements = requirements_on_host(definition, self.guest, policy, self.host)

    def check(self) -> None:
        for revision in self.revisions:
            revision.check()

    def warnings(self) -> list[str]:
        return list(
            dict.fromkeys(
                warning for revision in self.revisions for warning in revision.required.warnings
            )
        )

    def expectations(self) -> list[Finding]:
        in_xml = self.revisions[0].required.settings
        on_host = [setting.expectation() for setting in self.host_requirements]
        return on_host + [Finding(s.key, s.wanted, s.state, s.reason) for s in in_xml]

    def keep_only_differences(self, earlier: Inspection, repaired: frozenset[str]) -> None:
        """Leave out the slots for which an earlier policy has the same value, except `repaired`."""
        if self.live and self.now and earlier.now:
            self.now = _without_unchanged_slots(self.live, self.now, earlier.now, repaired)
        if self.stored and self.next_start and earlier.next_start:
            self.next_start = _without_unchanged_slots(
                self.stored, self.next_start, earlier.next_start, repaired
            )
        self.revisions = [revision for revision in (self.now, self.next_start) if revision]

    def live_changes(self) -> list[Change]:
        if not (self.live and self.now):
            return []
        run = knobs.run_of(self.guest)
        changes = []
        before, after = map(knobs.as_value, (originals.stored(self.live), self.now.originals))
        if before != after:
            changes.append(Change(knobs.Metadata(self.domain, run, "metadata"), before, after))
        wanted = self.now.required.slots()
        for slot, target in self.now.targets.items():
            knob = knobs.for_slot(self.domain, run, slot)
            asked = self.live.get(slot)
            if knob.matches(asked, target) and slot not in wanted:
                continue
            found = self._live_value(slot)
            if not (knob.matches(asked, target) and knob.matches(found, target)):
                changes.append(Change(knob, found, target))
        for job in self.jobs:
            if (target := self._job_bandwidths.get(job.disk, job.bandwidth)) != job.bandwidth:
                knob = knobs.JobBandwidth(self.domain, run, f"disk/{job.disk}/job")
                changes.append(Change(knob, job.bandwidth, target))
        return changes

    def stored_changes(self) -> list[Change]:
        if self.defers_stored:
            return []
        if not (self.stored and self.next_start and self.next_start.alters(self.stored)):
            return []
        slots = self.next_start.changes(self.stored)
        knob = knobs.Stored(self.domain, *slots)
        after = {"slots": slots, "originals": knobs.as_value(self.next_start.originals)}
        return [Change(knob, knob.value_in(self.stored), after)]

    def findings(self, ledger: Ledger) -> list[Finding]:
        found = {finding.key: finding for finding in self._stored_findings()}
        if self.now:
            on_restart, found = found, {}
            for setting in self.now.required.settings:
                values = {
                    slot: self._comparable_value(slot, value)
                    for slot, value in setting.slots.items()
                }
                finding = verification.verify(setting, values, running=True)
                later = on_restart.get(setting.key)
                if later and later.state == DRIFTED and finding.state in (ENFORCED, PENDING):
                    finding = later._replace(found=finding.found)
                found[setting.key] = finding
        # A guest without a policy may be steered, but has no setting to report.
        reported = self.host_requirements if self.policy else []
        on_host = [requirement_checks.verify(setting, self.guest, ledger) for setting in reported]
        if limit := self._job_limit:
            on_host.append(block_jobs.finding(limit, self.jobs, self._job_bandwidths, self.running))
        findings = in_order([*on_host, *found.values()])
        if self.live:
            findings = native_aio.check_in_use(self.live.name, findings)
        return findings if self.stored else list(map(transient_findings.corrected, findings))

    def leftover_settings(self, ledger: Ledger) -> list[Finding]:
        found = {}
        for definition, revision in ((self.live, self.now), (self.stored, self.next_start)):
            if not (definition and revision) or (self.defers_stored and definition is self.stored):
                continue
            for slot in sorted(
                originals.read(definition).keys() - revision.required.slots().keys()
            ):
                shown = slot_text.format_whole_slot(slot, definition.get(slot))
                if slot in revision.changes(definition):
                    found[slot] = Finding(slot, "-", DRIFTED, f"{shown} is not removed yet", shown)
                elif definition is self.live and not render.is_live(slot):
                    found[slot] = Finding(
                        slot, "-", PENDING, f"{shown} stays until it stops", shown
                    )
        return [
            *found.values(),
            *requirement_checks.leftovers(self.guest, self.host_targets(), ledger),
        ]

    def plan_changes(self, ledger: Ledger) -> DomainPlan:
        steps = steps_of(self.live_changes() + self.stored_changes())
        on_host = ledger.plan(self.guest, self.host_targets()).changes
        warnings = []
        if not self.live and self.policy:
            definition = self.definition.copy()
            for revision in self.revisions:
                revision.write_to(definition)
            on_host += native_aio.room_needed(definition)
            try:
                if self.policy.settings.get("hugepages"):
                    pages = guest_memory.page_requirements(definition)
                    on_host += ledger.plan(self.guest, [], pages).changes
            except Error as error:
                warnings.append(f"a start now would be refused: {error.message}")
        steps += steps_of(on_host, NOW if self.live else NEXT_START)
        return DomainPlan(steps, on_host, warnings)

    def host_targets(self) -> list[Target]:
        return requirements.targets_of(self.host_requirements)

    def devices(self) -> tuple[list[str], list[list[str]]]:
        nics = [guest_description.nic_names(*nic) for nic in self.definition.nics.items()]
        return list(self.definition.disks), nics

    def _ask_for_sizes(self, policy: Policy) -> None:
        """Only QEMU knows the size of a network disk. It is asked only if a limit needs that."""
        io_limit, sizes = policy.settings.get("io", {}).get("limit", {}), self.definition.sizes
        for disk in (each for each in self.guest.disks if each.is_remote):
            if "per_gib" in io_limit | policy.disk(disk.name, disk.removable).get("limit", {}):
                sizes[disk.name] = self.domain.disk_size(disk.name)
        if sizes:
            self.guest = self.guest._replace(disks=guest_description.disks_of(self.definition))
            if self.stored:
                self.stored.sizes = sizes

    def _stored_revision(self, stored: Definition, host: HostSettings, paths: Paths) -> Revision:
        """Return the revision for the next start, without the settings that libvirt rejects."""

        def revise(rejected: dict[str, str]) -> Revision:
            return render.revise(stored, self.policy, host, render.STORED, rejected)

        revision = revise({})
        if revision.changes(stored):
            self._rejected = definition_trial.rejections(self.domain, stored, revision, revise)
        return revise(self._rejected) if self._rejected else revision

    def _with_next_cache(self, disk: GuestDisk) -> GuestDisk:
        targets = self.next_start.targets if self.next_start else {}
        is_direct = targets.get(f"disk/{disk.name}/cache") in guest_description.DIRECT
        return disk._replace(direct_at_next_start=is_direct)

    def _stored_findings(self) -> list[Finding]:
        stored = self.stored
        if self.defers_stored or not (stored and self.next_start):
            return []
        return [
            verification.verify(
                setting, {slot: stored.get(slot) for slot in setting.slots}, running=False
            )
            for setting in self.next_start.required.settings
        ]

    def _live_value(self, slot: str) -> Value:
        """Return the value that QEMU or the kernel has. A busy guest is not asked."""
        if self.busy:
            return self.definition.get(slot)
        return knobs.for_slot(self.domain, "", slot).read_in(self.definition)

    def _comparable_value(self, slot: str, wanted: Value) -> Value:
        """Return what the running guest has in a slot, or `wanted` if the two are equivalent."""
        if not (self.now and slot in self.now.targets):
            return self.definition.get(slot)
        found = self._live_value(slot)
        return wanted if knobs.for_slot(self.domain, "", slot).matches(found, wanted) else found

    def _without_unpinning(self, live: Definition, revision: Revision) -> Revision:
        """Replace each removal of a pin, because a running thread cannot be unpinned.

        The thread is pinned to all the CPUs that it had. That pin stays on record as ours, so that
        it is dropped when the guest migrates to a host with fewer CPUs.
        """
        for slot, target in list(revision.targets.items()):
            if split(slot)[2] == "pin" and target is None:
                default = members(attribute(live.root, "vcpu", "cpuset"))
                if int(split(slot)[1]) not in render.own_iothreads(live):
                    default = main_loop_cpus(live) or default
                everywhere = cpulist.to_text(default or cpus.open_to(self.guest.scope))
                revision.targets[slot] = everywhere
                revision.originals[slot] = SlotOriginal(None, everywhere)
        return revision


def _without_unchanged_slots(
    definition: Definition, revision: Revision, earlier: Revision, repaired: frozenset[str]
) -> Revision:
    needed = {
        slot
        for setting in revision.required.settings
        if setting.key in repaired
        for slot in setting.slots
    }
    unchanged = {
        slot
        for slot, target in earlier.targets.items()
        if slot in revision.targets and revision.targets[slot] == target and slot not in needed
    }
    required = copy.copy(revision.required)
    # Slots other than rates depend on one another: with only some, the guest might not start.
    if all(split(slot)[2] in RATES for slot in revision.changes(definition).keys() - unchanged):
        required.refusals = [
            refusal for refusal in required.refusals if refusal not in earlier.required.refusals
        ]
    else:
        unchanged = {slot for slot in unchanged if split(slot)[2] in RATES}
    targets = {slot: value for slot, value in revision.targets.items() if slot not in unchanged}
    entries = {slot: entry for slot, entry in revision.originals.items() if slot not in unchanged}
    entries |= {
        slot: entry for slot, entry in originals.read(definition).items() if slot in unchanged
    }
    return Revision(required, targets, entries)


def steps_of(changes: list[Change], when: str = NOW) -> list[PlanStep]:
    steps = []
    for change in changes:
        knob, before, after, _ = change
        if isinstance(knob, knobs.Stored):
            for slot, value in after["slots"].items():
                old, new = (
                    slot_text.format_whole_slot(slot, v) for v in (before["slots"][slot], value)
                )
                steps.append(PlanStep(NEXT_START, slot, old, new))
        elif not isinstance(knob, knobs.Metadata):
            steps.append(PlanStep.of(change, when))
    return steps
