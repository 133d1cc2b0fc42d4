"""Reconciles domains for the service, and retries a failed one at growing intervals."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from vm_iopolicy.actions import reconcile
from vm_iopolicy.actions.warnings import all_warnings
from vm_iopolicy.engine.findings import UNENFORCEABLE
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.host import log
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.service import error_text
from vm_iopolicy.state import domain_files, pause
from vm_iopolicy.util.errors import Busy, Gone, Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain, Inspection
    from vm_iopolicy.policy.store import PolicySet

# In seconds.
FIRST_RETRY = 1.0
LONGEST_DELAY_WHEN_BUSY = 15.0
LONGEST_DELAY_AFTER_FAILURE = 900.0


class _DomainState:
    """What the service remembers of one domain."""

    def __init__(self) -> None:
        self.epoch = 0  # The reconciler's epoch when the domain was last reconciled.
        self.retry_at: float | None = None
        self.delay = FIRST_RETRY
        self.failed = False
        self.logged: set[str] = set()
        # The hash of a shut-off domain's definition, if that definition is known to be right.
        self.verified_hash: int | None = None


class Reconciler:
    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._states: dict[str, _DomainState] = {}
        self._epoch = 0

    def reset_retries(self) -> None:
        """Call this when the files or the daemon have changed: what failed before may work now."""
        self._epoch += 1
        for state in list(self._states.values()):
            state.retry_at = None

    def keep_only(self, keys: set[str]) -> None:
        for key in set(self._states) - keys:
            del self._states[key]

    def retries(self) -> dict[str, float]:
        """Return when each postponed domain is due, by key, on the monotonic clock."""
        return {key: at for key, state in list(self._states.items()) if (at := state.retry_at)}

    def reconcile(self, domain: Domain, policies: PolicySet) -> None:
        """Several threads may call this at once, for different domains."""
        state = self._states.setdefault(domain.key, _DomainState())
        if state.epoch != self._epoch:
            state.epoch, state.delay, state.failed = self._epoch, FIRST_RETRY, False
            state.verified_hash = None
        # A rollback raises events of its own, which must not repeat the same failure at once.
        if state.failed and time.monotonic() < (state.retry_at or 0):
            return
        state.retry_at = None
        try:
            if pause.current(self._paths):
                reconcile.remove_ended_overrides(domain, policies, self._paths)
            else:
                self._repair(domain, policies, state)
            state.delay, state.failed = FIRST_RETRY, False
        except Gone:
            return
        except Busy:
            state.failed = False
            _postpone(state, LONGEST_DELAY_WHEN_BUSY)
        except Refused as error:
            self._log_once(domain, state, [str(error)], "refused")
        except Exception as error:
            state.failed = True
            _postpone(state, LONGEST_DELAY_AFTER_FAILURE)
            message = error_text.describe(error)
            self._log_once(domain, state, [message], "failed")
            domain_files.record_incident(
                self._paths, domain.name, domain.key, "service", message, False
            )

    def _repair(self, domain: Domain, policies: PolicySet, state: _DomainState) -> None:
        with domain.access():
            current_hash = domain.definition_hash()
        # A start that failed leaves a shut-off domain's XML alone, but may leave a claim behind.
        if (
            current_hash is None
            or current_hash != state.verified_hash
            or records.needs_removal(self._paths, domain.name)
            or domain.key in Ledger(self._paths).claims
        ):
            state.verified_hash = None
            steps, inspection = reconcile.reconcile(domain, policies, self._paths)
            self._log_once(
                domain, state, _warnings(inspection) if inspection else [], UNENFORCEABLE
            )
            if inspection:
                domain_files.clear_incident(self._paths, domain.key, even_refusal=False)
            state.verified_hash = None if steps else current_hash
        domain.remove_stray_caps(self._paths)

    def _log_once(
        self, domain: Domain, state: _DomainState, messages: list[str], event: str
    ) -> None:
        """Log only the messages that the previous attempt did not log."""
        priority = log.WARNING if event == UNENFORCEABLE else log.ERROR
        for message in messages:
            if message not in state.logged:
                log.emit(event, message, priority, domain.name)
        state.logged = set(messages)


def _postpone(state: _DomainState, longest: float) -> None:
    state.retry_at = time.monotonic() + min(state.delay, longest)
    state.delay = min(state.delay * 2, longest)


def _warnings(inspection: Inspection) -> list[str]:
    unmet = [
        finding.describe()
        for finding in inspection.expectations()
        if finding.state == UNENFORCEABLE
    ]
    return unmet + all_warnings(inspection)
