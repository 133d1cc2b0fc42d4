"""The driver for libvirt's QEMU domains. `hypervisors.base` describes its methods."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING

from vm_iopolicy.engine import ledger, ledger_file
from vm_iopolicy.hypervisors.base import Partial
from vm_iopolicy.hypervisors.libvirt import (
    NAMESPACE,
    block_jobs,
    steering_membership,
    throttle_caps,
)
from vm_iopolicy.hypervisors.libvirt.connection import (
    MOST_OPEN,
    Connection,
    DomainHandle,
    translated,
)
from vm_iopolicy.hypervisors.libvirt.inspection import Inspection
from vm_iopolicy.hypervisors.libvirt.journal import QemuJournal
from vm_iopolicy.hypervisors.libvirt.update import QemuUpdate
from vm_iopolicy.state import capped_domains, domain_files
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import HostSettings
    from vm_iopolicy.policy.store import PolicySet


class Libvirt:
    title = "libvirt"
    listing = "virsh list --all shows them"

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def domains(self, host: HostSettings) -> list[QemuDomain]:
        return [QemuDomain(domain) for domain in self._connection.domains()]

    def congestion(self) -> str | None:
        stuck = [domain.name for domain in self._connection.domains() if domain.is_stuck()]
        return f"the QEMUs of {', '.join(stuck)} do not answer" if len(stuck) >= MOST_OPEN else None

    def warnings(self, policies: PolicySet) -> list[str]:
        return []

    def tidy(self, policies: PolicySet, paths: Paths, clear_marks: bool = False) -> None:
        """Release what is held for domains that libvirt no longer knows, or that have died."""
        listed_at = ledger.now()
        known = {domain.uuid for domain in self._connection.domains()}
        domain_files.remove_stale_records(paths, list(known), xen=False, clear_marks=clear_marks)
        if ledger.Ledger(paths).is_empty():
            return
        with ledger.locked(paths) as locked:
            for key, claim in list(locked.claims.items()):
                is_libvirts = key != domain_files.HOST and not key.startswith(domain_files.XEN)
                # A daemon that has just restarted may not list a guest whose process still runs.
                if is_libvirts and key not in known and not claim.process:
                    locked.release(key, listed_at)


class QemuDomain:
    def __init__(self, domain: DomainHandle) -> None:
        self._domain = domain
        self.name = domain.name
        self.uuid: str | None = domain.uuid
        self.key = domain.uuid
        self.id = domain.id

    def set_tags(self, tags: Sequence[str]) -> None:
        self._domain.set_tags(tags)

    def has_edited_definition(self) -> bool:
        return NAMESPACE in (self._domain.stored_xml() or "")

    def access(self) -> AbstractContextManager[None]:
        return translated()

    def is_running(self) -> bool:
        return bool(self._domain.handle.isActive())

    def answers(self) -> bool:
        return self._domain.answers()

    def definition_hash(self) -> int | None:
        xml = None if self.is_running() else self._domain.stored_xml()
        return hash(xml) if xml else None

    def is_untouched(self, paths: Paths) -> bool:
        domain = self._domain
        domain.refuse_if_stalled()
        # Most domains without a policy are not in the ledger, which is slow to parse.
        may_be_claimed = ledger_file.contains(paths, domain.uuid)
        return (
            not (may_be_claimed and domain.uuid in ledger.Ledger(paths).claims)
            and not self.journal(paths).is_open()
            and not block_jobs.has_record(domain)
            and not any(
                NAMESPACE in (xml or "") for xml in (domain.stored_xml(), domain.live_xml())
            )
        )

    def inspect(self, policy: Policy | None, host: HostSettings, paths: Paths) -> Inspection:
        return Inspection(self._domain, policy, host, paths)

    def journal(self, paths: Paths) -> QemuJournal:
        return QemuJournal(self._domain, paths)

    def plan_update(
        self, policy: Policy | None, host: HostSettings, paths: Paths, partial: Partial | None
    ) -> QemuUpdate:
        return QemuUpdate(self._domain, policy, host, paths, partial)

    def remove_stray_caps(self, paths: Paths) -> None:
        """A snapshot brings caps back, and so does a definition made from a guest's live XML."""
        domain = self._domain
        is_stray = domain.live_has_caps and not capped_domains.is_marked(domain.uuid)
        if is_stray or domain.stored_has_caps:
            with translated(), domain_files.lock(paths, domain.uuid):
                throttle_caps.remove_from_stored(domain)
                if not capped_domains.is_marked(domain.uuid):
                    throttle_caps.remove(domain)

    def keep_current_settings(self, host: HostSettings, paths: Paths) -> None:
        """QEMU's new threads inherit the cgroup and its settings, so only steering is left."""
        with suppress(Error, OSError), translated():
            steering_membership.join_by_default(self._domain, host, paths)
