"""Describes the start of a QEMU domain for `actions.admit`. It never calls libvirt."""

from __future__ import annotations

from vm_iopolicy.engine.findings import DRIFTED, PENDING, Finding
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.engine.settings.requirement import Requirement
    from vm_iopolicy.hypervisors.libvirt.settings.render import Revision
    from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
    from vm_iopolicy.policy.runtime.resolved import Policy


class QemuStart:
    hint_if_pending = "vm-iopolicy apply updates a definition, and render a transient domain's XML"

    def __init__(
        self,
        name: str,
        policy: Policy | None,
        on_host: list[Requirement],
        definition: Definition,
        revision: Revision | None,
    ) -> None:
        """There is no `revision` once the guest runs: the definition was checked before that."""
        self.name = name
        self.policy = policy
        self._on_host = on_host
        self._definition = definition
        self._revision = revision
        self._expectations: list[Finding] | None = None

    def check(self) -> None:
        """The hook has checked the revision already, because it does so even during a pause."""

    def expectations(self) -> list[Finding]:
        if self._expectations is None:
            self._expectations = self._find_expectations()
        return self._expectations

    def _find_expectations(self) -> list[Finding]:
        findings = [requirement.expectation() for requirement in self._on_host]
        if not self._revision:
            # Whether a setting is pending depends only on the definition.
            return [finding for finding in findings if finding.state != PENDING]
        from vm_iopolicy.hypervisors.libvirt.settings import verification

        for setting in self._revision.required.settings:
            found = {slot: self._definition.get(slot) for slot in setting.slots}
            if setting.follows_size and all(found.values()):
                continue
            finding = verification.verify(setting, found, running=True)
            if finding.state in (PENDING, DRIFTED):
                reason = f"the definition has {finding.found}, not {finding.wanted}"
                finding = finding.with_state(PENDING, reason)
            findings.append(finding)
        return findings
