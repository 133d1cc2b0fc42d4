"""libvirt's QEMU domains, as the commands and the service see them."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from vm_iopolicy.hypervisors.base import Narrow, Outcome
from vm_iopolicy.hypervisors.libvirt import update
from vm_iopolicy.hypervisors.libvirt.connection import MOST_OPEN, Connection, Domain, translated
from vm_iopolicy.hypervisors.libvirt.inspection import Inspection
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.settings import HostSettings
    from vm_iopolicy.policy.store import PolicySet


class Libvirt:
    title = "libvirt"
    listing = "virsh list --all shows them"

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def domains(self, host: HostSettings) -> list[QemuDomain]:
        return [QemuDomain(domain) for domain in self._connection.domains()]

    def congestion(self) -> str | None:
        stuck = [each.name for each in self._connection.domains() if each.is_stuck()]
        return f"the QEMUs of {', '.join(stuck)} do not answer" if len(stuck) >= MOST_OPEN else None

    def warnings(self, policies: PolicySet) -> list[str]:
        return []

    def tidy(self, policies: PolicySet, paths: Paths, clear_marks: bool = False) -> None:
        update.release_vanished(self._connection, paths, clear_marks)


class QemuDomain:
    def __init__(self, domain: Domain) -> None:
        self._domain = domain
        self.name = domain.name
        self.uuid: str | None = domain.uuid
        self.key = domain.uuid

    def access(self) -> AbstractContextManager[None]:
        return translated()

    def is_running(self) -> bool:
        return bool(self._domain.handle.isActive())

    def answers(self) -> bool:
        return self._domain.answers()

    def stamp(self) -> int | None:
        xml = None if self.is_running() else self._domain.stored_xml()
        return hash(xml) if xml else None

    def is_untouched(self, paths: Paths) -> bool:
        return update.is_untouched(self._domain, paths)

    def inspect(self, policy: Policy | None, host: HostSettings, paths: Paths) -> Inspection:
        return Inspection(self._domain, policy, host, paths)

    def reconcile(self, policies: PolicySet, paths: Paths, reverted: bool | None = None) -> Outcome:
        return update.reconcile(self._domain, policies, paths, reverted)

    def transact(
        self, policy: Policy | None, host: HostSettings, paths: Paths, narrow: Narrow | None = None
    ) -> Outcome:
        return update.transact(self._domain, policy, host, paths, narrow)
