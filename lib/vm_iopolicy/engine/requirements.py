"""Works out what a guest's policy requires of the host, and checks whether that is in effect.

Nothing here changes the host.
"""

from __future__ import annotations

from collections.abc import Sequence

from vm_iopolicy.engine.findings import (
    AT_NEXT_START,
    DRIFTED,
    ENFORCED,
    NOT_APPLICABLE,
    PENDING,
    UNENFORCEABLE,
    Finding,
    ReasonCode,
)
from vm_iopolicy.engine.guest import Guest, GuestDisk
from vm_iopolicy.engine.qos import governor_status, qos_targets
from vm_iopolicy.engine.settings import shared_limits, weights
from vm_iopolicy.engine.settings.disk_controllers import HostDisks
from vm_iopolicy.engine.settings.guest_images import CapFinder
from vm_iopolicy.engine.settings.guest_storage import GuestStorage
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.host.block import disk_knobs, disks
from vm_iopolicy.host.block.disks import Storage
from vm_iopolicy.policy import spelling
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.engine.ledger import Ledger
    from vm_iopolicy.policy.runtime.resolved import Policy


def targets_of(settings: Sequence[Requirement]) -> list[Target]:
    return [target for setting in settings for target in setting.targets]


def assess(
    guest: Guest,
    policy: Policy | None,
    host: HostDisks,
    find_cap: CapFinder,
    check_backing: bool = True,
    enforce_io_limit: bool = True,
) -> list[Requirement]:
    """Return the requirement for each setting of the policy that the host enforces.

    A hypervisor that chooses a disk's backing itself passes `check_backing=False`. One that
    enforces `io.limit` itself passes `enforce_io_limit=False`.
    """
    if not (policy or host.datastores):
        return []
    storage = GuestStorage(guest, policy, host, find_cap)
    if not policy:
        return weights.by_default(storage)
    settings = weights.assess(storage, policy) if policy.is_weighted else []
    if policy.settings.get("io", {}).get("minimum"):
        from vm_iopolicy.engine.settings import minimums

        settings += minimums.assess(storage, policy)
    settings += shared_limits.of_group(storage, policy)
    if enforce_io_limit:
        settings += shared_limits.of_domain(storage, policy)
    settings += weights.by_default(storage, targets_of(settings))
    if policy.settings.get("io", {}).keys() & {"io_class", "priority"}:
        from vm_iopolicy.engine.settings import io_class

        settings += io_class.assess(guest, policy, host)
    for disk in guest.disks:
        disk_settings = policy.disk(disk.name, disk.removable)
        local = disks.locate(disk.data.path) if disk.data.path else None
        if "read_ahead" in disk_settings:
            settings.append(_read_ahead(disk, local, disk_settings["read_ahead"]))
        if check_backing and disk_settings.get("backing", "auto") != "auto":
            settings.append(_backing(disk, local, disk_settings["backing"]))
    return settings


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
    if state == ENFORCED and key.endswith(".weight"):
        # They are added here and not in `assess`, so that a guest's start need not look for them.
        reason = "; ".join([reason, *weights.stack_caveats(guest, setting)])
    return Finding(key, wanted, state, reason, shown, code)


def leftovers(guest: Guest, targets: Sequence[Target], ledger: Ledger) -> list[Finding]:
    """Return a finding for each knob that is set for a running guest that no longer needs it."""
    keys = {target.knob.key for target in targets}
    return [
        Finding(knob.describe(), "-", DRIFTED, "its original value has not been restored yet")
        for knob, _ in (ledger.targets_of(guest.uuid) if guest.running else ())
        if knob.key not in keys and not knob.host_wide and knob.exists()
    ]


def _read_ahead(disk: GuestDisk, storage: Storage | None, size: int) -> Requirement:
    key, wanted = f"disks.{disk.name}.read_ahead", spelling.size(size)
    if not storage:
        return Requirement(key, wanted, (), NOT_APPLICABLE, "it has no device on this host")
    if storage.kind == "block" and storage.device and not storage.is_partition:
        target = Target(
            disk_knobs.ReadAhead.of(storage.device), disk_knobs.ReadAhead.in_whole_pages(size)
        )
        return Requirement(key, wanted, [target], read_at_open=not disk.direct)
    if disk.direct:
        return Requirement(key, wanted, (), NOT_APPLICABLE, "direct I/O reads nothing ahead")
    if storage.kind == "missing":
        return Requirement(key, wanted, (), UNENFORCEABLE, storage.obstacle or "")
    whole = "disk" if storage.is_partition else "filesystem"
    why = f"read-ahead can be set only for the whole {whole} beneath it; use cache: none, or an LV"
    return Requirement(key, wanted, (), UNENFORCEABLE, why)


def _backing(disk: GuestDisk, storage: Storage | None, wanted: str) -> Requirement:
    key = f"disks.{disk.name}.backing"
    if storage and storage.kind == "missing":
        return Requirement(key, wanted, (), UNENFORCEABLE, storage.obstacle or "")
    if not storage and disk.removable:
        return Requirement(key, wanted, (), NOT_APPLICABLE, "the drive is empty")
    if not storage:
        found, what = "tap", f"{disk.kind} storage"
    elif storage.kind == "file":
        found, what = "tap", "an image file"
    else:
        found, what = ("loop", "a loop device") if storage.is_loop else ("phy", "a block device")
    if found == wanted:
        return Requirement(key, wanted, (), ENFORCED, f"it is {what}")
    return Requirement(key, wanted, (), UNENFORCEABLE, f"it is {what}, which is {found}")
