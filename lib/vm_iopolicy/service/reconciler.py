"""Brings one domain in line, and remembers its failures so that retries do not come too often."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import TYPE_CHECKING

from vm_iopolicy.actions import reconcile
from vm_iopolicy.actions.warnings import all_warnings
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.host import log
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.service import failures
from vm_iopolicy.state import domain_state
from vm_iopolicy.util.errors import Busy, Gone, Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain, Inspection
    from vm_iopolicy.policy.store import PolicySet

FIRST_RETRY = 1.0
LONGEST_WHEN_BUSY = 15.0
LONGEST_AFTER_FAILURE = 900.0


class _Case:
    """What the service remembers of one domain."""

    def __init__(self) -> None:
        self.epoch = 0  # The keeper's, when the domain was last tended.
        self.retry_at: float | None = None
        self.delay = FIRST_RETRY
        self.failed = False
        self.said: set[str] = set()
        self.settled: int | None = None  # A shut-off domain's stamp, known to be right.


class Keeper:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._cases: dict[str, _Case] = {}
        self._epoch = 0

    def start_afresh(self) -> None:
        """The files or the daemon have changed, so what failed before may work now."""
        self._epoch += 1
        for case in list(self._cases.values()):
            case.retry_at = None

    def keep_only(self, keys: set[str]) -> None:
        for key in set(self._cases) - keys:
            del self._cases[key]

    def retries(self) -> dict[str, float]:
        return {key: at for key, case in list(self._cases.items()) if (at := case.retry_at)}

    def tend(self, domain: Domain, policies: PolicySet) -> None:
        """Different domains may be tended in different threads at once."""
        case = self._cases.setdefault(domain.key, _Case())
        if case.epoch != self._epoch:
            case.epoch, case.delay, case.failed = self._epoch, FIRST_RETRY, False
            case.settled = None
        # A rollback raises events of its own, which must not set off the same failure at once.
        if case.failed and time.monotonic() < (case.retry_at or 0):
            return
        case.retry_at = None
        try:
            with suppress(reconcile.Paused):
                self._repair(domain, policies, case)
            case.delay, case.failed = FIRST_RETRY, False
        except Gone:
            return
        except Busy:
            case.failed = False
            _postpone(case, LONGEST_WHEN_BUSY)
        except Refused as error:
            self._say(domain, case, [str(error)], "refused")
        except Exception as error:
            case.failed = True
            _postpone(case, LONGEST_AFTER_FAILURE)
            message = failures.describe(error)
            self._say(domain, case, [message], "failed")
            domain_state.record_incident(
                self._paths, domain.name, domain.key, "service", message, False
            )

    def _repair(self, domain: Domain, policies: PolicySet, case: _Case) -> None:
        with domain.access():
            stamp = domain.definition_hash()
        # A start that failed leaves a shut-off domain's XML alone, but may leave it a claim.
        if (
            stamp is None
            or stamp != case.settled
            or records.has_ended_in_place(self._paths, domain.name)
            or domain.key in Ledger(self._paths).claims
        ):
            case.settled = None
            steps, inspection = reconcile.reconcile(domain, policies, self._paths, obey_pause=True)
            self._say(domain, case, _shortfalls(inspection) if inspection else [], UNENFORCEABLE)
            if inspection:
                domain_state.clear_incident(self._paths, domain.key, even_refusal=False)
            case.settled = None if steps else stamp

    def _say(self, domain: Domain, case: _Case, messages: list[str], event: str) -> None:
        """Once, not at every sweep."""
        priority = log.WARNING if event == UNENFORCEABLE else log.ERROR
        for message in messages:
            if message not in case.said:
                log.emit(event, message, priority, domain.name)
        case.said = set(messages)


def _postpone(case: _Case, longest: float) -> None:
    case.retry_at = time.monotonic() + min(case.delay, longest)
    case.delay = min(case.delay * 2, longest)


def _shortfalls(inspection: Inspection) -> list[str]:
    unmet = [each.describe() for each in inspection.expectations() if each.state == UNENFORCEABLE]
    return unmet + all_warnings(inspection)
