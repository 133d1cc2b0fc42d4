"""Chooses a migration's steps from the state of both hosts. It has no side effects."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

from vm_iopolicy.hypervisors.migration_driver import OFF, PAUSED, RUNNING
from vm_iopolicy.migration import DIRECT, PLAIN, VIA


class Step(StrEnum):
    """The values are stored in journals, and printed by --json."""

    # The steps of a migration in which nothing fails.
    PREPARE = "prepare"  # Write both journals, and inhibit the guest's start on both hosts.
    ALLOCATE = "allocate"  # Create the destination's volumes.
    EXPORT = "export"  # Export the destination's volume over iSCSI.
    ATTACH = "attach"  # Log in to the LUN on the source.
    EXTEND = "extend"  # Add the LUN to the guest's inner volume group.
    COPY = "copy"  # Mirror the disks to the LUN.
    VERIFY = "verify"  # Compare the two copies.
    COMMIT = "commit"  # Switch the guest to the new copy.
    ACTIVATE = "activate"  # Activate the disks on the destination.
    HANDOVER = "handover"  # Move the running guest.
    DETACH = "detach"  # Log out of the LUN on the source.
    OWN = "own"  # Give the destination the volumes and the definition.
    CLEAN = "clean"  # Delete the source's copy and its journal.
    MIRROR = "mirror"  # Send the guest's writes to the LUN too, while our copier does the rest.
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
    RECALL = "recall"  # Make sure that the destination never runs the memory that it has.
    SETTLE = "settle"  # Remove any mirror on the source.
    WAKE = "wake"  # Resume the guest on the source.
    EVICT = "evict"  # Destroy the guest's instance on the source.
    TAKE = "take"  # Make the destination the guest's owner.
    REPAIR = "repair"  # Like ACTIVATE, but rewrite the LVM metadata first.
    RESTORE = "restore"  # Put the disks back on the source's volume alone.
    REINSTATE = "reinstate"  # Allow the guest to start on the source again.
    DISCARD = "discard"  # Delete the destination's copy.
    CLOSE = "close"  # Delete the source's journal.
    # The runner reports these two, but they are in no plan and no journal.
    PREFLIGHT = "preflight"
    WAIT = "wait"


# The goals. FORWARD finishes the migration, and BACK undoes it. HOLD only gets the guest running,
# and leaves the choice to the administrator.
FORWARD, BACK, HOLD = "forward", "back", "hold"

# The outcomes of a plan.
MOVED = "moved"
STAYED = "stayed"
STAYED_WITH_LEFTOVERS = "stayed, and the destination has not been cleaned up"
AGAIN = "stayed, and the migration must start again"
WAIT = "waiting for the destination"
HELD = "held"
CONFLICT = "both hosts claim the guest"
FORGOTTEN = "the destination has no record of the migration"

COPY = (Step.EXTEND, Step.COPY, Step.VERIFY, Step.COMMIT)
FETCH = (Step.EXTEND_THERE, Step.COPY_THERE, Step.VERIFY_THERE, Step.COMMIT_THERE)
RETURN = (Step.EXTEND_BACK, Step.COPY_BACK, Step.VERIFY_BACK, Step.COMMIT_BACK)
UNDO = (Step.RESTORE, Step.REINSTATE)
FINISH = (Step.OWN, Step.CLEAN)
CLEAR = (Step.DISCARD, Step.CLOSE)


class Observation(NamedTuple):
    """What the journals, the hypervisors and device-mapper say on both hosts."""

    mode: str
    source_state: str  # The guest's state, such as RUNNING.
    destination_state: str | None  # None if the destination does not answer.
    committed: bool = False  # The data has left the source's disk.
    # The next four are explained in Journal. `taken` is true if either host's journal says so.
    offered: bool = False
    sent: bool = False
    taken: bool = False
    released: bool = False
    # A healthy mirror is running: on the source, or on the destination once `taken` is true.
    mirroring: bool = False
    has_journal: bool = True  # The destination has its journal.
    owned: bool = False  # The destination has no journal, and owns the disks.
    has_rebooted: bool = False  # The destination has rebooted since it exported its volume.
    is_on_own_disk: bool = False  # The data is on the destination's own disk.
    uses_copier: bool = False
    was_off: bool = False  # The guest was shut off at the preflight.
    is_mirrored: bool = False  # The migration mirrors a running guest's two-tier volume.


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    outcome: str


def route(mode: str, uses_copier: bool = False, is_mirrored: bool = False) -> tuple[Step, ...]:
    """Return the steps of a migration in which nothing fails."""
    if uses_copier:
        mirroring = (*_connect(DIRECT), Step.MIRROR) if is_mirrored else ()
        moving = (Step.COPY, Step.ACTIVATE, Step.HANDOVER, *_detach(mode))
        return Step.PREPARE, Step.ALLOCATE, *mirroring, *moving, *FINISH
    if mode == PLAIN:
        return Step.PREPARE, Step.ALLOCATE, Step.HANDOVER, *FINISH
    start = (Step.PREPARE, Step.ALLOCATE, *_connect(mode), *COPY, Step.ACTIVATE)
    return (*start, Step.HANDOVER, Step.DETACH, *(FETCH if mode == VIA else ()), *FINISH)


def decide(observed: Observation, goal: str) -> Plan:
    if observed.uses_copier:
        return _with_copier(observed, goal)
    if not (observed.committed or observed.offered or observed.taken):
        return _before_the_commit(observed, goal)
    if observed.destination_state is None:
        # A destination that does not answer may still be working. It has the data, or it may be
        # running the guest, so wait for it.
        may_be_held = observed.mode == VIA and not observed.offered and observed.source_state != OFF
        return Plan((Step.SETTLE,) if may_be_held else (), WAIT)
    return _of_plain(observed, goal) if observed.mode == PLAIN else _of_two_tier(observed, goal)


def _with_copier(observed: Observation, goal: str) -> Plan:
    """The source's disks are complete until its journal says `taken`, which is the commit.

    The destination never runs the guest before that. A guest arrives there only after the last
    check of the disks has passed, so one that has arrived and has left the source can be taken.
    """
    leave = (Step.EVICT, *_detach(observed.mode))
    undo: tuple[Step, ...] = () if observed.released else (Step.RESTORE, Step.WAKE, Step.REINSTATE)
    if observed.destination_state is None:
        # If the guest has left the source, its memory may be waiting on the destination.
        if observed.taken or observed.sent:
            return Plan((), WAIT)
        return Plan(undo, STAYED_WITH_LEFTOVERS)
    if not observed.has_journal:
        # Unless the destination has the disks, `own` makes the source keep its copies.
        if observed.taken:
            return Plan((*leave, *FINISH), MOVED)
        # With shared storage, only the guest's state shows that the destination has taken it.
        if observed.owned or observed.destination_state != OFF:
            return Plan((), CONFLICT)
        return Plan((*undo, *CLEAR), AGAIN if goal == FORWARD else STAYED)
    if not observed.taken and observed.destination_state == observed.source_state == RUNNING:
        return Plan((), CONFLICT)
    if observed.taken or _has_arrived(observed):
        if goal == HOLD:
            return Plan((Step.EVICT, Step.TAKE), HELD)
        return Plan((Step.EVICT, Step.TAKE, *leave[1:], Step.ACTIVATE, *FINISH), MOVED)
    # The mirror must end before the destination closes its export, and the destination's instance
    # of the guest before this one is resumed.
    undo = (*undo[:1], Step.RECALL, *undo[1:])
    if goal == FORWARD and observed.was_off == (observed.source_state == OFF):
        return Plan((*undo, *route(observed.mode, True, observed.is_mirrored)), MOVED)
    return Plan((*undo, *CLEAR), AGAIN if goal == FORWARD else STAYED)


def _before_the_commit(observed: Observation, goal: str) -> Plan:
    """Decide for a migration in which the source still has the guest and all of its data."""
    undo = () if observed.released else UNDO
    if observed.destination_state is None:
        return Plan(undo, STAYED_WITH_LEFTOVERS)
    if observed.owned:
        return Plan((), CONFLICT)
    can_continue = observed.mirroring and observed.has_journal and not observed.has_rebooted
    if goal == FORWARD and can_continue:
        steps = route(observed.mode)
        return Plan(steps[steps.index(Step.COPY) :], MOVED)
    return Plan((*undo, *CLEAR), AGAIN if goal == FORWARD else STAYED)


def _of_plain(observed: Observation, goal: str) -> Plan:
    """Each host has its own disks. The source's disks are current until the guest is taken."""
    if not observed.has_journal and (observed.taken or observed.owned or _has_arrived(observed)):
        # Unless the source has recorded `taken`, the guest may have continued to run here.
        return Plan((Step.EVICT, *FINISH), MOVED) if observed.taken else Plan((), CONFLICT)
    if observed.taken or _has_arrived(observed):
        return Plan((Step.EVICT, Step.TAKE, *FINISH), MOVED)
    return Plan((Step.RECALL, Step.WAKE, *UNDO, *CLEAR), AGAIN if goal == FORWARD else STAYED)


def _has_arrived(observed: Observation) -> bool:
    """Whether the destination has the guest's current memory.

    Without `sent`, the guest may have resumed on the source. The memory on the destination would
    then be older than the disks.
    """
    return (observed.destination_state == PAUSED and observed.sent) or (
        observed.destination_state == RUNNING and observed.offered
    )


def _of_two_tier(observed: Observation, goal: str) -> Plan:
    if not observed.has_journal:
        if observed.taken or observed.owned:
            return Plan((Step.EVICT, Step.DETACH, *FINISH), MOVED)
        return Plan((), FORGOTTEN)
    if observed.taken or _has_arrived(observed):
        if goal == HOLD:
            return Plan((Step.EVICT, Step.TAKE, Step.DETACH, Step.REPAIR), HELD)
        return Plan((Step.EVICT, Step.TAKE, Step.DETACH, *_remaining_steps(observed)), MOVED)

    # A destination that has rebooted has lost writes that the guest believes were done.
    needs_restart = observed.source_state == OFF or (
        observed.has_rebooted and observed.mode == DIRECT
    )
    stop = (Step.RECALL, Step.EVICT, Step.DETACH)
    if needs_restart and goal == HOLD:
        return Plan(stop, HELD)
    if needs_restart and goal == FORWARD:
        _repair, *remaining = _remaining_steps(observed._replace(mirroring=False))
        return Plan((*stop, Step.REPAIR, Step.TAKE, *remaining), MOVED)
    reconnect = (
        *(stop if needs_restart else (Step.RECALL,)),
        *_connect(observed.mode),
        Step.SETTLE,
        Step.WAKE,
    )
    if goal == BACK:
        return Plan((*reconnect, *RETURN, *UNDO, *CLEAR), STAYED)
    if goal == HOLD:
        return Plan(reconnect, HELD)
    steps = route(observed.mode)
    return Plan((*reconnect, *steps[steps.index(Step.ACTIVATE) :]), MOVED)


def _remaining_steps(observed: Observation) -> tuple[Step, ...]:
    """Return the steps that remain once the guest belongs to the destination."""
    if observed.mode == DIRECT or observed.is_on_own_disk:
        return Step.REPAIR, *FINISH
    return (*(FETCH[1:] if observed.mirroring else (Step.REPAIR, *FETCH)), *FINISH)


def _connect(mode: str) -> tuple[Step, ...]:
    return (Step.EXPORT, Step.ATTACH) if mode == DIRECT else (Step.ATTACH,)


def _detach(mode: str) -> tuple[Step, ...]:
    return () if mode == PLAIN else (Step.DETACH,)
