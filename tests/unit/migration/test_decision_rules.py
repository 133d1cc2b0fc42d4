"""What no plan may do, whatever is seen."""

import itertools

import pytest

from vm_iopolicy.cli import migration_progress
from vm_iopolicy.hypervisors.migration_driver import IN_TRANSIT, OFF, PAUSED, RUNNING
from vm_iopolicy.migration import DIRECT, PLAIN, VIA, decision
from vm_iopolicy.migration.decision import BACK, FORWARD, HOLD, Facts, Step
from vm_iopolicy.migration.source import Source
from vm_iopolicy.migration.steps import Steps

MODES = (DIRECT, VIA, PLAIN)
STATES = (OFF, RUNNING, PAUSED, IN_TRANSIT)
ROLLBACK = {"restore", "reinstate", "discard", "close"}


def is_possible(facts):
    """Leaves out only what the journals cannot say. A guest may be in any state on either host."""
    f, has_left = facts, facts.committed or facts.offered or facts.taken
    return not (
        (f.sent and not f.offered)
        or (f.released and (has_left or f.mirroring))
        or (f.mode == PLAIN and (f.committed or f.mirroring or f.landed or f.severed))
        or (f.mode != PLAIN and has_left and not f.committed)
        or (f.known and f.owned)
        or (f.landed and not f.known)
        or (f.there is None and (f.landed or not f.known))
    )


@pytest.fixture(scope="module")
def cases():
    flags = [(False, True)] * len(Facts._field_defaults)
    every = itertools.starmap(Facts, itertools.product(MODES, STATES, (*STATES, None), *flags))
    return [
        (facts, goal, decision.decide(facts, goal))
        for facts in filter(is_possible, every)
        for goal in (FORWARD, BACK, HOLD)
    ]


def having(cases, step):
    """With the steps that come before it."""
    found = [(f, p.steps[: p.steps.index(step)]) for f, _, p in cases if step in p.steps]
    assert found
    return found


def where(cases, condition):
    found = [case for case in cases if condition(case[0])]
    assert found
    return found


def test_the_old_copy_goes_last_and_only_once_the_guest_is_the_destinations(cases):
    for facts, before in having(cases, "clean"):
        assert before[-1] == "own", facts
        assert facts.taken or facts.owned or {"take", "handover"} & {*before}, facts
    for facts, _, plan in cases:
        assert (plan.steps[-1:] == ("clean",)) == (plan.outcome == decision.MOVED), facts


def test_the_data_is_on_the_destinations_own_disk_before_it_owns_it(cases):
    for facts, before in having(where(cases, lambda f: f.mode != PLAIN and f.known), "own"):
        assert facts.committed or "commit" in before, facts
        assert facts.mode == DIRECT or facts.landed or "commit-there" in before, facts


@pytest.mark.parametrize("step", sorted(ROLLBACK))
def test_after_the_commit_only_a_copy_back_allows_a_rollback(cases, step):
    for facts, before in having(cases, step):
        assert not facts.committed or "commit-back" in before, facts


def test_a_guest_that_the_destination_has_taken_never_comes_back(cases):
    for facts, _, plan in where(cases, lambda f: f.taken):
        assert not {"recall", "wake", "attach", "export", *ROLLBACK} & {*plan.steps}, facts


def test_unreachable_never_means_dead(cases):
    for facts, _, plan in where(cases, lambda f: f.there is None and (f.committed or f.offered)):
        assert plan.outcome == decision.WAIT, facts
        assert plan.steps == () or (plan.steps == ("settle",) and not facts.offered), facts


def test_before_the_commit_the_source_needs_nobody(cases):
    alone = where(cases, lambda f: f.there is None and not (f.committed or f.offered or f.taken))
    for facts, _, plan in alone:
        assert plan.steps == (() if facts.released else ("restore", "reinstate")), facts


def test_a_guest_is_woken_only_after_it_has_been_recalled(cases):
    for facts, before in having(cases, "wake"):
        assert "recall" in before, facts
        assert not (facts.there == RUNNING and facts.offered), facts


def test_starts_are_allowed_again_only_after_an_offer_has_been_recalled(cases):
    for facts, before in having(cases, "reinstate"):
        assert not facts.offered or "recall" in before, facts


def test_a_guest_ends_here_before_it_is_given_away_or_loses_its_disks(cases):
    for facts, before in having(cases, "take") + having(cases, "detach"):
        assert {"evict", "handover"} & {*before}, facts


def test_memory_that_may_be_stale_is_recalled_and_not_resumed(cases):
    for facts, before in having(cases, "take"):
        is_current = facts.taken or facts.sent or facts.there == RUNNING
        assert is_current or "recall" in before, facts


def test_a_guest_never_runs_on_after_the_destination_has_lost_its_writes(cases):
    lost = where(cases, lambda f: f.mode == DIRECT and f.committed and f.severed)
    for facts, before in having(lost, "attach") + having(lost, "own"):
        assert "evict" in before, facts


def test_a_copy_is_continued_only_if_nothing_has_disturbed_it(cases):
    for facts, before in having(cases, "copy"):
        assert "extend" in before or (facts.mirroring and facts.known and not facts.severed), facts


@pytest.mark.parametrize("way", ["", "-there", "-back"])
def test_every_commit_follows_a_comparison(cases, way):
    for facts, before in having(cases, f"commit{way}"):
        assert before[-2:] == (f"copy{way}", f"verify{way}"), facts


def test_an_abort_sends_nothing_further(cases):
    for facts, goal, plan in cases:
        assert goal == FORWARD or not {"commit", "handover"} & {*plan.steps}, facts


def test_an_impasse_changes_nothing(cases):
    impasses = (decision.CONFLICT, decision.FORGOTTEN)
    assert {plan.steps for _, _, plan in cases if plan.outcome in impasses} == {()}


@pytest.mark.parametrize("mode", [DIRECT, VIA, PLAIN])
def test_a_destination_without_its_journal_is_asked_for_nothing_that_needs_one(cases, mode):
    for facts, _, plan in where(cases, lambda f: f.mode == mode and not f.known):
        assert not {"export", "activate", "repair", "handover", "take"} & {*plan.steps}, facts


def test_every_step_can_be_performed_and_described(cases, paths):
    planned = {step for _, _, plan in cases for step in plan.steps}
    planned = planned.union(*map(decision.route, MODES))
    assert planned == set(Steps(Source(paths, None, "db"), None, None).actions)
    assert planned | {Step.PREFLIGHT, Step.WAIT} == set(Step) == set(migration_progress.STEPS)
