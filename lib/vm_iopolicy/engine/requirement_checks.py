"""Checks whether a guest's requirements are in effect on the host. It changes nothing."""

from __future__ import annotations

from collections.abc import Sequence

from vm_iopolicy.engine.findings import (
    AT_NEXT_START,
    DRIFTED,
    ENFORCED,
    PENDING,
    UNENFORCEABLE,
    Finding,
    ReasonCode,
)
from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.engine.qos import governor_status, qos_targets
from vm_iopolicy.engine.settings import weights
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.engine.ledger import Ledger


def verify(setting: Requirement, guest: Guest, ledger: Ledger) -> Finding:
    """Compare a requirement with what the kernel and the ledger have now."""
    key, wanted, targets, state, reason, read_at_open, code = setting
    if state != UNENFORCEABLE and (why := ledger.overbooking(targets)):
        return Finding(key, wanted, UNENFORCEABLE, why)
    if not guest.running:
        if state == ENFORCED:
            return Finding(key, wanted, PENDING, AT_NEXT_START, code=ReasonCode.NOT_RUNNING)
        return setting.expectation()
    shown = None
    for target in targets:
        knob, value = target
        if isinstance(knob, qos_targets.QosTarget):
            recorded = ledger.value_for(knob, guest.uuid)
            # The service adds a guest without a weight once it has seen a neighbour's weight.
            if recorded is None and qos_targets.is_passive(target):
                continue
            if state != UNENFORCEABLE and not knob.is_recorded(recorded, value):
                return Finding(key, wanted, DRIFTED, f"{knob.describe()} has not been applied")
            continue
        found = knob.read()
        shown = knob.format(found)
        if not knob.matches(found, ledger.merged(target)):
            return Finding(key, wanted, DRIFTED, f"{knob.describe()} is {shown}", shown)
        if not knob.matches(found, value):
            why = "another guest on the same device asks for a higher value"
            return Finding(key, wanted, UNENFORCEABLE, why, shown)
        if read_at_open and guest.process and ledger.changed_at(knob) > guest.process.started_at():
            return Finding(
                key, wanted, PENDING, "the guest opened the device before it was set", shown
            )
    if state == ENFORCED and (why := governor_status.shortfall(ledger.requested, key, targets)):
        return Finding(key, wanted, UNENFORCEABLE, why, shown)
    if state == ENFORCED and any(isinstance(knob, qos_targets.Steering) for knob, _ in targets):
        from vm_iopolicy.engine.qos import steered_datastores

        state, reason = steered_datastores.shortfall(key, targets) or (state, reason)
        code = ReasonCode.NEXT_CYCLE if state == PENDING else code
    if state == ENFORCED and key.endswith(".weight"):
        # They are added here and not in `assess`, so that a guest's start need not look for them.
        reason = "; ".join([reason, *weights.stack_caveats(guest, setting)])
    return Finding(key, wanted, state, reason, shown, code)


def leftovers(guest: Guest, targets: Sequence[Target], ledger: Ledger) -> list[Finding]:
    """Return a finding for each knob that is set for a running guest that no longer needs it."""
    keys = {target.knob.key for target in targets}
    return [
        Finding(knob.describe(), "-", DRIFTED, "its original value has not been restored yet")
        for knob, value in (ledger.targets_of(guest.uuid) if guest.running else ())
        if knob.key not in keys and not knob.host_wide and knob.exists()
        if not qos_targets.is_passive(Target(knob, value))
    ]
