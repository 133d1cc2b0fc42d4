"""What all hooks share: whether a failure stops the guest, and how it is reported."""

from __future__ import annotations

import os
import sys

from vm_iopolicy.state import inhibit, overflow
from vm_iopolicy.util.paths import LEDGER, Paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from vm_iopolicy.engine.findings import Finding
    from vm_iopolicy.policy.runtime.resolved import Policy


class Guard:
    """The shell stub is told at once, because it must know even if this process is killed."""

    def __init__(self) -> None:
        self.raised = False
        descriptor = os.environ.pop("VM_IOPOLICY_GUARD_FD", None)
        self._descriptor = int(descriptor) if descriptor else None
        if self._descriptor is not None:
            # The stub reads until the last copy is closed.
            os.set_inheritable(self._descriptor, False)

    def say(self, letter: str) -> None:
        if self._descriptor is not None:
            os.write(self._descriptor, letter.encode())

    def raise_if(self, condition: bool) -> None:
        if condition and not self.raised:
            self.raised = True
            self.say("1")

    def resolve(
        self, find: Callable[[], Policy | None], before_start: bool, lenient: bool = False
    ) -> Policy | None:
        """The domain's policy, with the guard raised as that policy asks unless `lenient`."""
        from vm_iopolicy.util.errors import Refused

        if lenient:
            return find()
        try:
            policy = find()
        except Refused:
            self.raise_if(before_start)
            raise
        if policy:
            refuses = policy.settings.get("on_failure", "refuse") == "refuse"
            self.raise_if(policy.settings.get("strict", False) or (before_start and refuses))
        return policy


def uuid_in(xml: bytes) -> str:
    """Without a parser, which most domains never need."""
    return xml.partition(b"<uuid>")[2].partition(b"</uuid>")[0].decode().strip().lower()


def inhibit_reason(paths: Paths, name: str, guard: Guard) -> str | None:
    """Why the domain must not start here, whatever its policy."""
    why = inhibit.reason(paths, name)
    guard.raise_if(why is not None)
    return why


def binding(
    findings: list[Finding], policy: Policy | None, paths: Paths, name: str
) -> list[Finding]:
    """Those by which a strict policy refuses a start.

    A pending setting is forgiven if an override asks for it, or while one that has ended is not
    lifted yet: the definition then lags through no fault of the guest's.
    """
    from vm_iopolicy.engine.findings import PENDING
    from vm_iopolicy.policy.overrides import records

    lags = records.has_ended_in_place(paths, name)
    return [
        each
        for each in findings
        if each.state != PENDING or not (lags or (policy and policy.is_overridden(each.key)))
    ]


def has_business(paths: Paths, claim: str) -> bool:
    """Whether the ledger has a claim that starts so, or an open journal. It imports no json."""
    try:
        ledger = overflow.read(paths.in_state(LEDGER))
    except FileNotFoundError:
        return False
    return f'"{claim}'.encode() in ledger or b'"journal": []' not in ledger


def report_failure(
    paths: Paths, name: str, key: str, phase: str, error: BaseException, refused: bool
) -> str:
    """To standard error, the journal and `status`. Returns the message."""
    from vm_iopolicy.engine.transaction import cause
    from vm_iopolicy.host import log
    from vm_iopolicy.state import domain_state
    from vm_iopolicy.util.errors import Error

    known = isinstance(error, Error | OSError) or not isinstance(error, Exception)
    message = cause(error) if known else f"{type(error).__name__}: {error}"
    print(f"vm-iopolicy: {name}: {message}", file=sys.stderr)
    log.emit("refused" if refused else "failed", message, log.ERROR, name)
    try:
        domain_state.record_incident(paths, name, key, phase, message, refused)
    except OSError as second:
        print(f"vm-iopolicy: {cause(second)}", file=sys.stderr)
    return message
