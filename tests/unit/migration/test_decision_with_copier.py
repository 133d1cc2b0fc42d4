"""Rules that every plan of a migration with the copier must keep, for every state of the hosts."""

import itertools

import pytest

from tests.unit.migration.test_decision_rules import STATES, having, where
from vm_iopolicy.hypervisors.migration_driver import OFF, PAUSED, RUNNING
from vm_iopolicy.migration import DIRECT, PLAIN, decision
from vm_iopolicy.migration.decision import BACK, FORWARD, HOLD, Observation

FLAGS = ("offered", "sent", "taken", "released", "has_journal", "owned", "was_off", "is_mirrored")


def is_possible(f):
    return not (
        (f.sent and not f.offered)
        or (f.released and (f.offered or f.taken))
        or (f.has_journal and f.owned)
        or (f.destination_state is None and not f.has_journal)
        or (f.is_mirrored and (f.mode == PLAIN or f.was_off))
    )


@pytest.fixture(scope="module")
def cases():
    every = (
        Observation(*states, uses_copier=True, **dict(zip(FLAGS, flags, strict=True)))
        for states in itertools.product((DIRECT, PLAIN), STATES, (*STATES, None))
        for flags in itertools.product((False, True), repeat=len(FLAGS))
    )
    return [
        (observed, goal, decision.decide(observed, goal))
        for observed in filter(is_possible, every)
        for goal in (FORWARD, BACK, HOLD)
    ]


def test_the_old_copy_goes_last_and_only_after_the_commit(cases):
    for observed, before in having(cases, "clean"):
        assert before[-1] == "own", observed
        assert observed.taken or {"take", "handover"} & {*before}, observed


def test_nothing_is_undone_after_the_commit(cases):
    for observed, _, plan in where(cases, lambda f: f.taken):
        assert not {"wake", "reinstate", "recall", "discard"} & {*plan.steps}, observed


def test_a_recovery_commits_only_a_guest_that_has_left_the_source(cases):
    for observed, before in having(cases, "take"):
        has_arrived = observed.destination_state == PAUSED and observed.sent
        assert observed.taken or has_arrived or observed.destination_state == RUNNING, observed
        assert "evict" in before, observed


def test_a_guest_that_has_not_left_never_waits_for_the_destination(cases):
    def is_alone(f):
        return f.destination_state is None and not (f.sent or f.taken or f.released)

    for observed, _, plan in where(cases, is_alone):
        assert plan.steps == ("restore", "wake", "reinstate"), observed


def test_a_guest_is_not_woken_beside_one_that_the_destination_has_kept(cases):
    for observed, before in having(cases, "wake"):
        assert "recall" in before or observed.destination_state in (None, OFF), observed


def test_the_mirror_ends_before_the_export_and_the_other_instance_before_a_wake(cases):
    for observed, before in having(cases, "recall"):
        assert before == (() if observed.released else ("restore",)), observed


def test_a_resumed_copy_gets_a_new_mirror_and_is_compared_again(cases):
    for observed, before in having(cases, "handover"):
        assert before[-2:] == ("copy", "activate") and "discard" not in before, observed
        assert ("mirror" in before) == observed.is_mirrored, observed


def test_an_abort_sends_nothing_further(cases):
    for observed, goal, plan in cases:
        assert goal == FORWARD or not {"copy", "handover"} & {*plan.steps}, observed
