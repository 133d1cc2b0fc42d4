"""Brings a domain in line with its policy, for the commands and the service.

`reconcile` and `apply_policy` are the whole flow, for libvirt and for Xen. A hypervisor supplies
only the inspection, the journal and the list of changes (see `hypervisors.base`).
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.actions import lost_policies
from vm_iopolicy.actions.override_base import policy_beneath_overrides
from vm_iopolicy.engine.change_text import NEXT_START, PlanStep, without_repeats
from vm_iopolicy.engine.ledger import steered_ids
from vm_iopolicy.engine.settings.disk_controllers import names_throttle
from vm_iopolicy.engine.transaction import Change, run_transaction
from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.base import Domain, Inspection, Partial
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import domain_files
from vm_iopolicy.util.errors import Busy, Error
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import HostSettings
    from vm_iopolicy.policy.store import PolicySet


class Outcome(NamedTuple):
    steps: list[PlanStep]
    # The domain as it was before the changes. None if the domain was left alone.
    inspection: Inspection | None = None


def reconcile(
    domain: Domain, policies: PolicySet, paths: Paths, reverted: bool | None = None
) -> Outcome:
    """Give the domain the policy that its files and overrides add up to.

    `reverted` sets or clears the revert mark, which keeps the domain's files from being applied.
    During a pause the service does not call this, but an administrator's command does.
    """
    expired = remove_ended_overrides(domain, policies, paths).steps
    with domain.access():
        # On a steered datastore, a guest without a policy takes part with the default weight.
        is_concerned = (
            policies.concerns(domain.id)
            or names_throttle(policies.host)
            or (steered_ids(paths) and domain.is_running())
        )
        if not is_concerned and domain.is_untouched(paths):
            if reverted is False:
                domain_files.set_reverted(paths, domain.key, False)
            lost_policies.note(domain, policies, paths)
            return Outcome(expired)
        with domain_files.lock(paths, domain.key):
            if reverted is None:
                reverted = domain_files.is_reverted(paths, domain.key)
            elif not policies.has_files(domain.id):
                reverted = False  # A mark would silently keep a later file from being applied.
            try:
                is_new_copy = lost_policies.is_new_copy(domain, policies, paths)
                policy = policies.resolve(domain.id, reverted)
                with domain_files.marked_as_reverted(paths, domain.key, reverted):
                    steps, inspection = apply_policy(domain, policy, policies.host, paths)
            except Error:
                domain.keep_current_settings(policies.host, paths)
                raise
            is_changed = any(step.when == NEXT_START for step in steps) and not reverted
            lost_policies.note(domain, policies, paths, is_new_copy and is_changed)
    return Outcome(expired + steps, inspection)


def apply_policy(
    domain: Domain,
    policy: Policy | None,
    host: HostSettings,
    paths: Paths,
    partial: Partial | None = None,
) -> Outcome:
    """Apply the policy in one transaction. The caller holds the domain's lock and its `access`."""
    journal = domain.journal(paths)
    journal.recover()
    update = domain.plan_update(policy, host, paths, partial)  # Inspects, and may refuse.
    on_host: list[Change] = []

    def commit() -> None:
        on_host.extend(update.apply_on_host())
        journal.close([])

    try:
        # Each change is journalled, made and read back. A failure undoes all of them.
        run_transaction(update.changes, journal.note, commit, journal.close)
    except (Error, OSError) as error:
        if update.has_guest_stopped():
            raise Busy("the guest stopped meanwhile") from error
        raise
    if update.edits_definition:
        domain_files.clear_failed_start(paths, domain.key)
    steps = update.steps()
    for step in without_repeats(steps):
        log.emit("changed", step.describe(), domain=domain.name)
    return Outcome(steps + list(map(PlanStep.of, on_host)), update.inspection)


def remove_ended_overrides(domain: Domain, policies: PolicySet, paths: Paths) -> Outcome:
    """Undo the overrides that have ended, and change nothing else: the host may be paused.

    If this fails, the overrides stay on record for the next attempt.
    """
    if not records.needs_removal(paths, domain.name):
        return Outcome([])
    with domain_files.lock(paths, domain.key), domain.access():
        recorded = records.read(paths, domain.name)
        kept = records.in_force(recorded)
        if kept == recorded:
            return Outcome([])
        base = policy_beneath_overrides(domain, policies, paths)
        before, after = policies.overlay(base, recorded), policies.overlay(base, kept)
        try:
            outcome = apply_policy(domain, after, policies.host, paths, Partial(before))
        except Busy:
            raise
        except (Error, OSError):
            # An override must end even if the definition cannot be stored, as on a full filesystem.
            with suppress(Error, OSError):
                apply_policy(domain, after, policies.host, paths, Partial(before, live_only=True))
            raise
        records.save(paths, domain.name, kept)
    ended = " ".join(str(override) for override in recorded if override not in kept)
    log.emit("lifted", f"the override has ended: {ended}", domain=domain.name)
    return outcome
