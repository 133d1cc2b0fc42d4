"""Rules that every plan must keep, for every state of the two hosts, without the copier."""

import itertools
from unittest.mock import Mock

import pytest

from vm_iopolicy.cli import migration_progress
from vm_iopolicy.hypervisors.migration_driver import IN_TRANSIT, OFF, PAUSED, RUNNING
from vm_iopolicy.migration import DIRECT, PLAIN, VIA, decision
from vm_iopolicy.migration.decision import BACK, FORWARD, HOLD, Observation, Step
from vm_iopolicy.migration.source import Source
from vm_iopolicy.migration.steps import Steps

MODES = (DIRECT, VIA, PLAIN)
STATES = (OFF, RUNNING, PAUSED, IN_TRANSIT)
ROLLBACK = {"restore", "reinstate", "discard", "close"}


def is_possible(observed):
    """Leaves out only what the journals cannot say. A guest may be in any state on either host."""
    f, has_left = observed, observed.committed or observed.offered or observed.taken
    return not (
        (f.sent and not f.offered)
        or (f.released and (has_left or f.mirroring))
        or (f.mode == PLAIN and (f.committed or f.mirroring or f.is_on_own_disk or f.has_rebooted))
        or (f.mode != PLAIN and has_left and not f.committed)
        or (f.has_journal and f.owned)
        or (f.is_on_own_disk and not f.has_journal)
        or (f.destination_state is None and (f.is_on_own_disk or not f.has_journal))
    )


@pytest.fixture(scope="module")
def cases():
    flags = [(False, True)] * list(Observation._field_defaults).index("uses_copier")
    every = itertools.starmap(
        Observation, itertools.product(MODES, STATES, (*STATES, None), *flags)
    )
    return [
        (observed, goal, decision.decide(observed, goal))
        for observed in filter(is_possible, every)
        for goal in (FORWARD, BACK, HOLD)
    ]


def having(cases, step):
    """Return each case whose plan has this step, with the steps that come before it."""
    found = [(f, p.steps[: p.steps.index(step)]) for f, _, p in cases if step in p.steps]
    assert found
    return found


def where(cases, condition):
    found = [case for case in cases if condition(case[0])]
    assert found
    return found


def test_the_old_copy_goes_last_and_only_once_the_guest_is_the_destinations(cases):
    for observed, before in having(cases, "clean"):
        assert before[-1] == "own", observed
        assert observed.taken or observed.owned or {"take", "handover"} & {*before}, observed
    for observed, _, plan in cases:
        assert (plan.steps[-1:] == ("clean",)) == (plan.outcome == decision.MOVED), observed


def test_the_data_is_on_the_destinations_own_disk_before_it_owns_it(cases):
    for observed, before in having(
        where(cases, lambda f: f.mode != PLAIN and f.has_journal), "own"
    ):
        assert observed.committed or "commit" in before, observed
        assert observed.mode == DIRECT or observed.is_on_own_disk or "commit-there" in before, (
            observed
        )


@pytest.mark.parametrize("step", sorted(ROLLBACK))
def test_after_the_commit_only_a_copy_back_allows_a_rollback(cases, step):
    for observed, before in having(cases, step):
        assert not observed.committed or "commit-back" in before, observed


def test_a_guest_that_the_destination_has_taken_never_comes_back(cases):
    for observed, _, plan in where(cases, lambda f: f.taken):
        assert not {"recall", "wake", "attach", "export", *ROLLBACK} & {*plan.steps}, observed


def test_an_unreachable_destination_is_waited_for(cases):
    for observed, _, plan in where(
        cases, lambda f: f.destination_state is None and (f.committed or f.offered)
    ):
        assert plan.outcome == decision.WAIT, observed
        assert plan.steps == () or (plan.steps == ("settle",) and not observed.offered), observed


def test_before_the_commit_the_source_rolls_back_without_the_destination(cases):
    alone = where(
        cases, lambda f: f.destination_state is None and not (f.committed or f.offered or f.taken)
    )
    for observed, _, plan in alone:
        assert plan.steps == (() if observed.released else ("restore", "reinstate")), observed


def test_a_guest_is_woken_only_after_it_has_been_recalled(cases):
    for observed, before in having(cases, "wake"):
        assert "recall" in before, observed
        assert not (observed.destination_state == RUNNING and observed.offered), observed


def test_starts_are_allowed_again_only_after_an_offer_has_been_recalled(cases):
    for observed, before in having(cases, "reinstate"):
        assert not observed.offered or "recall" in before, observed


def test_a_guest_ends_here_before_it_is_given_away_or_loses_its_disks(cases):
    for observed, before in having(cases, "take") + having(cases, "detach"):
        assert {"evict", "handover"} & {*before}, observed


def test_memory_that_may_be_stale_is_recalled_and_not_resumed(cases):
    for observed, before in having(cases, "take"):
        is_current = observed.taken or observed.sent or observed.destination_state == RUNNING
        assert is_current or "recall" in before, observed


def test_a_guest_never_runs_on_after_the_destination_has_lost_its_writes(cases):
    lost = where(cases, lambda f: f.mode == DIRECT and f.committed and f.has_rebooted)
    for observed, before in having(lost, "attach") + having(lost, "own"):
        assert "evict" in before, observed


def test_a_copy_is_continued_only_if_nothing_has_disturbed_it(cases):
    for observed, before in having(cases, "copy"):
        assert "extend" in before or (
            observed.mirroring and observed.has_journal and not observed.has_rebooted
        ), observed


@pytest.mark.parametrize("way", ["", "-there", "-back"])
def test_every_commit_follows_a_comparison(cases, way):
    for observed, before in having(cases, f"commit{way}"):
        assert before[-2:] == (f"copy{way}", f"verify{way}"), observed


def test_an_abort_sends_nothing_further(cases):
    for observed, goal, plan in cases:
        assert goal == FORWARD or not {"commit", "handover"} & {*plan.steps}, observed


def test_a_conflict_or_a_forgotten_migration_changes_nothing(cases):
    unresolvable = (decision.CONFLICT, decision.FORGOTTEN)
    assert {plan.steps for _, _, plan in cases if plan.outcome in unresolvable} == {()}


@pytest.mark.parametrize("mode", [DIRECT, VIA, PLAIN])
def test_a_destination_without_its_journal_is_asked_for_nothing_that_needs_one(cases, mode):
    for observed, _, plan in where(cases, lambda f: f.mode == mode and not f.has_journal):
        assert not {"export", "activate", "repair", "handover", "take"} & {*plan.steps}, observed


def test_every_step_can_be_performed_and_described(cases, paths):
    planned = {step for _, _, plan in cases for step in plan.steps}
    planned = planned.union(*map(decision.route, MODES), decision.route(DIRECT, True, True))
    assert planned == set(Steps(Source(paths, None, "db"), Mock(), None).actions)
    assert planned | {Step.PREFLIGHT, Step.WAIT} == set(Step) == set(migration_progress.STEPS)
