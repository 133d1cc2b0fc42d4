"""The interface that a hypervisor's driver gives to the commands and the service."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from collections.abc import Sequence

    from vm_iopolicy.engine.change_text import PlanStep
    from vm_iopolicy.engine.findings import Finding
    from vm_iopolicy.engine.guest import BlockJob, Guest
    from vm_iopolicy.engine.ledger import Ledger
    from vm_iopolicy.engine.transaction import Change, Stuck
    from vm_iopolicy.policy.runtime.domain_id import DomainId
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import HostSettings
    from vm_iopolicy.policy.store import PolicySet
    from vm_iopolicy.util.knob import Target
    from vm_iopolicy.util.paths import Paths


class DomainPlan(NamedTuple):
    steps: list[PlanStep]
    on_host: list[Change]
    warnings: list[str]


class Inspection(Protocol):
    """Compares the present state of one domain with its policy. It changes nothing."""

    policy: Policy | None
    guest: Guest
    running: bool
    busy: str | None  # Why the domain cannot be changed now, such as "is starting".
    jobs: list[BlockJob]

    def check(self) -> None:
        """Raise Refused if the domain could not start with its policy."""

    def warnings(self) -> list[str]: ...

    def expectations(self) -> list[Finding]:
        """Return the state that each setting will have once it has been applied."""

    def findings(self, ledger: Ledger) -> list[Finding]:
        """Return the state that each setting has now."""

    def leftover_settings(self, ledger: Ledger) -> list[Finding]:
        """Return our settings that are still in place, though the policy no longer has them."""

    def plan_changes(self, ledger: Ledger) -> DomainPlan: ...

    def host_targets(self) -> list[Target]:
        """Return the values that the policy requires of the host's knobs."""

    def devices(self) -> tuple[list[str], list[list[str]]]:
        """Return the name of each disk, and the names of each interface."""


class Partial(NamedTuple):
    """Limits an update to what differs from an earlier policy, so that it repairs no other drift.

    Overrides are added and removed in this way.
    """

    earlier: Policy | None
    repaired: frozenset[str] = frozenset()  # These keys are applied even if they do not differ.
    live_only: bool = False  # Whether the stored definition is left as it is.


class Update(Protocol):
    """The changes that bring one domain in line. `actions.reconcile` makes them."""

    changes: list[Change]  # To the stored definition, and through the hypervisor to the guest.
    edits_definition: bool

    @property
    def inspection(self) -> Inspection: ...

    def steps(self) -> list[PlanStep]:
        """Describe `changes`."""

    def apply_on_host(self) -> list[Change]:
        """Make and log the changes to the host, in a transaction of the ledger. This comes last."""

    def has_guest_stopped(self) -> bool:
        """Whether a failure is explained by the guest having stopped since the inspection."""


class UpdateJournal:
    """Stores the undo records of an update. This base class is for a driver that needs none."""

    def recover(self) -> None:
        """Undo the changes of an update that was interrupted."""

    def note(self, changes: list[Change]) -> None:
        """Store the changes that have begun."""

    def close(self, stuck: list[Stuck]) -> None:
        """Remove the records, except those of the changes that could not be undone."""


class Domain(Protocol):
    name: str
    uuid: str | None
    key: str  # Names the domain's records in the state directory, whether or not it runs.
    id: DomainId

    def set_tags(self, tags: Sequence[str]) -> None:
        """Replace the domain's tags. The caller holds the domain's lock."""

    def has_edited_definition(self) -> bool:
        """Whether its stored definition has a record of our edits."""

    def access(self) -> AbstractContextManager[None]:
        """Turn the hypervisor's errors into ours. Use the domain and its inspections inside it."""

    def is_running(self) -> bool: ...

    def answers(self) -> bool:
        """Whether a running domain can be changed without a long wait for its QEMU."""

    def definition_hash(self) -> int | None:
        """Return a hash of a shut-off domain's definition, or None while the domain runs."""

    def is_untouched(self, paths: Paths) -> bool:
        """Whether the domain has no setting of ours."""

    def inspect(self, policy: Policy | None, host: HostSettings, paths: Paths) -> Inspection: ...

    def journal(self, paths: Paths) -> UpdateJournal: ...

    def plan_update(
        self, policy: Policy | None, host: HostSettings, paths: Paths, partial: Partial | None
    ) -> Update:
        """Inspect the domain and list its changes. Raise an Error if they cannot be made now."""

    def remove_stray_caps(self, paths: Paths) -> None:
        """Remove the caps that came with the domain's definition, and are not this service's."""

    def keep_current_settings(self, host: HostSettings, paths: Paths) -> None:
        """Make sure that the guest keeps the settings it has, after its policy failed to apply.

        It also takes part in the steering that its neighbours need.
        """


class Driver(Protocol):
    title: str
    listing: str  # A hint that tells an administrator where to find the names of the domains.

    def domains(self, host: HostSettings) -> Sequence[Domain]: ...

    def congestion(self) -> str | None:
        """Return why more questions about running domains could block all of its workers."""

    def warnings(self, policies: PolicySet) -> list[str]:
        """Return warnings about definitions that cannot be read, or that have no policy."""

    def tidy(self, policies: PolicySet, paths: Paths, clear_marks: bool = False) -> None:
        """Do the work that belongs to no single domain, such as releasing what gone ones held.

        `clear_marks` also removes the revert marks of domains that no longer exist.
        """
