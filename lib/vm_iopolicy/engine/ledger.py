"""The ledger records what has been changed on the host, for which domains, and the old values.

A claim is a running or starting domain. A holding is a knob with its original value and the
domains that need it; the original value is restored when the last of those domains is released.
The journal of the open transaction is in the same file, so one rename both commits a transaction
and clears its undo records. The ledger is valid only until the host reboots.
"""

from __future__ import annotations

import time
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager

from vm_iopolicy.engine import ledger_file, transaction
from vm_iopolicy.engine.guest import Guest, PageRequirement
from vm_iopolicy.engine.ledger_entries import Claim, Entries, Holding, Pages, PoolHolding
from vm_iopolicy.engine.ledger_file import LedgerFile
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.qos.qos_targets import Reservation
from vm_iopolicy.engine.transaction import Change, Stuck
from vm_iopolicy.host import log
from vm_iopolicy.host.block import disk_knobs
from vm_iopolicy.host.cgroup.io_weight import PlainWeight, UnitWeight
from vm_iopolicy.host.hugepages import Pool
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Busy, Refused, RolledBack, cause
from vm_iopolicy.util.knob import Knob, Target, Value
from vm_iopolicy.util.light_typing import NamedTuple, TypeVar
from vm_iopolicy.util.paths import Paths

K = TypeVar("K", bound=Knob)


class HostPlan(NamedTuple):
    changes: list[Change]
    entries: Entries  # The ledger's entries after those changes.


def now() -> float:
    """Return the seconds since boot, which is the ledger's clock."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def lock(paths: Paths, deadline: float = files.LOCK_DEADLINE) -> files.Lock:
    return files.Lock(paths.in_state("locks", "host"), deadline)


@contextmanager
def locked(paths: Paths) -> Iterator[Ledger]:
    """Take the host's lock, clean up after killed processes and guests, and yield the ledger.

    Hooks wait for this lock, so its holder must never call the hypervisor.
    """
    with lock(paths):
        ledger = Ledger(paths)
        ledger.recover()
        yield ledger


def steered_ids(paths: Paths, without: str = "") -> set[str]:
    """Like `Ledger.steered_ids`, but do not parse the ledger of a host that steers nothing."""
    if not ledger_file.contains(paths, f'"{qos_targets.DATASTORE}'):
        return set()
    return Ledger(paths).steered_ids(without)


class Ledger:
    """Any process may read the ledger and plan with it. To change it, use `locked`."""

    def __init__(self, paths: Paths) -> None:
        self._file = LedgerFile(paths)

    @property
    def claims(self) -> Mapping[str, Claim]:
        """The claims, by `Guest.uuid`."""
        return self._entries.claims

    @property
    def _entries(self) -> Entries:
        return self._file.entries

    def plan(
        self, guest: Guest, targets: Sequence[Target], pages: Sequence[PageRequirement] = ()
    ) -> HostPlan:
        """Plan the changes that give the guest exactly these targets.

        `pages` are the hugepages to reserve for a guest that is about to start.
        """
        entries = self._entries.copy()
        wanted = {target.knob.key: target for target in self._without_overbooking(guest, targets)}
        changes = _withdraw_requests(entries.holdings, guest.uuid, wanted)
        for key, (knob, value) in wanted.items():
            found = knob.read()
            holding = entries.holdings.get(key) or Holding(knob.as_record(), found, found)
            holding = holding.with_request(guest.uuid, value)
            if not knob.matches(found, holding.written):
                knob.check_access()
                changes.append(Change(knob, found, holding.written))
                holding = holding._replace(changed_at=now())
            entries.holdings[key] = holding
        changes.sort(key=lambda change: change.knob.undo_last and change.knob.key not in wanted)

        earlier = entries.claims.pop(guest.uuid, None)
        same_run = earlier if guest.running else None
        held_pages: Pages = same_run.pages if same_run else {}
        was_running = same_run and same_run.process
        if held_pages and guest.process and not was_running:
            from vm_iopolicy.engine.settings import hugepage_pools

            held_pages = hugepage_pools.taken_by(guest.process, list(held_pages))
        if wanted or held_pages or pages:
            since, unknown = (same_run.since, same_run.unknown) if same_run else (now(), {})
            entries.claims[guest.uuid] = Claim(
                guest.name, guest.process, guest.pid_file, since, held_pages, unknown
            )
        if pages or (earlier and earlier.pages and not was_running):
            from vm_iopolicy.engine.settings import hugepage_pools

            changes += hugepage_pools.plan(entries, guest.uuid, pages)
        return HostPlan(changes, entries)

    def changes_nothing(self, plan: HostPlan) -> bool:
        """Return whether the plan leaves both the host and the ledger as they are."""
        return not plan.changes and plan.entries == self._entries

    def apply(
        self, guest: Guest, targets: Sequence[Target], pages: Sequence[PageRequirement] = ()
    ) -> list[Change]:
        """Make the changes of `plan` in one transaction, and return them."""
        if guest.process and not guest.process.alive():
            return []
        try:
            return self._run(self.plan(guest, targets, pages))
        except RolledBack:
            # The kernel may find no pages on the nodes that the guest merely prefers.
            relaxed = [requirement.relaxed() for requirement in pages]
            if relaxed == list(pages):
                raise
            return self._run(self.plan(guest, targets, relaxed))

    def release(self, uuid: str, claimed_before: float | None = None) -> list[Change]:
        """Remove the domain's claim, and restore the knobs that only this domain needed.

        A caller that saw the domain shut off passes the time at which it looked as
        `claimed_before`, because the domain may have started again since.
        """
        claims, holdings, pools = self._entries
        claim = claims.get(uuid)
        if not claim or (claimed_before is not None and claim.since >= claimed_before):
            return []
        del claims[uuid]
        for key, holding in holdings.items():
            if uuid in holding.requested:
                holdings[key] = holding.without_request(uuid)
        for key, pool in pools.items():
            if pool.page_size in claim.pages:
                pools[key] = pool._replace(recount=True)
        self._save([])
        return self._restore_stale()

    def recover(self) -> None:
        """Undo an interrupted transaction, and release the guests whose processes have ended."""
        self._file.remove_drafts()
        if journal := self._file.journal:
            self._abandon(transaction.undo(journal, self._save))
            log.emit("recovered", "undid the changes of an interrupted run", log.WARNING)
        for uuid, claim in list(self.claims.items()):
            if claim.process and not claim.process.alive():
                self.release(uuid)
        self._restore_stale()

    def is_open(self) -> bool:
        """Return whether a transaction is running or was interrupted."""
        return bool(self._file.journal)

    def is_empty(self) -> bool:
        """Return whether there is nothing to release, restore or undo."""
        return not (any(self._entries) or self.is_open())

    def knobs(self) -> list[Knob]:
        """Return every knob for which an original value is recorded."""
        _, holdings, pools = self._entries
        return [each.knob for each in holdings.values()] + [each.knob for each in pools.values()]

    def holds(self, knob: Knob) -> bool:
        return knob.key in self._entries.holdings or knob.key in self._entries.pools

    def leftovers(self) -> list[Knob]:
        """Return the knobs that no domain needs, and that have not been restored."""
        _, holdings, pools = self._entries
        sizes = self._entries.claimed_page_sizes()
        unused = [holding.knob for holding in holdings.values() if not holding.requested]
        return unused + [pool.knob for pool in pools.values() if pool.page_size not in sizes]

    def targets_of(self, uuid: str) -> list[Target]:
        return [
            Target(holding.knob, holding.requested[uuid])
            for holding in self._entries.holdings.values()
            if uuid in holding.requested
        ]

    def has_weights(self) -> bool:
        """Return whether a weight or iocost is set for any domain."""
        kinds = (UnitWeight.kind, PlainWeight.kind, disk_knobs.CostControl.kind)
        holdings = self._entries.holdings.values()
        return any(holding.kind in kinds and holding.requested for holding in holdings)

    def steered_ids(self, without: str = "") -> set[str]:
        """Return the ids of the datastores that are steered for any claim but `without`."""
        return qos_targets.steered_ids(
            Target(holding.knob, value)
            for holding in self._entries.holdings.values()
            if holding.kind == qos_targets.Steering.kind
            for claim, value in holding.requested.items()
            if claim != without
        )

    def value_for(self, knob: Knob, uuid: str) -> Value:
        """Return the domain's target value for the knob, or None."""
        holding = self._entries.holdings.get(knob.key)
        return holding.requested.get(uuid) if holding else None

    def requested(self, knob: Knob) -> list[Value]:
        """Return the target values of all domains for the knob."""
        holding = self._entries.holdings.get(knob.key)
        return list(holding.requested.values()) if holding else []

    def requests_of_kind(self, kind: type[K]) -> list[tuple[K, list[Value]]]:
        """Return each knob of this kind with its target values. The value in force comes last."""
        return [
            (knob, sorted(holding.requested.values(), key=lambda value: value == holding.written))
            for holding in self._entries.holdings.values()
            if holding.requested and isinstance(knob := holding.knob, kind)
        ]

    def merged(self, target: Target) -> Value:
        """Return the value that the knob gets from this target and those of the other domains."""
        return target.knob.merge(target.value, [*self.requested(target.knob), target.value])

    def was_changed_by_hand(self, target: Target) -> bool:
        """Return whether the target was applied, and the knob has another value now."""
        holding = self._entries.holdings.get(target.knob.key)
        if not holding or not holding.requested or holding.written != self.merged(target):
            return False
        return not target.knob.matches(target.knob.read(), holding.written)

    def changed_at(self, knob: Knob) -> float:
        holding = self._entries.holdings.get(knob.key)
        return holding.changed_at if holding else 0

    def overbooking(self, targets: Sequence[Target]) -> str | None:
        """Return why the reservations among the targets do not fit beside the recorded ones."""
        return qos_targets.overbooking(self.requested, targets)

    def refuse_overbooking(self, targets: Sequence[Target]) -> None:
        if why := self.overbooking(targets):
            raise Refused(why, "lower io.minimum for this guest or for another one")

    def _without_overbooking(self, guest: Guest, targets: Sequence[Target]) -> Sequence[Target]:
        """If the guest's new reservations do not fit, replace them with those that it has."""
        if not self.overbooking(targets):
            return targets
        earlier = [old for old in self.targets_of(guest.uuid) if isinstance(old.knob, Reservation)]
        return [new for new in targets if not isinstance(new.knob, Reservation)] + earlier

    def _restore_stale(self) -> list[Change]:
        """Restore each stale knob in its own transaction, so that a failure delays no other."""
        done = []
        stuck: list[Knob] = []
        newest_first = reversed(self._entries.holdings.items())
        stale = {key: holding.knob for key, holding in newest_first if holding.is_stale()}
        for key, knob in sorted(stale.items(), key=lambda item: item[1].undo_last):
            if any(transaction.must_outlast(knob, later) for later in stuck):
                continue
            entries = self._entries.copy()
            try:
                done += self._run(HostPlan(_plan_restore(entries.holdings, key), entries))
            except Busy:
                stuck.append(knob)
            except Exception as error:
                stuck.append(knob)
                log.emit("failed", cause(error), log.ERROR)
        # Counting hugepages reads every guest's memory map, which is too slow to do at every lock.
        if self.leftovers() or any(pool.recount for pool in self._entries.pools.values()):
            from vm_iopolicy.engine.settings import hugepage_pools

            entries = self._entries.copy()
            try:
                done += self._run(HostPlan(hugepage_pools.plan(entries), entries))
            except Exception as error:
                log.emit("failed", cause(error), log.ERROR)
        return done

    def _run(self, plan: HostPlan) -> list[Change]:
        def commit() -> None:
            self._file.write(plan.entries, [])

        if not self.changes_nothing(plan):
            transaction.run_transaction(plan.changes, self._save, commit, self._abandon)
        return plan.changes

    def _abandon(self, stuck: list[Stuck]) -> None:
        """Record each change that could not be undone as a holding, for later runs to restore."""
        _, holdings, pools = self._entries
        for (knob, before, after, _), _cause in reversed(stuck):
            try:
                knob.check_access()
                found = knob.read()
            except Exception:
                found = after
            if isinstance(knob, Pool):
                node, page_size = map(int, knob.address)
                pool = pools.get(knob.key) or PoolHolding(node, page_size, before, before)
                # Add the difference, because someone else may have added a part of `before`.
                pools[knob.key] = pool._replace(written=pool.written + found - before, recount=True)
            else:
                new = Holding(knob.as_record(), before, found, changed_at=now())
                holdings[knob.key] = holdings.get(knob.key, new)._replace(written=found)
        self._save([])

    def _save(self, journal: list[Change]) -> None:
        self._file.write(self._entries, journal)


def _withdraw_requests(
    holdings: dict[str, Holding], uuid: str, kept: Container[str]
) -> list[Change]:
    """Remove the domain from every holding that is not `kept`, and plan to restore those knobs.

    The holding of a knob on a hung disk stays, so that a later run restores the knob.
    """
    changes: list[Change] = []
    waiting: list[Knob] = []
    for key in reversed(list(holdings)):
        if key in kept or uuid not in holdings[key].requested:
            continue
        holdings[key] = holdings[key].without_request(uuid)
        knob = holdings[key].knob
        if not any(transaction.must_outlast(knob, later) for later in waiting):
            try:
                changes += _plan_restore(holdings, key)
            except Busy:
                waiting.append(knob)
    return changes


def _plan_restore(holdings: dict[str, Holding], key: str) -> list[Change]:
    """Update a stale holding, and return the change that gives its knob the value that is due.

    A knob that someone else has changed is left as it is.
    """
    holding = holdings[key]
    if not holding.is_stale():
        return []
    knob, due = holding.knob, holding.due()
    if knob.exists():
        knob.check_access()
    if holding.requested:
        holdings[key] = holding._replace(written=due, changed_at=now())
    else:
        del holdings[key]
    if not knob.exists():
        return []
    found = knob.read()
    if knob.matches(found, due):
        return []
    if knob.matches(found, holding.written):
        return [Change(knob, found, due)]
    if knob.kind == disk_knobs.CostControl.kind and found.startswith("enable=1 ctrl=user"):
        # Someone has tuned iocost and keeps it on, so the model has to stay as well.
        model_key = disk_knobs.CostModel(*knob.address).key
        if model := holdings.get(model_key):
            holdings[model_key] = model._replace(original=model.written)
    return []
