"""Lists and applies the changes that bring one libvirt domain in line with its policy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vm_iopolicy.engine import ledger, manual_changes
from vm_iopolicy.engine.change_text import PlanStep
from vm_iopolicy.engine.qos.qos_targets import Steering
from vm_iopolicy.engine.transaction import Change, log_changes
from vm_iopolicy.hypervisors.base import Partial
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
            earlier = Inspection(domain, partial.earlier, host, paths)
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
            self._update_steering()
            return []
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

    def _update_steering(self) -> None:
        """Let a busy guest join or leave steering, which changes only the ledger.

        A backup can last for hours, and meanwhile the guest would take what the others give up.
        """
        guest, current = self._guest, ledger.Ledger(self._paths)
        wanted = [each for each in self._targets if isinstance(each.knob, Steering)]
        has_joined = any(isinstance(knob, Steering) for knob, _ in current.targets_of(guest.uuid))
        if self._partial or not (wanted or has_joined):
            return
        with ledger.locked(self._paths) as locked:
            # The hooks of a guest that is starting have not finished with its claim.
            if (claim := locked.claims.get(guest.uuid)) and claim.process != guest.process:
                return
            held = locked.targets_of(guest.uuid)
            targets = [each for each in held if not isinstance(each.knob, Steering)] + wanted
            if not locked.plan(guest, targets).changes:
                locked.apply(guest, targets)

    def _is_known_to_be_in_line(self) -> bool:
        if self.changes or not self._guest.process:
            return False
        return not ledger.Ledger(self._paths).plan(self._guest, self._targets).changes
