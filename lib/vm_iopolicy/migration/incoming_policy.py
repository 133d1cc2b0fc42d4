"""Checks and applies the policy of an arriving guest, on the destination."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING

from vm_iopolicy.actions.reconcile import reconcile
from vm_iopolicy.engine import findings, requirements
from vm_iopolicy.engine.guest import Guest, GuestDisk
from vm_iopolicy.engine.ledger import Ledger, steered_ids
from vm_iopolicy.engine.qos.qos_targets import Reservation, iops_by_guest
from vm_iopolicy.engine.settings import disk_controllers, guest_images, minimums
from vm_iopolicy.engine.settings.guest_storage import GuestStorage
from vm_iopolicy.hypervisors.inventory import Inventory
from vm_iopolicy.policy import store
from vm_iopolicy.policy.runtime import migrated_files
from vm_iopolicy.util.errors import Error, cause
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.domain_id import DomainId
    from vm_iopolicy.policy.runtime.resolved import Policy


def preview_policy(paths: Paths, domain: DomainId, texts: dict[str, str]) -> Policy | None:
    """Return the policy that these files would give the guest here. Raise Error if invalid."""
    with tempfile.TemporaryDirectory(prefix="vm-iopolicy-") as folder:
        trial = Paths(f"{folder}/config", f"{folder}/state")
        migrated_files.unpack(paths.config, trial.config, texts)
        policies = store.preview(trial)
        if policies.problems:
            raise Error("\n".join(map(str, policies.problems)).replace(f"{trial.config}/", ""))
        return policies.resolve(domain)


def overbooking(
    paths: Paths, name: str, policy: Policy, device: str | None, remote: Sequence[GuestDisk] = ()
) -> str | None:
    """Return why the guest's minimum does not fit on this device or for these network disks."""
    return Ledger(paths).overbooking(_minimum_targets(paths, name, policy, device, remote))


def minimums_with_room(
    paths: Paths, name: str, policy: Policy, device: str | None, remote: Sequence[GuestDisk]
) -> dict[str, tuple[int, int]]:
    """Return, for each place where the guest would reserve IOPS, how many and how many are free."""
    ledger = Ledger(paths)
    return {
        knob.name: (
            value["iops"],
            value["of"] - sum(iops_by_guest(ledger.requested(knob)).values()),
        )
        for knob, value in _minimum_targets(paths, name, policy, device, remote)
        if isinstance(knob, Reservation)
    }


def _minimum_targets(
    paths: Paths, name: str, policy: Policy, device: str | None, remote: Sequence[GuestDisk]
) -> list[Target]:
    copied = [GuestDisk("", device, "block", removable=False, direct=True)] if device else []
    guest = Guest(name, "", [*copied, *remote])
    host = disk_controllers.HostDisks(store.load(paths).host, paths, steered_ids(paths))
    storage = GuestStorage(guest, policy, host, lambda image, _: guest_images.Cap())
    return requirements.targets_of(minimums.assess(storage, policy))


def apply_policy(paths: Paths, guest: DomainId) -> list[str]:
    """Apply the policy to the stored definition and to disks that have changed devices.

    Return a warning for each setting that is not enforced.
    """
    try:
        policies, found = store.load(paths), []
        if not policies.concerns(guest):
            return []
        for domain in Inventory.connect().domains(policies.host):
            if domain.name == guest.name and (
                before := reconcile(domain, policies, paths).inspection
            ):
                with domain.access():
                    after = domain.inspect(before.policy, policies.host, paths)
                    found += findings.unmet(after.findings(Ledger(paths))) if after.running else []
        return [finding.describe() for finding in found]
    except (Error, OSError) as error:
        return [f"the guest's policy could not be applied: {cause(error)}"]
