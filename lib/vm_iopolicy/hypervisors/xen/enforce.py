"""Brings a running domain's threads, cgroups and devices in line. For scripts, service and CLI."""

from __future__ import annotations

from collections.abc import Callable, Container
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.engine import ledger, manual_changes
from vm_iopolicy.engine.transaction import Change, log_changes
from vm_iopolicy.host.affinity import Affinity
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.host.processes import ThreadsKnob
from vm_iopolicy.hypervisors.xen.dom0 import identity, observe
from vm_iopolicy.hypervisors.xen.dom0.cgroup_placement import Placement
from vm_iopolicy.hypervisors.xen.dom0.identity import Identity
from vm_iopolicy.hypervisors.xen.dom0.xenstore import Store
from vm_iopolicy.hypervisors.xen.requirements import Requirements
from vm_iopolicy.state import domain_state, pause
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.settings import HostSettings
    from vm_iopolicy.policy.store import PolicySet


class Settled(NamedTuple):
    changes: list[Change]
    demands: Requirements | None = None  # None if the domain has gone.


def key_of(name: str) -> str:
    return domain_state.XEN + name


def policy_of(who: Identity, policies: PolicySet, paths: Paths) -> Policy | None:
    return policies.resolve(who.name, who.uuid, domain_state.is_reverted(paths, key_of(who.name)))


def apply(
    store: Store,
    who: Identity,
    policy: Policy | None,
    host: HostSettings,
    paths: Paths,
    check: Callable[[Requirements], None] | None = None,
    leaving: str = "",
    repaired: Container[str] | None = (),
) -> Settled:
    """One transaction. It looks under the lock, since a domain's scripts run side by side.

    During a pause it repairs only the `repaired` keys; None is all of them.
    """
    with ledger.locked(paths) as book:
        if not _exists(store, who.claim):
            return Settled(book.release(who.claim))
        machine = observe.observe(store, who, leaving)
        demands = Requirements(machine, policy, host, paths, book.has_weights())
        is_paused = pause.current(paths) is not None
        if check:
            check(demands)
        elif not is_paused:
            demands.check()
        wants = demands.wants()
        if demands.refusal:
            pins = [want for want in book.targets_of(who.claim) if isinstance(want.knob, Affinity)]
            wants += _carried_over(pins, demands)
        if repaired is not None and is_paused:
            wants = manual_changes.keep(book, wants, demands.settings, repaired)
        changes = book.apply(demands.guest, wants)
    log_changes(who.name, changes)
    return Settled(changes, demands)


def follow(store: Store, who: Identity, policies: PolicySet, paths: Paths) -> Settled:
    """With the domain's own policy."""
    try:
        return apply(store, who, policy_of(who, policies, paths), policies.host, paths)
    except Error:
        keep_as_it_is(store, who, policies.host, paths)
        raise


def keep_as_it_is(store: Store, who: Identity, host: HostSettings, paths: Paths) -> None:
    """A guest whose policy cannot be applied must not escape with its next new thread."""
    with suppress(Error, OSError), ledger.locked(paths) as book:
        if not _exists(store, who.claim):
            return
        machine = observe.observe(store, who)
        default = Requirements(machine, None, host, paths, book.has_weights())
        held = book.targets_of(who.claim)
        top = [knob.address[0] for knob, value in held if value == hierarchy.BRANCH]
        rest = [
            want
            for want in held
            if not isinstance(want.knob, hierarchy.Cgroup | hierarchy.Membership)
        ]
        wants = Placement(machine, top[0]).wants() if top and rest else default.wants()
        wants += _carried_over(rest, default)
        if pause.current(paths):
            wants = manual_changes.keep(book, wants)
        log_changes(who.name, book.apply(default.guest, wants))


def release(who: Identity, paths: Paths) -> None:
    with ledger.locked(paths) as book:
        changes = book.release(who.claim)
    log_changes(who.name, changes)


def release_vanished(store: Store, paths: Paths) -> None:
    book = ledger.Ledger(paths)
    if book.is_open() or book.leftovers() or _vanished(store, book):
        with ledger.locked(paths) as book:
            for claim in _vanished(store, book):
                log_changes(book.claims[claim].name, book.release(claim))


def regime(paths: Paths) -> tuple[bool, list[str]]:
    """When this changes, other guests than the one that changed it may need adopting or freeing."""
    book = ledger.Ledger(paths)
    return book.has_weights(), sorted(knob.key for knob in book.knobs() if knob.host_wide)


def _carried_over(held: list[Target], demands: Requirements) -> list[Target]:
    """To the threads that the guest has now."""
    wants = []
    for knob, value in held:
        if isinstance(knob, ThreadsKnob):
            # Between two connections, only a dead thread's want remembers the value.
            knobs = [knob.of(worker) for worker in demands.guest.workers] or [knob]
            wants += [Target(each, value) for each in knobs]
        elif knob.exists():
            wants.append(Target(knob, value))
    return wants


def _vanished(store: Store, book: ledger.Ledger) -> list[str]:
    ours = (claim for claim in book.claims if identity.domid_of(claim))
    return [claim for claim in ours if not _exists(store, claim)]


def _exists(store: Store, claim: str) -> bool:
    who = identity.identify(store, identity.domid_of(claim) or 0)
    return bool(who and who.claim == claim)
