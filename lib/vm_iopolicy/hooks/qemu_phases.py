"""What the qemu hook does for a domain that has, or had, a policy. It never calls libvirt."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING

from vm_iopolicy.actions.start_record import Admission
from vm_iopolicy.engine import ledger, manual_changes, requirements
from vm_iopolicy.engine.findings import DRIFTED, PENDING, refuse_unless_met, unmet
from vm_iopolicy.engine.guest import Guest, PageRequirement
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.settings import disk_controllers
from vm_iopolicy.engine.transaction import log_changes
from vm_iopolicy.hooks.guard import Guard, binding, report_failure
from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.settings import limits, manual_limits, native_aio
from vm_iopolicy.hypervisors.libvirt.xml import originals, render
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.state import domain_state, pause
from vm_iopolicy.util.errors import Error, Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.store import PolicySet

REMEDY = "vm-iopolicy apply updates a definition, and render a transient domain's XML"


def release(paths: Paths, name: str, uuid: str) -> None:
    with ledger.locked(paths) as book:
        changes = book.release(uuid)
    log_changes(name, changes)


def host_settings(
    definition: Definition, guest: Guest, policy: Policy | None, host: disk_controllers.Host
) -> list[disk_controllers.Requirement]:
    if not policy:
        return []
    by_kernel = not limits.holds_total(definition, policy)
    return requirements.assess(guest, policy, host, hold_total=by_kernel)


class Call:
    def __init__(
        self, paths: Paths, policies: PolicySet, name: str, uuid: str, phase: str, guard: Guard
    ) -> None:
        self.paths = paths
        self.policies = policies
        self.name = name
        self.uuid = uuid
        self.phase = phase
        self.guard = guard
        self.policy: Policy | None = None
        self._is_whole = True
        self.paused = pause.current(paths) is not None
        self._may_refuse = not self.paused

    def run(self, xml: bytes) -> int:
        try:
            admission = Admission(self.paths, self.policies, self.name, self.uuid)
            if self.phase == "started":
                self._may_refuse &= admission.was_strict()
            self._resolve()
            if self.phase == "prepare":
                admission.record(self._strict)
            definition = Definition(xml)
            if self.phase == "prepare":
                self._prepare(definition)
            elif self.phase == "started":
                self._started(definition)
            else:
                self._rewrite(definition)
        except Exception as error:
            self._report(error)
            return int(self.guard.raised)
        return 0

    def _resolve(self) -> None:
        reverted = domain_state.is_reverted(self.paths, self.uuid)
        try:
            self.policy = self.guard.resolve(
                lambda: self.policies.resolve(self.name, self.uuid, reverted),
                # At `started` the guest is already running, and a failure would kill it.
                self.phase != "started",
                not self._may_refuse,
            )
        except Refused as error:
            # It is going to start. A rewrite would take the broken files' settings out of its XML.
            if not (self.paused and self.phase in ("prepare", "started")):
                raise
            self._report(error)
            self.policy, self._is_whole = (
                self.policies.resolve_best_effort(self.name, self.uuid),
                False,
            )

    @property
    def _strict(self) -> bool:
        return bool(self.policy and self.policy.settings.get("strict") and self._may_refuse)

    def _revise(self, definition: Definition, use: str) -> render.Revision:
        return manual_limits.revise(definition, self.policy, self.policies.host, use)

    def _rewrite(self, definition: Definition) -> None:
        """No side effects here: if libvirt gives up after this phase, no `release` follows."""
        revision = self._revise(definition, render.ARRIVING)
        revision.check()
        if revision.alters(definition):
            revision.write_to(definition)
            sys.stdout.buffer.write(definition.xml().encode())
            sys.stdout.buffer.flush()

    def _prepare(self, definition: Definition) -> None:
        native_aio.make_room(definition)
        guest = guest_description.guest_of(definition, running=False)
        named = self.policy and self.policy.settings.get("hugepages")
        ours = named or "hugepages" in originals.read(definition)
        demands = guest_description.page_requirements(definition) if ours else []
        try:
            settings = self._assess(definition, guest)
            if self.policy:
                revision = self._revise(definition, render.STORED)
                revision.check()
                self._insist(definition, revision, settings)
            self._settle(guest, settings, demands)
        except Exception as error:
            if self.guard.raised or not demands:
                raise
            # The definition already asks for hugepages, so without them there is no start at all.
            try:
                self._settle(guest, [], demands)
            except Error as second:
                if str(second) != str(error):
                    self._report(error)
                self.guard.raise_if(not self.paused)
                raise
            raise

    def _started(self, definition: Definition) -> None:
        guest = guest_description.guest_of(definition, running=True)
        if not guest.process:
            raise Error(f"cannot find QEMU's process in {guest.pid_file}")
        settings = self._assess(definition, guest)
        if self._strict:
            # What is pending depends on the definition, which `prepare` has judged.
            expected = [setting.expectation() for setting in settings if setting.state != PENDING]
            refuse_unless_met(expected, REMEDY)
        self._settle(guest, settings, [])
        # Under `strict` an error here would kill a guest that has all of its policy.
        if self._is_whole:
            with contextlib.suppress(OSError):
                domain_state.clear_incident(self.paths, self.uuid)

    def _assess(self, definition: Definition, guest: Guest) -> list[disk_controllers.Requirement]:
        host = disk_controllers.Host(self.policies.host if self.policy else {}, self.paths)
        return host_settings(definition, guest, self.policy, host)

    def _insist(
        self,
        definition: Definition,
        revision: render.Revision,
        settings: list[disk_controllers.Requirement],
    ) -> None:
        findings = [setting.expectation() for setting in settings]
        for setting in revision.wishes.settings:
            found = {slot: definition.get(slot) for slot in setting.slots}
            if setting.follows_size and all(found.values()):
                continue
            finding = render.verify(setting, found, running=True)
            if finding.state in (PENDING, DRIFTED):
                why = f"the definition has {finding.found}, not {finding.wanted}"
                finding = finding._replace(state=PENDING, reason=why)
            findings.append(finding)
        if self._strict:
            refuse_unless_met(binding(findings, self.policy, self.paths, self.name), REMEDY)
        for finding in unmet(findings):
            log.emit(finding.state, finding.describe(), log.WARNING, self.name)

    def _settle(
        self,
        guest: Guest,
        settings: list[disk_controllers.Requirement],
        demands: list[PageRequirement],
    ) -> None:
        wants = requirements.targets_of(settings)
        if wants or demands or self._has_unfinished_business():
            with ledger.locked(self.paths) as book:
                if self.paused:
                    wants = manual_changes.keep(book, wants)
                elif not guest.running:
                    qos_targets.refuse_overbooking(book.holdings, wants)
                changes = book.apply(guest, wants, demands)
            log_changes(self.name, changes)

    def _has_unfinished_business(self) -> bool:
        try:
            book = ledger.Ledger(self.paths)
        except Refused as error:
            # No reason to stop a guest that asks nothing of the host.
            log.emit("failed", error.message, log.ERROR, self.name)
            return False
        return self.uuid in book.claims or book.is_open()

    def _report(self, error: Exception) -> None:
        report_failure(self.paths, self.name, self.uuid, self.phase, error, self.guard.raised)
