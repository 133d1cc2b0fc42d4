"""Lets a guest whose policy cannot be applied at present join or leave steering.

That changes only the ledger. A backup or an invalid file can last for hours, and meanwhile a guest
that is not steered would take what the others give up.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from vm_iopolicy.engine import ledger, requirements
from vm_iopolicy.engine.qos.qos_targets import Steering, is_passive
from vm_iopolicy.engine.settings.disk_controllers import HostDisks
from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.host_requirements import requirements_on_host
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition

if TYPE_CHECKING:
    from vm_iopolicy.engine.guest import Guest
    from vm_iopolicy.hypervisors.libvirt.connection import DomainHandle
    from vm_iopolicy.policy.runtime.setting_types import HostSettings
    from vm_iopolicy.util.knob import Target
    from vm_iopolicy.util.paths import Paths


def update(
    guest: Guest, targets: Sequence[Target], paths: Paths, keeps_weights: bool = False
) -> None:
    """Give the guest the steering among these targets, and leave its other settings alone.

    With `keeps_weights`, it stays as it is on each datastore on which it has a weight of its own.
    """
    wanted = [each for each in targets if isinstance(each.knob, Steering)]
    held = ledger.Ledger(paths).targets_of(guest.uuid)
    if not (wanted or any(isinstance(knob, Steering) for knob, _ in held)):
        return
    with ledger.locked(paths) as locked:
        # The hooks of a guest that is starting have not finished with its claim.
        if (claim := locked.claims.get(guest.uuid)) and claim.process != guest.process:
            return
        kept = [
            each
            for each in locked.targets_of(guest.uuid)
            if not isinstance(each.knob, Steering) or (keeps_weights and not is_passive(each))
        ]
        taken = {knob.id for knob, _ in kept if isinstance(knob, Steering)}
        kept += [t for t in wanted if isinstance(t.knob, Steering) and t.knob.id not in taken]
        if not locked.plan(guest, kept).changes:
            locked.apply(guest, kept)


def join_by_default(domain: DomainHandle, host: HostSettings, paths: Paths) -> None:
    """Have the guest take part like one without a policy, wherever it has no weight yet."""
    steered = ledger.steered_ids(paths, domain.uuid)
    if not steered or domain.is_stuck() or not (xml := domain.live_xml()):
        return
    live = Definition(xml)
    guest = guest_description.guest_of(live, running=True)
    if guest.process:
        needed = requirements_on_host(live, guest, None, HostDisks(host, paths, steered))
        update(guest, requirements.targets_of(needed), paths, keeps_weights=True)
