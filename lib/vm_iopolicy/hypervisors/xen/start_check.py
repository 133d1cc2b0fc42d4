"""Checks a starting Xen domain's requirements, so that `actions.admit` can admit or refuse it."""

from __future__ import annotations

from vm_iopolicy.engine.findings import UNENFORCEABLE, Finding
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.qos import governor_status, qos_targets
from vm_iopolicy.hypervisors.xen.requirements import Requirements

NO_SERVICE = "vm-iopolicy.service is not running, and only it adopts new blkback threads"


def lacks_service(requirements: Requirements) -> bool:
    """Whether the policy needs the service, and the service is not running."""
    return requirements.needs_threads() and not governor_status.is_governed()


class XenStart:
    hint_if_pending = "vm-iopolicy apply updates a config, and render prints one"

    def __init__(self, requirements: Requirements) -> None:
        self.name = requirements.machine.name
        self.policy = requirements.policy
        self._requirements = requirements

    def check(self) -> None:
        requirements = self._requirements
        requirements.check()
        reservations = [
            target
            for target in requirements.targets()
            if isinstance(target.knob, qos_targets.Reservation)
        ]
        # If a disk is connected, the guest has started already and this is a hot-plug.
        if reservations and not any(disk.connected for disk in requirements.machine.disks):
            Ledger(requirements.paths).refuse_overbooking(reservations)

    def expectations(self) -> list[Finding]:
        findings = [setting.expectation() for setting in self._requirements.settings]
        if lacks_service(self._requirements):
            findings.append(Finding("the policy of its threads", "", UNENFORCEABLE, NO_SERVICE))
        return findings
