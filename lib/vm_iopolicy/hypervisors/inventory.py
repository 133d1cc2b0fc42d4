"""Lists and selects the domains of all this host's hypervisors, through their drivers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vm_iopolicy.hypervisors.detect import connect_each
from vm_iopolicy.util.errors import Refused, Unreachable

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain, Driver
    from vm_iopolicy.policy.runtime.setting_types import HostSettings
    from vm_iopolicy.policy.store import PolicySet
    from vm_iopolicy.util.paths import Paths

UUID_LENGTH = 36


class Inventory:
    """The drivers of this host's hypervisors, used as one."""

    def __init__(self, drivers: list[Driver]) -> None:
        self.drivers = drivers
        self.title = " or ".join(driver.title for driver in drivers)

    @classmethod
    def connect(cls) -> Inventory:
        return cls(connect_each(_xen_driver, _libvirt_driver))

    def unless_congested(self) -> Inventory:
        """Raise Unreachable if too many QEMUs are stuck.

        Each run of a periodic report could otherwise block one more of libvirtd's workers.
        """
        for driver in self.drivers:
            if reason := driver.congestion():
                raise Unreachable(f"no domain is asked, while {reason}")
        return self

    def domains(self, host: HostSettings) -> list[Domain]:
        found = [domain for driver in self.drivers for domain in driver.domains(host)]
        return sorted(found, key=lambda domain: domain.name)

    def select(self, domains: list[Domain], names: list[str]) -> list[Domain]:
        """Return the domains that have these names or UUIDs, or all if there are no names."""
        chosen: dict[str, Domain] = {}
        for name in names:
            uuid = name.lower() if len(name) == UUID_LENGTH else ""
            found = [domain for domain in domains if domain.name == name]
            found = found or [domain for domain in domains if domain.uuid == uuid]
            if not found:
                raise Refused(f"{self.title} has no domain {name!r}", self.drivers[0].listing)
            chosen |= {domain.key: domain for domain in found}
        return list(chosen.values()) if names else domains

    def select_one(self, domains: list[Domain], name: str) -> Domain:
        domain, *others = self.select(domains, [name])
        if others:
            raise Refused(f"both Xen and libvirt have a domain {name!r}", "rename one of them")
        return domain

    def warnings(self, policies: PolicySet) -> list[str]:
        return [warning for driver in self.drivers for warning in driver.warnings(policies)]

    def tidy(self, policies: PolicySet, paths: Paths, clear_marks: bool = False) -> None:
        for driver in self.drivers:
            driver.tidy(policies, paths, clear_marks)


def _xen_driver() -> Driver:
    from vm_iopolicy.hypervisors.xen.driver import Xen

    return Xen()


def _libvirt_driver() -> Driver:
    from vm_iopolicy.hypervisors.libvirt.connection import Connection
    from vm_iopolicy.hypervisors.libvirt.driver import Libvirt

    return Libvirt(Connection())
