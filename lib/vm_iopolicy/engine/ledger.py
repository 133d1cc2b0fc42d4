"""What we have changed on the host, for which domains, and what was there before.

A claim is a running or starting domain. A holding is a knob with its original value and the
domains that want it; it is put back when the last of them goes. The journal is in the same file,
so one rename both commits a transaction and clears its undo records. Nothing here outlives a boot.
"""

from __future__ import annotations

import json
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from vm_iopolicy.engine import transaction
from vm_iopolicy.engine.guest import Guest, PageRequirement
from vm_iopolicy.engine.ledger_file import LedgerFile
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.settings import hugepage_pools
from vm_iopolicy.engine.settings.hugepage_pools import Records
from vm_iopolicy.engine.transaction import Change, Stuck
from vm_iopolicy.host import log
from vm_iopolicy.host.affinity import Affinity
from vm_iopolicy.host.block import deadline_aging, queues
from vm_iopolicy.host.cgroup import hierarchy, jobs
from vm_iopolicy.host.cgroup.io_weight import PlainWeight, UnitWeight
from vm_iopolicy.host.hugepages import Pool
from vm_iopolicy.host.ioprio import IoPriority
from vm_iopolicy.host.net import open_vswitch, shaping
from vm_iopolicy.host.processes import Process
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Busy, RolledBack
from vm_iopolicy.util.knob import Knob, Target, Value
from vm_iopolicy.util.paths import Paths

# Release 0.4.0 fails on a ledger with a kind that it does not know. See ClassWait for a way round.
KNOBS: dict[str, type[Knob]] = {
    knob.kind: knob
    for knob in (
        queues.Scheduler,
        queues.ReadAhead,
        queues.CostModel,
        queues.CostControl,
        UnitWeight,
        IoPriority,
        Pool,
        PlainWeight,
        Affinity,
        queues.LoopDirect,
        hierarchy.Folder,
        hierarchy.Member,
        hierarchy.Limit,
        shaping.ToGuest,
        shaping.FromGuest,
        open_vswitch.ToGuest,
        open_vswitch.FromGuest,
        jobs.Accounting,
        *qos_targets.KINDS,
    )
}
# A hypervisor's own, imported by whoever meets one in the ledger.
FOREIGN_KNOBS = {"qdisk-direct": "vm_iopolicy.host.block.qdisk.Direct"}


class HostPlan(NamedTuple):
    changes: list[Change]
    claims: Records
    holdings: Records


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def lock(paths: Paths, deadline: float = files.LOCK_DEADLINE) -> files.Lock:
    return files.Lock(paths.in_state("locks", "host"), deadline)


@contextmanager
def locked(paths: Paths) -> Iterator[Ledger]:
    """The ledger, rid of whatever killed processes and vanished domains have left.

    Hooks wait for this lock, so its holder must never call the hypervisor.
    """
    with lock(paths):
        ledger = Ledger(paths)
        ledger.recover()
        yield ledger


class Ledger:
    """Anyone may read it and plan with it; changing anything takes `locked`."""

    def __init__(self, paths: Paths) -> None:
        self._file = LedgerFile(paths, _is_known)
        self.claims: Records = self._file.claims
        self.holdings: Records = self._file.holdings

    def plan(
        self, guest: Guest, wants: Sequence[Target], demands: Sequence[PageRequirement] = ()
    ) -> HostPlan:
        """What it takes for the guest to have just these. `demands` are for a guest's start."""
        claims, holdings = self._copy()
        wanted = {want.knob.key: want for want in self._admitted(guest, wants)}
        changes = _drop_wants(holdings, guest.uuid, wanted)
        for key, (knob, value) in wanted.items():
            found = knob.read()
            fresh = {"knob": knob.as_record(), "original": found, "wants": {}, "at": 0}
            holding = holdings.setdefault(key, fresh)
            holding["wants"][guest.uuid] = value
            holding["written"] = knob.merge(value, list(holding["wants"].values()))
            if not knob.matches(found, holding["written"]):
                knob.check_access()
                changes.append(Change(knob, found, holding["written"]))
                holding["at"] = now()
        changes.sort(key=lambda change: change.knob.undo_last and change.knob.key not in wanted)

        earlier = claims.pop(guest.uuid, None)
        same_run = earlier if guest.running else None
        pages: Records = same_run["pages"] if same_run else {}
        under_way = same_run and same_run["process"]
        if guest.process and not under_way:
            pages = hugepage_pools.in_hand(guest.process, list(pages))
        if wanted or pages or demands:
            claims[guest.uuid] = (same_run or {}) | {
                "name": guest.name,
                "process": guest.process and list(guest.process),
                "pid_file": guest.pid_file,
                "since": same_run["since"] if same_run else now(),
                "pages": pages,
            }
        if demands or (earlier and earlier["pages"] and not under_way):
            changes += hugepage_pools.plan(claims, holdings, guest.uuid, list(demands))
        return HostPlan(changes, claims, holdings)

    def apply(
        self, guest: Guest, wants: Sequence[Target], demands: Sequence[PageRequirement] = ()
    ) -> list[Change]:
        if guest.process and not guest.process.alive():
            return []
        try:
            return self._carry_out(self.plan(guest, wants, demands))
        except RolledBack:
            # The kernel may find no pages on the nodes that the guest merely prefers.
            relaxed = [demand.relaxed() for demand in demands]
            if relaxed == list(demands):
                raise
            return self._carry_out(self.plan(guest, wants, relaxed))

    def release(self, uuid: str, claimed_before: float | None = None) -> list[Change]:
        """Gives back all that the domain holds.

        Whoever saw the domain shut off passes the time of looking: it may have started since.
        """
        claim = self.claims.get(uuid)
        if not claim or (claimed_before is not None and claim["since"] >= claimed_before):
            return []
        del self.claims[uuid]
        for holding in self.holdings.values():
            holding.get("wants", {}).pop(uuid, None)
            if "wants" not in holding and holding["knob"][2] in claim["pages"]:
                holding["recount"] = True
        self._save([])
        return self._tidy()

    def recover(self) -> None:
        self._file.remove_drafts()
        if journal := self._file.journal:
            begun = [Change(knob_of(step), step["before"], step["after"]) for step in journal]
            self._abandon(transaction.undo(begun, self._save))
            log.emit("recovered", "undid the changes of an interrupted run", log.WARNING)
        for uuid, claim in list(self.claims.items()):
            if claim["process"] and not Process(*claim["process"]).alive():
                self.release(uuid)
        self._tidy()

    def is_open(self) -> bool:
        return bool(self._file.journal)

    def leftovers(self) -> list[Knob]:
        """Knobs that no domain wants, and that have not been put back."""
        sizes = {size for claim in self.claims.values() for size in claim["pages"]}
        return [
            knob_of(holding)
            for holding in self.holdings.values()
            if not (holding["wants"] if "wants" in holding else holding["knob"][2] in sizes)
        ]

    def held_for(self, uuid: str) -> list[Knob]:
        return [want.knob for want in self.targets_of(uuid)]

    def targets_of(self, uuid: str) -> list[Target]:
        held = (each for each in self.holdings.values() if uuid in each.get("wants", ()))
        return [Target(knob_of(each), each["wants"][uuid]) for each in held]

    def has_weights(self) -> bool:
        kinds = (UnitWeight.kind, PlainWeight.kind, queues.CostControl.kind)
        return any(each["knob"][0] in kinds and each["wants"] for each in self.holdings.values())

    def value_for(self, knob: Knob, uuid: str) -> Value:
        return self.holdings.get(knob.key, {}).get("wants", {}).get(uuid)

    def agreed(self, want: Target) -> Value:
        wishes = self.holdings.get(want.knob.key, {}).get("wants", {})
        return want.knob.merge(want.value, [*wishes.values(), want.value])

    def changed_at(self, knob: Knob) -> float:
        return float(self.holdings.get(knob.key, {}).get("at", 0))

    def _admitted(self, guest: Guest, wants: Sequence[Target]) -> Sequence[Target]:
        """A running guest that asks for more than can be promised keeps what it was promised."""
        if not qos_targets.overbooking(self.holdings, wants):
            return wants
        earlier = [
            w for w in self.targets_of(guest.uuid) if isinstance(w.knob, qos_targets.Reservation)
        ]
        return [
            want for want in wants if not isinstance(want.knob, qos_targets.Reservation)
        ] + earlier

    def _tidy(self) -> list[Change]:
        """One transaction a knob, so that one that is stuck holds up nothing else."""
        done = []
        stuck: list[Knob] = []
        due = {key: knob_of(each) for key, each in self.holdings.items() if _is_excess(each)}
        last_first = list(due.items())[::-1]
        for key, knob in sorted(last_first, key=lambda each: each[1].undo_last):
            if any(transaction.carries(knob, later) for later in stuck):
                continue
            claims, holdings = self._copy()
            try:
                done += self._carry_out(HostPlan(_give_back(holdings, key), claims, holdings))
            except Busy:
                stuck.append(knob)
            except Exception as error:
                stuck.append(knob)
                log.emit("failed", transaction.cause(error), log.ERROR)
        # Counting reads every guest's memory map, which is too much to do at every lock.
        if self.leftovers() or any("recount" in holding for holding in self.holdings.values()):
            claims, holdings = self._copy()
            try:
                changes = hugepage_pools.plan(claims, holdings, "", [])
                done += self._carry_out(HostPlan(changes, claims, holdings))
            except Exception as error:
                log.emit("failed", transaction.cause(error), log.ERROR)
        return done

    def _carry_out(self, settlement: HostPlan) -> list[Change]:
        def commit() -> None:
            self._file.write(settlement.claims, settlement.holdings, [])
            self.claims, self.holdings = settlement.claims, settlement.holdings

        if settlement != ([], self.claims, self.holdings):
            transaction.run_transaction(settlement.changes, self._save, commit, self._abandon)
        return settlement.changes

    def _abandon(self, stuck: list[Stuck]) -> None:
        """What could not be undone becomes a holding, which later runs try to put back."""
        for (knob, before, after, _), _cause in reversed(stuck):
            fresh = {"knob": knob.as_record(), "original": before, "written": before}
            try:
                knob.check_access()
                found = knob.read()
            except Exception:
                found = after
            if knob.kind == Pool.kind:
                holding = self.holdings.setdefault(knob.key, fresh)
                # By the difference, since part of `before` may be someone else's addition.
                holding |= {"written": holding["written"] + found - before, "recount": True}
            else:
                fresh |= {"wants": {}, "at": now()}
                self.holdings.setdefault(knob.key, fresh)["written"] = found
        self._save([])

    def _copy(self) -> tuple[Records, Records]:
        claims, holdings = json.loads(json.dumps([self.claims, self.holdings]))
        return claims, holdings

    def _save(self, journal: list[Change]) -> None:
        self._file.write(self.claims, self.holdings, [change.as_record() for change in journal])


def _is_known(record: dict[str, Any]) -> bool:
    return record["knob"][0] in KNOBS or record["knob"][0] in FOREIGN_KNOBS


def knob_of(record: dict[str, Any]) -> Knob:
    kind, *address = record["knob"]
    if kind == deadline_aging.ClassWait.kind and address[-1] == deadline_aging.TUNABLE:
        return deadline_aging.ClassWait(*address)
    if kind not in KNOBS:
        module, _, name = FOREIGN_KNOBS[kind].rpartition(".")
        KNOBS[kind] = getattr(__import__(module, fromlist=[name]), name)
    return KNOBS[kind](*address)


def _due(holding: dict[str, Any]) -> Value:
    """The value for the domains that are left, or the original."""
    wishes = list(holding["wants"].values())
    return knob_of(holding).merge(holding["written"], wishes) if wishes else holding["original"]


def _is_excess(holding: dict[str, Any]) -> bool:
    return "wants" in holding and (not holding["wants"] or _due(holding) != holding["written"])


def _drop_wants(holdings: Records, uuid: str, kept: Container[str]) -> list[Change]:
    """A value on a hung disk stays on record, and a later run puts it back."""
    changes: list[Change] = []
    waiting: list[Knob] = []
    for key, holding in reversed(list(holdings.items())):
        if key in kept or holding.get("wants", {}).pop(uuid, None) is None:
            continue
        if not any(transaction.carries(knob_of(holding), later) for later in waiting):
            try:
                changes += _give_back(holdings, key)
            except Busy:
                waiting.append(knob_of(holding))
    return changes


def _give_back(holdings: Records, key: str) -> list[Change]:
    holding = holdings[key]
    if not _is_excess(holding):
        return []
    knob, written, due = knob_of(holding), holding["written"], _due(holding)
    if knob.exists():
        knob.check_access()
    if holding["wants"]:
        holding |= {"written": due, "at": now()}
    else:
        del holdings[key]
    if not knob.exists():
        return []
    found = knob.read()
    if knob.matches(found, due):
        return []
    if knob.matches(found, written):
        return [Change(knob, found, due)]
    if knob.kind == queues.CostControl.kind and found.startswith("enable=1 ctrl=user"):
        # Someone has tuned our controller and keeps it on, so its model is theirs as well.
        if model := holdings.get(queues.CostModel(*knob.address).key):
            model["original"] = model["written"]
    return []
