"""Runs a migration's steps. After a failure, it observes both hosts and chooses new steps."""

from __future__ import annotations

import os
import time
import traceback
from contextlib import suppress
from typing import Any

from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.migration_driver import IN_TRANSIT, OFF, PAUSED, MigrationDriver
from vm_iopolicy.migration import DIRECT, LUN, decision, preflight
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.decision import BACK, FORWARD, HOLD, Observation, Plan, Step
from vm_iopolicy.migration.events import Reporter
from vm_iopolicy.migration.handover import Cancelled
from vm_iopolicy.migration.journal import SOURCE, Journal
from vm_iopolicy.migration.options import Options
from vm_iopolicy.migration.proposal import Proposal
from vm_iopolicy.migration.source import Source
from vm_iopolicy.migration.steps import Steps
from vm_iopolicy.migration.transport import PeerConnection, PeerUnreachable
from vm_iopolicy.storage import iscsi_initiator
from vm_iopolicy.util.errors import Error, NeedsAdministrator, Refused, cause
from vm_iopolicy.util.paths import Paths

RETRY = 3.0  # Seconds between attempts to reach the destination.
INTERRUPTIONS = 3  # How often a copy goes on by itself after its connection has broken.
STUCK = "stuck"  # The outcome when a failure needs the administrator.


class Runner:
    """One run of a worker. The worker's signal handlers set `goal`, `is_aborted` and `must_end`."""

    def __init__(self, paths: Paths, driver: MigrationDriver, name: str, report: Reporter) -> None:
        self.source = Source(paths, driver, name)
        self.source.record = journals.load(paths, name)
        self.steps = Steps(self.source, report, self._is_cancelled)
        self.goal = FORWARD
        self.failure: str | None = None
        # The summary needs the journal after it has been deleted.
        self.last: Journal | None = self.source.record
        self.is_aborted = False
        self.must_end = False  # The host is shutting down.
        self._report = report
        self._current_goal = FORWARD
        self._next_call = 0.0

    def start(self, options: Options, connection: PeerConnection | None = None) -> str:
        """Run a new migration, and return its outcome.

        If the preflight finds a problem, raise Refused without changing anything.
        """
        source, steps = self.source, self.steps
        steps.disconnect()
        steps.connection = connection or PeerConnection(options.host)
        self._report.step(Step.PREFLIGHT)
        proposal = preflight.propose(
            source.paths, source.driver, steps.connection, source.name, options
        )
        preflight.refuse_unused_mappings([proposal])
        if proposal.reasons:
            raise proposal.refusal()
        for warning in proposal.warnings:
            self._report.warning(warning)
        steps.policy, steps.is_resumed, self.failure = proposal.policy, False, None
        self.last = _journal(proposal)
        source.begin(self.last)
        route = decision.route(proposal.mode, proposal.uses_copier, proposal.is_mirrored)
        return self._run_plan(Plan(route, decision.MOVED))

    def resolve(self) -> str:
        """Finish or undo the migration in the journal, and return its outcome."""
        options = self.source.options
        outcome = self._run_plan(None)
        if outcome != decision.AGAIN:
            return outcome
        try:
            return self.start(options)
        except Refused as error:
            self.failure = cause(error)
            return decision.STAYED

    def check_link(self) -> None:
        """Handle a failed iSCSI session, also when the guest's only copy is behind it.

        Another thread calls this often, because the main thread may be waiting for the LUN.
        """
        source = self.source
        source.check_link()
        journal = source.record
        if not journal or (journal.mode, journal.place) != (DIRECT, LUN) or journal.taken:
            return
        if time.monotonic() < self._next_call or not iscsi_initiator.is_failing(source.link.target):
            return
        connection = PeerConnection(journal.peer)
        try:
            if connection.hello()["boot"] == journal.peer_boot:
                connection.call("revive", source.name, journal.id)
            elif source.record and source.record.peer_boot == journal.peer_boot:
                # The destination has rebooted, so this session can never recover.
                source.evict()
                iscsi_initiator.log_out(source.link.target)
        finally:
            connection.close()
            self._next_call = time.monotonic() + 3 * RETRY

    def _run_plan(self, plan: Plan | None) -> str:
        """Perform the plan, or without one, the plan that fits the state of both hosts.

        A failure before the commit starts a rollback. After the commit, the runner tries once more,
        and then only keeps the guest running.
        """
        tries = interruptions = 0
        while True:
            try:
                self._current_goal = self.goal if plan is None else FORWARD
                self.steps.is_resumed |= plan is None
                plan = plan or decision.decide(self._observe(), self._current_goal)
                for step in plan.steps:
                    self.steps.perform(step)
                if plan.outcome != decision.WAIT or self.must_end:
                    return plan.outcome
                self._report.step(Step.WAIT)
                self.steps.disconnect()
                time.sleep(RETRY)
            except Exception as error:
                if not isinstance(error, Error | OSError):
                    log.emit("failed", traceback.format_exc(), log.ERROR, self.source.name)
                self.steps.disconnect()
                if not self.source.record:
                    raise
                if isinstance(error, NeedsAdministrator):
                    self.failure = cause(error)
                    return STUCK
                if not isinstance(error, Cancelled):
                    self._report.warning(cause(error))
                    self.failure = self.failure or cause(error)
                    tries += not isinstance(error, PeerUnreachable)
                    if tries > 2 or (self.goal == HOLD and not isinstance(error, PeerUnreachable)):
                        return STUCK
                    interruptions += isinstance(error, PeerUnreachable)
                    may_go_on = self.source.journal.uses_copier and interruptions <= INTERRUPTIONS
                    if not (may_go_on and isinstance(error, PeerUnreachable)):
                        self._choose_goal(tries)
            plan = None

    def _choose_goal(self, tries: int) -> None:
        journal = self.source.journal
        if journal.place != LUN and not journal.taken:
            self.goal = BACK
        elif tries > 1:
            self.goal = HOLD

    def _is_cancelled(self) -> bool:
        journal = self.source.journal
        if self._current_goal != FORWARD or journal.sent or journal.taken:
            return False
        if self.must_end and journal.place != LUN:
            self.goal = BACK
        return self.goal == BACK

    def _observe(self) -> Observation:
        source, journal = self.source, self.source.journal
        remote: dict[str, Any] = {}
        # Ask the destination first. Once it has answered, no earlier request can still act there.
        with suppress(PeerUnreachable):
            remote = self.steps.destination.look(**self.steps.new_disks)
        destination_state = remote.get("state")
        if destination_state == PAUSED and source.options.suspend and not journal.sent:
            destination_state = IN_TRANSIT
        taken = journal.taken or remote.get("taken", False)
        source.update_journal(taken=taken)
        may_have_left = journal.offered and not source.options.suspend
        return Observation(
            journal.mode,
            source.driver.state(source.name),
            destination_state,
            committed=journal.place == LUN,
            offered=journal.offered,
            sent=journal.sent or (may_have_left and source.driver.has_left(source.name)),
            taken=taken,
            released=journal.released,
            mirroring=remote.get("mirroring", False) if taken else source.is_mirroring(),
            has_journal=remote.get("known", True),
            owned=remote.get("owned", False),
            has_rebooted=journal.peer_boot not in (None, remote.get("boot")),
            is_on_own_disk=remote.get("landed", False),
            uses_copier=journal.uses_copier,
            was_off=journal.manifest.state == OFF,
            is_mirrored=journal.is_mirrored,
        )


def _journal(proposal: Proposal) -> Journal:
    """Return the source's first journal for this migration."""
    options = proposal.options
    return Journal(
        os.urandom(16).hex(),
        SOURCE,
        options.host,
        proposal.mode,
        proposal.guest.as_record(),
        options._asdict(),
        proposal.source_volumes,
        terms={
            "volumes": proposal.destination_volumes,
            "address": proposal.reply["address"],
            "port": proposal.reply["port"],
            "initiator": proposal.initiator,
            "copied": proposal.copied,
            "renames": proposal.renames,
        },
        link=options.via,
        images=proposal.image_records,
    )
