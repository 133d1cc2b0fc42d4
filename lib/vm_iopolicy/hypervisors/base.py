"""What the commands and the service need of a hypervisor."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from collections.abc import Sequence

    from vm_iopolicy.engine.change_text import Step
    from vm_iopolicy.engine.findings import Finding
    from vm_iopolicy.engine.guest import Guest
    from vm_iopolicy.engine.ledger import Ledger
    from vm_iopolicy.engine.transaction import Change
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.settings import HostSettings
    from vm_iopolicy.policy.store import PolicySet
    from vm_iopolicy.util.knob import Target
    from vm_iopolicy.util.paths import Paths


class DomainPlan(NamedTuple):
    steps: list[Step]
    on_host: list[Change]
    warnings: list[str]


class Inspection(Protocol):
    """One domain as it stands, beside what its policy asks. Changes nothing."""

    policy: Policy | None
    guest: Guest
    running: bool
    busy: str | None  # What keeps the domain from being changed.

    def check(self) -> None:
        """Raises Refused if the domain could not start with its policy."""

    def warnings(self) -> list[str]: ...

    def expectations(self) -> list[Finding]:
        """How the settings stand once they are applied."""

    def findings(self, ledger: Ledger) -> list[Finding]: ...

    def leftover_settings(self, ledger: Ledger) -> list[Finding]:
        """Settings of ours that the policy no longer names, and that are still in place."""

    def plan_changes(self, ledger: Ledger) -> DomainPlan: ...

    def wants(self) -> list[Target]:
        """Of the host."""

    def devices(self) -> tuple[list[str], list[list[str]]]:
        """The name of each disk, and the names of each interface."""


class Outcome(NamedTuple):
    steps: list[Step]
    inspection: Inspection | None = (
        None  # From before the changes. None for a domain that is left alone.
    )


class Narrow(NamedTuple):
    """Keeps a transaction from repairing what it is not about."""

    earlier: Policy | None  # What this policy asked for too is left as it is,
    repaired: frozenset[str]  # except for these keys.
    live_only: bool = False  # Whether the stored definition is left as it is.


class Domain(Protocol):
    name: str
    uuid: str | None
    key: str  # Names it in notes, whether or not it runs.

    def access(self) -> AbstractContextManager[None]:
        """Turns the hypervisor's errors into ours, for the calls below and those of a survey."""

    def is_running(self) -> bool: ...

    def answers(self) -> bool:
        """Whether a running domain can be changed without a long wait for its QEMU."""

    def stamp(self) -> int | None:
        """A hash of a shut-off domain's definition. None while it runs."""

    def is_untouched(self, paths: Paths) -> bool:
        """Whether the domain has nothing of ours."""

    def inspect(self, policy: Policy | None, host: HostSettings, paths: Paths) -> Inspection: ...

    def reconcile(self, policies: PolicySet, paths: Paths, reverted: bool | None = None) -> Outcome:
        """Brings it in line. `reverted` sets or lifts the mark that keeps it without its policy."""

    def transact(
        self, policy: Policy | None, host: HostSettings, paths: Paths, narrow: Narrow | None = None
    ) -> Outcome:
        """Gives it this policy, for a caller that holds its lock, and within `access`."""


class Driver(Protocol):
    title: str
    listing: str  # Where an administrator finds the names of its domains.

    def domains(self, host: HostSettings) -> Sequence[Domain]: ...

    def congestion(self) -> str | None:
        """Why more questions about running domains could leave the hypervisor with no worker."""

    def warnings(self, policies: PolicySet) -> list[str]:
        """About definitions that cannot be read, or that no policy concerns."""

    def tidy(self, policies: PolicySet, paths: Paths, clear_marks: bool = False) -> None:
        """What concerns no single domain, such as giving back what vanished ones held."""
