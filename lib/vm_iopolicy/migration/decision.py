"""Chooses the steps that resolve a migration, from the state of both hosts. It has no side effects."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from vm_iopolicy.hypervisors.migration_driver import OFF, PAUSED, RUNNING
from vm_iopolicy.migration import DIRECT, PLAIN, VIA


class Step(StrEnum):
    """The values are stored in journals, and printed by --json."""

    # The steps of a migration in which nothing fails.
    PREPARE = "prepare"
    ALLOCATE = "allocate"
    EXPORT = "export"
    ATTACH = "attach"
    EXTEND = "extend"
    COPY = "copy"
    VERIFY = "verify"
    COMMIT = "commit"
    ACTIVATE = "activate"
    HANDOVER = "handover"
    DETACH = "detach"
    OWN = "own"
    CLEAN = "clean"
    # With --via, the destination copies the disks from the LUN to its own volume.
    EXTEND_THERE = "extend-there"
    COPY_THERE = "copy-there"
    VERIFY_THERE = "verify-there"
    COMMIT_THERE = "commit-there"
    # After the commit, an abort copies the disks back to the source.
    EXTEND_BACK = "extend-back"
    COPY_BACK = "copy-back"
    VERIFY_BACK = "verify-back"
    COMMIT_BACK = "commit-back"
    # The other steps of a recovery.
    RECALL = "recall"
    SETTLE = "settle"
    WAKE = "wake"
    EVICT = "evict"
    TAKE = "take"
    REPAIR = "repair"
    RESTORE = "restore"
    REINSTATE = "reinstate"
    DISCARD = "discard"
    CLOSE = "close"
    # The runner reports these two, but they are in no plan and no journal.
    PREFLIGHT = "preflight"
    WAIT = "wait"


# The goals. FORWARD finishes the migration, and BACK undoes it. HOLD only gets the guest running,
# and leaves the choice to the administrator.
FORWARD, BACK, HOLD = "forward", "back", "hold"

# The outcomes of a plan.
MOVED = "moved"
STAYED = "stayed"
STAYED_UNTIDY = "stayed, and the destination has not been cleaned up"
AGAIN = "stayed, and the migration must start again"
WAIT = "waiting for the destination"
HELD = "held"
CONFLICT = "both hosts claim the guest"
FORGOTTEN = "the destination has no record of the migration"

COPY = (Step.EXTEND, Step.COPY, Step.VERIFY, Step.COMMIT)
FETCH = (Step.EXTEND_THERE, Step.COPY_THERE, Step.VERIFY_THERE, Step.COMMIT_THERE)
RETURN = (Step.EXTEND_BACK, Step.COPY_BACK, Step.VERIFY_BACK, Step.COMMIT_BACK)
UNDO = (Step.RESTORE, Step.REINSTATE)
CLEAR = (Step.DISCARD, Step.CLOSE)


class Facts(NamedTuple):
    """What the journals, the hypervisors and device-mapper say on both hosts."""

    mode: str
    here: str  # The guest's state on the source.
    there: str | None  # None if the destination does not answer.
    committed: bool = False  # The data has left the source's disk.
    # The next four are explained in Journal. `taken` is true if either host's journal says so.
    offered: bool = False
    sent: bool = False
    taken: bool = False
    released: bool = False
    # A healthy mirror is running: on the source, or on the destination once `taken` is true.
    mirroring: bool = False
    known: bool = True  # The destination has its journal.
    owned: bool = False  # The destination has no journal, and owns the disks.
    severed: bool = False  # The destination has rebooted since it exported its volume.
    landed: bool = False  # The data is on the destination's own disk.


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    outcome: str


def route(mode: str) -> tuple[Step, ...]:
    """Return the steps of a migration in which nothing fails."""
    if mode == PLAIN:
        return Step.PREPARE, Step.ALLOCATE, Step.HANDOVER, Step.OWN, Step.CLEAN
    start = (Step.PREPARE, Step.ALLOCATE, *_connect(mode), *COPY, Step.ACTIVATE)
    return (
        *start,
        Step.HANDOVER,
        Step.DETACH,
        *(FETCH if mode == VIA else ()),
        Step.OWN,
        Step.CLEAN,
    )


def decide(facts: Facts, goal: str) -> Plan:
    if not (facts.committed or facts.offered or facts.taken):
        return _with_everything_here(facts, goal)
    if facts.there is None:
        # A destination that does not answer may still be working. It has the data, or it may be
        # running the guest, so wait for it.
        may_be_held = facts.mode == VIA and not facts.offered and facts.here != OFF
        return Plan((Step.SETTLE,) if may_be_held else (), WAIT)
    return _of_plain(facts, goal) if facts.mode == PLAIN else _of_two_tier(facts, goal)


def _with_everything_here(facts: Facts, goal: str) -> Plan:
    """Decide for a migration in which the source still has the guest and all of its data."""
    undo = () if facts.released else UNDO
    if facts.there is None:
        return Plan(undo, STAYED_UNTIDY)
    if facts.owned:
        return Plan((), CONFLICT)
    if goal == FORWARD and facts.mirroring and facts.known and not facts.severed:
        steps = route(facts.mode)
        return Plan(steps[steps.index(Step.COPY) :], MOVED)
    return Plan((*undo, *CLEAR), AGAIN if goal == FORWARD else STAYED)


def _of_plain(facts: Facts, goal: str) -> Plan:
    """Each host has its own disks. The source's disks are current until the guest is taken."""
    if not facts.known and (facts.taken or facts.owned or _has_arrived(facts)):
        # Unless the source has recorded `taken`, the guest may have continued to run here.
        return (
            Plan((Step.EVICT, Step.OWN, Step.CLEAN), MOVED) if facts.taken else Plan((), CONFLICT)
        )
    if facts.taken or _has_arrived(facts):
        return Plan((Step.EVICT, Step.TAKE, Step.OWN, Step.CLEAN), MOVED)
    return Plan((Step.RECALL, Step.WAKE, *UNDO, *CLEAR), AGAIN if goal == FORWARD else STAYED)


def _has_arrived(facts: Facts) -> bool:
    """Whether the destination has the guest's current memory.

    Without `sent`, the guest may have resumed on the source. The memory on the destination would
    then be older than the disks.
    """
    return (facts.there == PAUSED and facts.sent) or (facts.there == RUNNING and facts.offered)


def _of_two_tier(facts: Facts, goal: str) -> Plan:
    if not facts.known:
        if facts.taken or facts.owned:
            return Plan((Step.EVICT, Step.DETACH, Step.OWN, Step.CLEAN), MOVED)
        return Plan((), FORGOTTEN)
    if facts.taken or _has_arrived(facts):
        if goal == HOLD:
            return Plan((Step.EVICT, Step.TAKE, Step.DETACH, Step.REPAIR), HELD)
        return Plan((Step.EVICT, Step.TAKE, Step.DETACH, *_rest(facts)), MOVED)

    # A destination that has rebooted has lost writes that the guest believes were done.
    cold = facts.here == OFF or (facts.severed and facts.mode == DIRECT)
    stop = (Step.RECALL, Step.EVICT, Step.DETACH)
    if cold and goal == HOLD:
        return Plan(stop, HELD)
    if cold and goal == FORWARD:
        return Plan(
            (*stop, Step.REPAIR, Step.TAKE, *_rest(facts._replace(mirroring=False))[1:]), MOVED
        )
    steady = (*(stop if cold else (Step.RECALL,)), *_connect(facts.mode), Step.SETTLE, Step.WAKE)
    if goal == BACK:
        return Plan((*steady, *RETURN, *UNDO, *CLEAR), STAYED)
    if goal == HOLD:
        return Plan(steady, HELD)
    steps = route(facts.mode)
    return Plan((*steady, *steps[steps.index(Step.ACTIVATE) :]), MOVED)


def _rest(facts: Facts) -> tuple[Step, ...]:
    """Return the steps that remain once the guest belongs to the destination."""
    if facts.mode == DIRECT or facts.landed:
        return Step.REPAIR, Step.OWN, Step.CLEAN
    return (*(FETCH[1:] if facts.mirroring else (Step.REPAIR, *FETCH)), Step.OWN, Step.CLEAN)


def _connect(mode: str) -> tuple[Step, ...]:
    return (Step.EXPORT, Step.ATTACH) if mode == DIRECT else (Step.ATTACH,)
