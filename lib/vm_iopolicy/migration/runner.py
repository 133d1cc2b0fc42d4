"""Runs a migration's steps. After a failure, it observes both hosts and chooses new steps."""

from __future__ import annotations

import os
import time
import traceback
from contextlib import suppress
from typing import Any

from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.migration_driver import IN_TRANSIT, PAUSED, MigrationDriver
from vm_iopolicy.migration import DIRECT, LUN, decision, preflight
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.decision import BACK, FORWARD, HOLD, Facts, Plan, Step
from vm_iopolicy.migration.events import Reporter
from vm_iopolicy.migration.journal import SOURCE, Journal
from vm_iopolicy.migration.options import Options
from vm_iopolicy.migration.source import Source
from vm_iopolicy.migration.steps import Cancelled, Steps
from vm_iopolicy.migration.transport import Lost, Wire
from vm_iopolicy.storage import iscsi_initiator
from vm_iopolicy.util.errors import Error, NeedsAdministrator, Refused
from vm_iopolicy.util.paths import Paths

RETRY = 3.0  # Seconds between attempts to reach the destination.
STUCK = "stuck"  # The outcome when a failure needs the administrator.


class Runner:
    def __init__(self, paths: Paths, mover: MigrationDriver, name: str, report: Reporter) -> None:
        self.here = Source(paths, mover, name)
        self.here.record = journals.load(paths, name)
        self.steps = Steps(self.here, report, self._is_cancelled)
        self.goal = FORWARD
        self.failure: str | None = None
        self.last: Journal | None = self.here.record
        self.is_aborted = False
        self.must_end = False  # The host is shutting down.
        self._report = report
        self._pursued = FORWARD
        self._next_call = 0.0

    def start(self, options: Options, wire: Wire | None = None) -> str:
        """Run a new migration, and return its outcome.

        If the preflight finds a problem, raise Refused without changing anything.
        """
        here, steps = self.here, self.steps
        steps.hang_up()
        steps.wire = wire or Wire(options.host)
        self._report.step(Step.PREFLIGHT)
        proposal = preflight.propose(here.paths, here.mover, steps.wire, here.name, options)
        if proposal.reasons:
            raise proposal.refusal()
        for warning in proposal.warnings:
            self._report.warning(warning)
        steps.policy, self.failure = proposal.policy, None
        self.last = _journal(proposal)
        here.begin(self.last)
        return self._pursue(Plan(decision.route(proposal.mode), decision.MOVED))

    def resolve(self) -> str:
        """Finish or undo the migration in the journal, and return its outcome."""
        options = self.here.options
        outcome = self._pursue(None)
        if outcome != decision.AGAIN:
            return outcome
        try:
            return self.start(options)
        except Refused as error:
            self.failure = cause(error)
            return decision.STAYED

    def mind_link(self) -> None:
        """Handle a failed iSCSI session, also when the guest's only copy is behind it.

        Another thread calls this often, because the main thread may be waiting for the LUN.
        """
        here = self.here
        here.mind_link()
        journal = here.record
        if not journal or (journal.mode, journal.place) != (DIRECT, LUN) or journal.taken:
            return
        if time.monotonic() < self._next_call or not iscsi_initiator.is_failing(here.link.target):
            return
        wire = Wire(journal.peer)
        try:
            if wire.greet()["boot"] == journal.peer_boot:
                wire.call("revive", here.name, journal.id)
            elif here.record and here.record.peer_boot == journal.peer_boot:
                # The destination has rebooted, so this session can never recover.
                here.evict()
                iscsi_initiator.log_out(here.link.target)
        finally:
            wire.close()
            self._next_call = time.monotonic() + 3 * RETRY

    def _pursue(self, plan: Plan | None) -> str:
        """Perform the plan, or without one, the plan that fits the state of both hosts.

        A failure before the commit starts a rollback. After the commit, the runner tries once more,
        and then only keeps the guest running.
        """
        tries = 0
        while True:
            try:
                self._pursued = self.goal if plan is None else FORWARD
                plan = plan or decision.decide(self._observe(), self._pursued)
                for step in plan.steps:
                    self.steps.perform(step)
                if plan.outcome != decision.WAIT or self.must_end:
                    return plan.outcome
                self._report.step(Step.WAIT)
                self.steps.hang_up()
                time.sleep(RETRY)
            except Exception as error:
                if not isinstance(error, Error | OSError):
                    log.emit("failed", traceback.format_exc(), log.ERROR, self.here.name)
                self.steps.hang_up()
                if not self.here.record:
                    raise
                if isinstance(error, NeedsAdministrator):
                    self.failure = cause(error)
                    return STUCK
                if not isinstance(error, Cancelled):
                    self._report.warning(cause(error))
                    self.failure = self.failure or cause(error)
                    tries += not isinstance(error, Lost)
                    if tries > 2 or (self.goal == HOLD and not isinstance(error, Lost)):
                        return STUCK
                    self._choose_goal(tries)
            plan = None

    def _choose_goal(self, tries: int) -> None:
        journal = self.here.journal
        if journal.place != LUN and not journal.taken:
            self.goal = BACK
        elif tries > 1:
            self.goal = HOLD

    def _is_cancelled(self) -> bool:
        journal = self.here.journal
        if self._pursued != FORWARD or journal.sent or journal.taken:
            return False
        if self.must_end and journal.place != LUN:
            self.goal = BACK
        return self.goal == BACK

    def _observe(self) -> Facts:
        here, journal = self.here, self.here.journal
        seen: dict[str, Any] = {}
        # Ask the destination first. Once it has answered, no earlier request can still act there.
        with suppress(Lost):
            seen = self.steps.there.look(volumes=[*journal.terms["volumes"]])
        there = seen.get("state")
        if there == PAUSED and here.options.suspend and not journal.sent:
            there = IN_TRANSIT
        taken = journal.taken or seen.get("taken", False)
        here.note(taken=taken)
        may_have_left = journal.offered and not here.options.suspend
        return Facts(
            journal.mode,
            here.mover.state(here.name),
            there,
            committed=journal.place == LUN,
            offered=journal.offered,
            sent=journal.sent or (may_have_left and here.mover.has_left(here.name)),
            taken=taken,
            released=journal.released,
            mirroring=seen.get("mirroring", False) if taken else here.is_mirroring(),
            known=seen.get("known", True),
            owned=seen.get("owned", False),
            severed=journal.peer_boot not in (None, seen.get("boot")),
            landed=seen.get("landed", False),
        )


def _journal(proposal: preflight.Proposal) -> Journal:
    options = proposal.options
    return Journal(
        os.urandom(16).hex(),
        SOURCE,
        options.host,
        proposal.mode,
        proposal.guest.as_record(),
        options._asdict(),
        proposal.here,
        terms={
            "volumes": proposal.there,
            "address": proposal.destination["address"],
            "port": proposal.destination["port"],
            "initiator": proposal.initiator,
            "copied": proposal.copied,
        },
        link=options.via,
    )
