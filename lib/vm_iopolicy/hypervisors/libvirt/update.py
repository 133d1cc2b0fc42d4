"""Lists and applies the changes that bring one libvirt domain in line with its policy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vm_iopolicy.engine import ledger, manual_changes
from vm_iopolicy.engine.change_text import PlanStep
from vm_iopolicy.engine.transaction import Change, log_changes
from vm_iopolicy.hypervisors.base import Partial
from vm_iopolicy.hypervisors.libvirt import block_jobs, steering_membership
from vm_iopolicy.hypervisors.libvirt.connection import DomainHandle
from vm_iopolicy.hypervisors.libvirt.inspection import Inspection, steps_of
from vm_iopolicy.util.errors import Busy
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import HostSettings


class QemuUpdate:
    def __init__(
        self,
        domain: DomainHandle,
        policy: Policy | None,
        host: HostSettings,
        paths: Paths,
        partial: Partial | None,
    ) -> None:
        self._paths = paths
        self._partial = partial
        self._inspected_at = ledger.now()
        self.inspection = inspection = Inspection(domain, policy, host, paths)
        if partial:
            # A job may have begun since, and QEMU must then take over the kernel's limit.
            earlier = Inspection(domain, partial.earlier, host, paths, with_jobs=False)
            inspection.keep_only_differences(earlier, partial.repaired)
        inspection.check()
        self._guest, self._targets = inspection.guest, inspection.host_targets()
        live = inspection.live_changes()
        stored = [] if partial and partial.live_only else inspection.stored_changes()
        self.changes = live + stored
        self.edits_definition = bool(stored)
        if inspection.busy and not self._is_known_to_be_in_line():
            raise Busy(f"the domain {inspection.busy}", "the service catches up when that is over")

    def steps(self) -> list[PlanStep]:
        return steps_of(self.changes)

    def apply_on_host(self) -> list[Change]:
        if self.inspection.busy:
            if not self._partial:
                steering_membership.update(self._guest, self._targets, self._paths)
            return []
        if not self.inspection.jobs:
            block_jobs.forget(self.inspection.domain)
        with ledger.locked(self._paths) as locked:
            if not self._guest.process:
                changes = locked.release(self._guest.uuid, self._inspected_at)
            elif self._partial:
                requirements, repaired = self.inspection.host_requirements, self._partial.repaired
                targets = manual_changes.keep(locked, self._targets, requirements, repaired)
                changes = locked.apply(self._guest, targets)
            else:
                changes = locked.apply(self._guest, self._targets)
        log_changes(self._guest.name, changes)
        return changes

    def has_guest_stopped(self) -> bool:
        return bool(self._guest.process and not self._guest.process.alive())

    def _is_known_to_be_in_line(self) -> bool:
        if self.changes or not self._guest.process:
            return False
        return not ledger.Ledger(self._paths).plan(self._guest, self._targets).changes
