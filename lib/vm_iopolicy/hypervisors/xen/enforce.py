"""Applies a policy to the threads, cgroups and devices of a running Xen domain.

The hotplug scripts, the libxl hook, the service and the commands all use this module.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.engine import ledger, manual_changes
from vm_iopolicy.engine.qos.qos_targets import Steering
from vm_iopolicy.engine.transaction import Change, log_changes
from vm_iopolicy.host.affinity import Affinity
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.host.process_knobs import ThreadsKnob
from vm_iopolicy.hypervisors.xen.dom0 import identity, observe
from vm_iopolicy.hypervisors.xen.dom0.guest_cgroups import CgroupPlacement
from vm_iopolicy.hypervisors.xen.dom0.identity import Identity
from vm_iopolicy.hypervisors.xen.dom0.xenstore import Store
from vm_iopolicy.hypervisors.xen.requirements import Requirements
from vm_iopolicy.state import domain_files, pause
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import HostSettings
    from vm_iopolicy.policy.store import PolicySet


class Applied(NamedTuple):
    changes: list[Change]
    requirements: Requirements | None = None  # None if the domain has gone.


def key_of(name: str) -> str:
    """Return the key that names the domain's records in the state directory."""
    return domain_files.XEN + name


def policy_of(domain: Identity, policies: PolicySet, paths: Paths) -> Policy | None:
    is_reverted = domain_files.is_reverted(paths, key_of(domain.name))
    return policies.resolve(domain.domain_id(policies.host), is_reverted)


def apply(
    store: Store,
    domain: Identity,
    policy: Policy | None,
    host: HostSettings,
    paths: Paths,
    check: Callable[[Requirements], None] | None = None,
    leaving: str = "",
    repaired: Container[str] | None = (),
) -> Applied:
    """Apply the policy in one transaction.

    The domain is inspected under the ledger's lock, because its scripts run in parallel. `check`
    replaces the usual check of the requirements. `leaving` is the xenstore node of a device that is
    being removed. During a pause, drift is repaired only for the keys in `repaired`, or for all
    keys if that is None.
    """
    with ledger.locked(paths) as locked:
        if not _exists(store, domain.claim):
            return Applied(locked.release(domain.claim))
        machine = observe.observe(store, domain, leaving)
        requirements = Requirements(machine, policy, host, paths, locked)
        is_paused = pause.current(paths) is not None
        if check:
            check(requirements)
        elif not is_paused:
            requirements.check()
        targets = requirements.targets()
        if requirements.refusal:
            # The policy's CPUs do not exist, so the threads keep the CPUs that they had.
            pins = [
                target
                for target in locked.targets_of(domain.claim)
                if isinstance(target.knob, Affinity)
            ]
            targets += _carried_over(pins, requirements)
        if repaired is not None and is_paused:
            targets = manual_changes.keep(locked, targets, requirements.settings, repaired)
        changes = locked.apply(requirements.guest, targets)
    log_changes(domain.name, changes)
    return Applied(changes, requirements)


def apply_own_policy(store: Store, domain: Identity, policies: PolicySet, paths: Paths) -> Applied:
    """Apply the domain's own policy. If that fails, the guest keeps the settings that it has."""
    try:
        return apply(store, domain, policy_of(domain, policies, paths), policies.host, paths)
    except Error:
        keep_current_settings(store, domain, policies.host, paths)
        raise


def keep_current_settings(store: Store, domain: Identity, host: HostSettings, paths: Paths) -> None:
    """Give the guest's new threads the settings that it already has.

    Otherwise a guest whose policy cannot be applied would escape its limits with its next thread.
    """
    with suppress(Error, OSError), ledger.locked(paths) as locked:
        if not _exists(store, domain.claim):
            return
        machine = observe.observe(store, domain)
        default = Requirements(machine, None, host, paths, locked)
        held = locked.targets_of(domain.claim)
        top_cgroup = [knob.address[0] for knob, value in held if value == hierarchy.BRANCH]
        settings = [
            target
            for target in held
            if not isinstance(target.knob, hierarchy.Cgroup | hierarchy.Membership)
        ]
        targets = default.targets()
        if top_cgroup and settings:
            # Where the guest is steered already, what it holds comes later and replaces these.
            steering = [target for target in targets if isinstance(target.knob, Steering)]
            targets = CgroupPlacement(machine, top_cgroup[0]).targets() + steering
        targets += _carried_over(settings, default)
        if pause.current(paths):
            targets = manual_changes.keep(locked, targets)
        log_changes(domain.name, locked.apply(default.guest, targets))


def release(domain: Identity, paths: Paths) -> None:
    with ledger.locked(paths) as locked:
        changes = locked.release(domain.claim)
    log_changes(domain.name, changes)


def release_vanished(store: Store, paths: Paths) -> None:
    """Release what is held for domains that no longer exist."""
    current = ledger.Ledger(paths)
    if current.is_open() or current.leftovers() or _vanished(store, current):
        with ledger.locked(paths) as current:
            for claim in _vanished(store, current):
                log_changes(current.claims[claim].name, current.release(claim))


def host_wide_state(paths: Paths) -> tuple[bool, list[str]]:
    """Return a summary of the settings that affect every guest.

    When it changes, any guest may have to be moved into or out of a cgroup of its own.
    """
    current = ledger.Ledger(paths)
    return current.has_weights(), sorted(knob.key for knob in current.knobs() if knob.host_wide)


def _carried_over(held: list[Target], requirements: Requirements) -> list[Target]:
    """Return the held targets, with those of threads moved to the threads the guest has now."""
    targets = []
    for knob, value in held:
        if isinstance(knob, ThreadsKnob):
            # Between two connections, only the target of a dead thread keeps the value.
            knobs = [knob.of(worker) for worker in requirements.guest.workers] or [knob]
            targets += [Target(current, value) for current in knobs]
        elif knob.exists():
            targets.append(Target(knob, value))
    return targets


def _vanished(store: Store, current: ledger.Ledger) -> list[str]:
    ours = (claim for claim in current.claims if identity.domid_of(claim))
    return [claim for claim in ours if not _exists(store, claim)]


def _exists(store: Store, claim: str) -> bool:
    domain = identity.identify(store, identity.domid_of(claim) or 0)
    return bool(domain and domain.claim == claim)
