"""Compares one Xen domain, running or in its configs, with its policy. It changes nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vm_iopolicy.engine import requirement_checks
from vm_iopolicy.engine.change_text import NEXT_START, NOW, PlanStep
from vm_iopolicy.engine.findings import (
    DRIFTED,
    ENFORCED,
    PENDING,
    UNENFORCEABLE,
    Finding,
    ReasonCode,
    in_order,
)
from vm_iopolicy.engine.guest import BlockJob
from vm_iopolicy.engine.ledger import HostPlan, Ledger
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.hypervisors.base import DomainPlan
from vm_iopolicy.hypervisors.xen import BLOCK_SCRIPT, disk_requirements, render_config
from vm_iopolicy.hypervisors.xen.guest_devices import TAP, GuestDevices
from vm_iopolicy.hypervisors.xen.requirements import AT_NEXT_CREATE, Requirements
from vm_iopolicy.hypervisors.xen.start_check import NO_SERVICE, lacks_service
from vm_iopolicy.util.errors import Gone
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.xen.xl.config import Config
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import HostSettings

# These classes rank requests in the scheduler, which needs direct I/O.
RANKING_CLASSES = (("io.class", "realtime"), ("io.class", "idle"))
DIRECT_MODES = [mode for mode, is_direct in disk_requirements.DIRECT.items() if is_direct]


class Inspection:
    def __init__(
        self,
        live: GuestDevices | None,
        configs: list[Config],
        policy: Policy | None,
        host: HostSettings,
        paths: Paths,
    ) -> None:
        self.policy = policy
        self.running = bool(live)
        self.busy: str | None = None
        self.jobs: list[BlockJob] = []
        self.revisions = [render_config.Revision(config, policy) for config in configs]
        if not (live or configs):
            raise Gone("the domain has gone")
        self._machine = live or self.revisions[0].base
        self._requirements = Requirements(self._machine, policy, host, paths, Ledger(paths))
        self.guest = self._requirements.guest

    def check(self) -> None:
        self._requirements.check()

    def warnings(self) -> list[str]:
        found = [*self._requirements.warnings]
        for revision in self.revisions:
            found += revision.warnings
            if revision.obstacle:
                found.append(f"its config stays as it is: {revision.obstacle}")
        if self.running and lacks_service(self._requirements):
            found.append(NO_SERVICE)
        if self._requirements.is_strict and self._runs_no_script():
            found.append(f"nothing can refuse its start: give a disk script={BLOCK_SCRIPT}")
        return list(dict.fromkeys(found))

    def expectations(self) -> list[Finding]:
        return [
            self._with_configs(setting.expectation(), False)
            for setting in self._requirements.settings
        ]

    def findings(self, ledger: Ledger) -> list[Finding]:
        found = []
        for setting in self._requirements.settings:
            finding = requirement_checks.verify(setting, self.guest, ledger)
            needs_threads = self._requirements.is_of_threads(setting)
            if finding.state == ENFORCED and needs_threads and not self.guest.workers:
                finding = finding.with_state(PENDING, "no disk is connected yet")
            if (
                finding.state == ENFORCED
                and setting.key.startswith("network")
                and not setting.targets
            ):
                finding = finding.with_state(PENDING, "its device is not there yet")
            if finding.state == ENFORCED and self._is_emulated(setting):
                why = "QEMU emulates the disk through dom0's cache, until a PV driver takes over"
                finding = finding.with_state(PENDING, why)
            found.append(self._with_configs(finding, True))
        return in_order(found) + self._default_weight_drift(ledger)

    def leftover_settings(self, ledger: Ledger) -> list[Finding]:
        leftovers = requirement_checks.leftovers(self.guest, self.host_targets(), ledger)
        return leftovers + [
            Finding(revision.config.origin, "-", DRIFTED, "our edits are not taken back yet")
            for revision in self.revisions
            if revision.alters() and not revision.shortfalls
        ]

    def host_targets(self) -> list[Target]:
        return self._requirements.targets()

    def plan(self, ledger: Ledger) -> HostPlan:
        return ledger.plan(self.guest, self.host_targets())

    def plan_changes(self, ledger: Ledger) -> DomainPlan:
        on_host = self.plan(ledger).changes
        steps = [step for revision in self.revisions for step in revision.steps()]
        steps += [PlanStep.of(change, NOW if self.running else NEXT_START) for change in on_host]
        return DomainPlan(steps, on_host, [])

    def devices(self) -> tuple[list[str], list[list[str]]]:
        machine = self._machine
        return [disk.name for disk in machine.disks], [nic.names for nic in machine.nics]

    def _with_configs(self, finding: Finding, as_they_are: bool) -> Finding:
        """Correct a finding by the configs: it holds only if the next start has the setting too.

        Without `as_they_are`, the configs count as if our edits had been made.
        """
        if finding.state not in (ENFORCED, PENDING):
            return finding
        for revision in self.revisions:
            # Some obstacles to a backing can be seen only in a config.
            if finding.state == PENDING and (reason := _obstacle_in_config(revision, finding.key)):
                return finding.with_state(UNENFORCEABLE, reason)
            if has := revision.shortfalls.get(finding.key):
                if revision.obstacle:
                    return finding.with_state(UNENFORCEABLE, revision.obstacle.message)
                if as_they_are:
                    why = f"{revision.config.origin} has {has}"
                    return finding.with_state(DRIFTED, why)._replace(found=has)
        if finding.code is ReasonCode.NOT_RUNNING:
            return finding._replace(reason=AT_NEXT_CREATE)
        disk = finding.key.partition(".")[2].partition(".")[0]
        if finding.code is ReasonCode.NEEDS_NEW_BACKEND and not any(
            disk in revision.required for revision in self.revisions
        ):
            has = f"the guest has {self._requirements.current_backends[finding.key]}"
            why = f"{has}, and no xl config names this disk: change it where the disk is defined"
            return finding.with_state(UNENFORCEABLE, why)
        return finding

    def _is_emulated(self, setting: Requirement) -> bool:
        """Whether the setting needs direct I/O of a disk that the guest uses through emulation."""
        return self._machine.is_hvm and any(
            (setting.key, setting.wanted)
            in (*RANKING_CLASSES, *((f"disks.{disk.name}.cache", mode) for mode in DIRECT_MODES))
            for disk in self._machine.disks
            if not (disk.connected or disk.removable or disk.backing == TAP)
        )

    def _default_weight_drift(self, ledger: Ledger) -> list[Finding]:
        """Return a finding if a guest without a weight is not in the cgroup that gives it 100."""
        if self.policy and self.policy.is_weighted:
            return []
        setting = Requirement("io.weight", "100", self._requirements.placed())
        finding = requirement_checks.verify(setting, self.guest, ledger)
        return [finding] if finding.state == DRIFTED else []

    def _runs_no_script(self) -> bool:
        return any(
            not config.nics
            and not any(BLOCK_SCRIPT in (disk.script or "") for disk in config.disks)
            for config in (revision.config for revision in self.revisions)
        )


def _obstacle_in_config(revision: render_config.Revision, key: str) -> str | None:
    for disk, required in revision.required.items():
        for requirement in required:
            if requirement.state == UNENFORCEABLE and key == f"disks.{disk}.{requirement.key}":
                return requirement.reason
    return None
