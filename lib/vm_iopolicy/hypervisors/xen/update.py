"""Lists and applies the changes that bring one Xen domain in line with its policy."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from vm_iopolicy.engine.change_text import PlanStep
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.transaction import Change
from vm_iopolicy.hypervisors.base import Partial
from vm_iopolicy.hypervisors.xen import config_knob, enforce, render_config
from vm_iopolicy.hypervisors.xen.dom0 import xenstore
from vm_iopolicy.hypervisors.xen.dom0.identity import Identity
from vm_iopolicy.hypervisors.xen.inspection import Inspection
from vm_iopolicy.util.errors import NeedsAdministrator
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.setting_types import HostSettings


class XenUpdate:
    def __init__(
        self,
        inspection: Inspection,
        instances: list[Identity],
        host: HostSettings,
        paths: Paths,
        partial: Partial | None,
    ) -> None:
        self.inspection = inspection
        self._instances = instances
        self._host = host
        self._paths = paths
        self._partial = partial
        # An override must be added and removed even if a file asks for something impossible.
        if not partial:
            inspection.check()
        obstacles = [revision.obstacle for revision in inspection.revisions if revision.obstacle]
        if obstacles and not inspection.policy:
            # The config cannot be restored, but the running guest still loses our settings.
            self._apply_to_instances()
            raise NeedsAdministrator(f"our edits stay: {obstacles[0].message}", obstacles[0].hint)
        self._edits = [
            revision
            for revision in inspection.revisions
            if revision.alters() and _is_included(revision, partial)
        ]
        self.changes = [
            Change(config_knob.ConfigFile(edit.config), edit.config.text, edit.text)
            for edit in self._edits
        ]
        self.edits_definition = bool(self._edits)

    def steps(self) -> list[PlanStep]:
        return [step for edit in self._edits for step in edit.steps()]

    def apply_on_host(self) -> list[Change]:
        return self._apply_to_instances() if self._prepare_host_changes() else []

    def has_guest_stopped(self) -> bool:
        """Return False: `enforce.apply` releases a domain that has gone, and does not fail."""
        return False

    def _prepare_host_changes(self) -> bool:
        """Do the slow preparations without the ledger's lock. Return whether there is work."""
        if not self._instances:
            return False
        ledger = Ledger(self._paths)
        plan = self.inspection.plan(ledger)
        for change in plan.changes:
            with suppress(OSError):
                change.knob.prepare()
        return len(self._instances) > 1 or not ledger.changes_nothing(plan) or ledger.is_open()

    def _apply_to_instances(self) -> list[Change]:
        policy = self.inspection.policy
        repaired = self._partial.repaired if self._partial else None
        changes = []
        with xenstore.connect() as store:
            for instance in self._instances:
                changes += enforce.apply(
                    store, instance, policy, self._host, self._paths, _no_check, repaired=repaired
                ).changes
        return changes


def _no_check(_: object) -> None:
    """The update has made its own check already."""


def _is_included(revision: render_config.Revision, partial: Partial | None) -> bool:
    if not partial:
        return True
    if partial.live_only:
        return False
    if not partial.repaired.isdisjoint(revision.shortfalls):
        return True
    return render_config.Revision(revision.config, partial.earlier).text != revision.text
