"""From what is seen on both hosts to the steps that resolve a migration. Pure."""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.hypervisors.migration_driver import OFF, PAUSED, RUNNING
from vm_iopolicy.migration import DIRECT, PLAIN, VIA

# Goals. HOLD only gets the guest running, and leaves the choice to the administrator.
FORWARD, BACK, HOLD = "forward", "back", "hold"

# What a plan ends in.
MOVED = "moved"
STAYED = "stayed"
STAYED_UNTIDY = "stayed, with the destination still to clear"
AGAIN = "stayed, to be moved afresh"
WAIT = "waiting for the destination"
HELD = "held"
CONFLICT = "both hosts claim the guest"
FORGOTTEN = "the destination has no record of the migration"

COPY = ("extend", "copy", "verify", "commit")
FETCH = tuple(f"{step}-there" for step in COPY)
RETURN = tuple(f"{step}-back" for step in COPY)
UNDO = ("restore", "reinstate")
CLEAR = ("discard", "close")


class Facts(NamedTuple):
    mode: str
    here: str  # The guest's state on the source.
    there: str | None  # And on the destination. None if that does not answer.
    committed: bool = False  # The data has left the source's disk.
    offered: bool = False
    sent: bool = False
    taken: bool = False  # By either host's record.
    released: bool = False
    mirroring: bool = False  # A healthy copy is under way: on the source, or once taken, there.
    known: bool = True  # The destination has its journal.
    owned: bool = False  # It has none, and has the disks as its own.
    severed: bool = False  # It has rebooted since it exported its volume.
    landed: bool = False  # The data is on its own disk.


class Plan(NamedTuple):
    steps: tuple[str, ...]
    outcome: str


def route(mode: str) -> tuple[str, ...]:
    """A migration in which nothing goes wrong."""
    if mode == PLAIN:
        return "prepare", "allocate", "handover", "own", "clean"
    start = ("prepare", "allocate", *_connect(mode), *COPY, "activate")
    return (*start, "handover", "detach", *(FETCH if mode == VIA else ()), "own", "clean")


def decide(facts: Facts, goal: str) -> Plan:
    if not (facts.committed or facts.offered or facts.taken):
        return _with_everything_here(facts, goal)
    if facts.there is None:
        # Unreachable never means dead: the destination has the data, or may be running the guest.
        may_be_held = facts.mode == VIA and not facts.offered and facts.here != OFF
        return Plan(("settle",) if may_be_held else (), WAIT)
    return _of_plain(facts, goal) if facts.mode == PLAIN else _of_two_tier(facts, goal)


def _with_everything_here(facts: Facts, goal: str) -> Plan:
    undo = () if facts.released else UNDO
    if facts.there is None:
        return Plan(undo, STAYED_UNTIDY)
    if facts.owned:
        return Plan((), CONFLICT)
    if goal == FORWARD and facts.mirroring and facts.known and not facts.severed:
        steps = route(facts.mode)
        return Plan(steps[steps.index("copy") :], MOVED)
    return Plan((*undo, *CLEAR), AGAIN if goal == FORWARD else STAYED)


def _of_plain(facts: Facts, goal: str) -> Plan:
    """Each host has disks of its own, and the source's are whole until the guest is taken."""
    if not facts.known and (facts.taken or facts.owned or _has_arrived(facts)):
        # Without the source's own record, the guest may have run on here.
        return Plan(("evict", "own", "clean"), MOVED) if facts.taken else Plan((), CONFLICT)
    if facts.taken or _has_arrived(facts):
        return Plan(("evict", "take", "own", "clean"), MOVED)
    return Plan(("recall", "wake", *UNDO, *CLEAR), AGAIN if goal == FORWARD else STAYED)


def _has_arrived(facts: Facts) -> bool:
    """Without `sent`, the guest may have run on here, and the memory there not fit the disks."""
    return (facts.there == PAUSED and facts.sent) or (facts.there == RUNNING and facts.offered)


def _of_two_tier(facts: Facts, goal: str) -> Plan:
    if not facts.known:
        if facts.taken or facts.owned:
            return Plan(("evict", "detach", "own", "clean"), MOVED)
        return Plan((), FORGOTTEN)
    if facts.taken or _has_arrived(facts):
        if goal == HOLD:
            return Plan(("evict", "take", "detach", "repair"), HELD)
        return Plan(("evict", "take", "detach", *_rest(facts)), MOVED)

    # A destination that has rebooted has lost writes that the guest takes for done.
    cold = facts.here == OFF or (facts.severed and facts.mode == DIRECT)
    stop = ("recall", "evict", "detach")
    if cold and goal == HOLD:
        return Plan(stop, HELD)
    if cold and goal == FORWARD:
        return Plan((*stop, "repair", "take", *_rest(facts._replace(mirroring=False))[1:]), MOVED)
    steady = (*(stop if cold else ("recall",)), *_connect(facts.mode), "settle", "wake")
    if goal == BACK:
        return Plan((*steady, *RETURN, *UNDO, *CLEAR), STAYED)
    if goal == HOLD:
        return Plan(steady, HELD)
    steps = route(facts.mode)
    return Plan((*steady, *steps[steps.index("activate") :]), MOVED)


def _rest(facts: Facts) -> tuple[str, ...]:
    """Once the guest is the destination's."""
    if facts.mode == DIRECT or facts.landed:
        return "repair", "own", "clean"
    return (*(FETCH[1:] if facts.mirroring else ("repair", *FETCH)), "own", "clean")


def _connect(mode: str) -> tuple[str, ...]:
    return ("export", "attach") if mode == DIRECT else ("attach",)
