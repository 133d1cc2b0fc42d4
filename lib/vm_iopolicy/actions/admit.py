"""Decides whether a guest that has a policy may start. Every hook and script uses this module.

A hook first checks that the domain is not inhibited (see `hooks.guard`). It then creates an
`Admission`, calls `resolve` and `check`, applies the policy, and passes any error to `report`.

A failure stops the guest in these cases, and never during a pause:

- Before the guest runs: its files are invalid, or its policy is strict or has `on_failure: refuse`.
- Once the guest runs: its policy is strict, and the same policy was strict before the start.
"""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress

from vm_iopolicy.actions.admission_record import AdmissionRecord
from vm_iopolicy.engine.findings import PENDING, Finding, refuse_unless_met
from vm_iopolicy.host import log
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import disk_full_fallback, domain_files, inhibit, pause
from vm_iopolicy.util.errors import Error, Refused, cause
from vm_iopolicy.util.light_typing import TYPE_CHECKING, Protocol
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from collections.abc import Callable

    from vm_iopolicy.policy.runtime.domain_id import DomainId
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.store import PolicySet

# Two of libvirt's phases. The guest runs in `started`, and in no other phase that admits it.
PREPARE, STARTED = "prepare", "started"


class Guard(Protocol):
    """A failure of the hook stops the guest only after the guard has been armed."""

    is_armed: bool

    def arm(self) -> None: ...


class Start(Protocol):
    """What a hypervisor knows about one start of a guest."""

    name: str
    policy: Policy | None
    hint_if_pending: str

    def check(self) -> None:
        """Raise Refused if the policy asks for something impossible, strict or not."""

    def expectations(self) -> list[Finding]:
        """Return the state that each setting will have once the guest runs."""


class Admission:
    """The decisions of one call of a hook or script."""

    def __init__(
        self,
        paths: Paths,
        policies: PolicySet,
        guard: Guard,
        domain: DomainId,
        key: str,
        phase: str,
    ) -> None:
        """`key` names the domain's records. `phase` is libvirt's, or the kind of a Xen script."""
        self.paths = paths
        self.policies = policies
        self.guard = guard
        self.domain = domain
        self.name = domain.name
        self.key = key
        self.phase = phase
        self.policy: Policy | None = None
        self.is_reverted = domain_files.is_reverted(paths, key)
        self.is_paused = pause.current(paths) is not None
        self._may_refuse = not self.is_paused
        self._has_fallen_back = False

    @property
    def is_strict(self) -> bool:
        return self._may_refuse and _is_strict(self.policy)

    def resolve(self, may_fall_back: Callable[[], bool] = lambda: True) -> Policy | None:
        """Find the domain's policy, and arm the guard if a failure must stop the guest.

        This raises Refused if the domain's files are invalid. During a pause the guest starts
        anyway, so it gets the policy of its valid files instead, if `may_fall_back` agrees.
        """
        record = AdmissionRecord(self.paths, self.policies, self.name, self.key)
        is_running = self.phase == STARTED
        if is_running and not record.consume():
            self._may_refuse = False
        is_refusable = self._may_refuse and not is_running
        try:
            self.policy = self.policies.resolve(self.domain, self.is_reverted)
        except Refused as error:
            if is_refusable:
                self.guard.arm()
            if not (self.is_paused and may_fall_back()):
                raise
            self.report(error)
            self._has_fallen_back = True
            self.policy = self.policies.resolve_best_effort(self.domain)
        if self.is_strict or (is_refusable and _refuses_on_failure(self.policy)):
            self.guard.arm()
        if self.phase == PREPARE:
            record.save(self.is_strict)
        return self.policy

    def check(self, start: Start) -> None:
        """Raise Refused if the guest must not start with its policy."""
        if not self.is_paused:
            _check(start, self.paths, self.is_strict)

    def report(self, error: BaseException) -> str:
        """Report a failure on standard error, in the journal and to `status`. Return its text."""
        is_expected = isinstance(error, Error | OSError) or not isinstance(error, Exception)
        message = cause(error) if is_expected else f"{type(error).__name__}: {error}"
        refused = self.guard.is_armed
        print(f"vm-iopolicy: {self.name}: {message}", file=sys.stderr)
        log.emit("refused" if refused else "failed", message, log.ERROR, self.name)
        try:
            domain_files.record_incident(
                self.paths, self.name, self.key, self.phase, message, refused
            )
        except OSError as second:
            print(f"vm-iopolicy: {cause(second)}", file=sys.stderr)
        return message

    def succeeded(self, keep_recent: float = 0) -> None:
        """Clear the domain's last incident, if the guest has got its whole policy."""
        if not self._has_fallen_back:
            clear_incident(self.paths, self.key, keep_recent)


def would_admit(start: Start, paths: Paths) -> bool:
    """Whether a hook would admit the guest. The service asks this when it does a script's work."""
    if inhibit.reason(paths, start.name):
        return False
    try:
        if not pause.current(paths):
            _check(start, paths, _is_strict(start.policy))
    except Refused:
        return False
    return True


def clear_incident(paths: Paths, key: str, keep_recent: float = 0) -> None:
    """Clear the domain's last incident, unless it is from the last `keep_recent` seconds.

    This never fails: under `strict`, an error would kill a guest that has all of its policy.
    """
    with suppress(OSError):
        recorded_at = os.path.getmtime(
            disk_full_fallback.locate(paths.record(domain_files.INCIDENTS, key))
        )
        if not keep_recent or time.time() - recorded_at > keep_recent:
            domain_files.clear_incident(paths, key)


def _check(start: Start, paths: Paths, is_strict: bool) -> None:
    start.check()
    if is_strict:
        refuse_unless_met(_binding_findings(start, paths), start.hint_if_pending)


def _binding_findings(start: Start, paths: Paths) -> list[Finding]:
    """Return the findings that can block a strict start.

    A pending setting does not block it if an override asks for that setting, or while an override
    has ended and has not been removed yet. The definition is then out of date because of us.
    """
    policy = start.policy
    has_ended_override = records.needs_removal(paths, start.name)
    return [
        finding
        for finding in start.expectations()
        if finding.state != PENDING
        or not (has_ended_override or (policy and policy.is_overridden(finding.key)))
    ]


def _is_strict(policy: Policy | None) -> bool:
    return bool(policy and policy.settings.get("strict"))


def _refuses_on_failure(policy: Policy | None) -> bool:
    return bool(policy and policy.settings.get("on_failure", "refuse") == "refuse")
