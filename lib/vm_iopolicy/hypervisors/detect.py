"""This host's hypervisors, and their domains."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from vm_iopolicy.host import kernel
from vm_iopolicy.util.errors import Refused, Unreachable

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain, Driver
    from vm_iopolicy.policy.runtime.settings import HostSettings
    from vm_iopolicy.policy.store import PolicySet
    from vm_iopolicy.util.paths import Paths

UUID_LENGTH = 36


class Inventory:
    def __init__(self, drivers: list[Driver]) -> None:
        self.drivers = drivers
        self.title = " or ".join(driver.title for driver in drivers)

    @classmethod
    def connect(cls) -> Inventory:
        if not kernel.is_dom0():
            return cls([_libvirt()])
        from vm_iopolicy.hypervisors.xen.driver import Xen

        drivers: list[Driver] = [Xen()]
        # Few Xen hosts have QEMU domains as well. Those of libvirt's libxl driver are Xen's.
        with suppress(Refused):
            drivers.append(_libvirt())
        return cls(drivers)

    def unless_congested(self) -> Inventory:
        """For a report that a timer repeats: each run could take one more of libvirtd's workers."""
        for driver in self.drivers:
            if why := driver.congestion():
                raise Unreachable(f"no domain is asked, while {why}")
        return self

    def domains(self, host: HostSettings) -> list[Domain]:
        found = [domain for driver in self.drivers for domain in driver.domains(host)]
        return sorted(found, key=lambda domain: domain.name)

    def select(self, domains: list[Domain], names: list[str]) -> list[Domain]:
        """By name or UUID; all of them if there are no names."""
        chosen: dict[str, Domain] = {}
        for name in names:
            uuid = name.lower() if len(name) == UUID_LENGTH else ""
            found = [each for each in domains if each.name == name]
            found = found or [each for each in domains if each.uuid == uuid]
            if not found:
                raise Refused(f"{self.title} has no domain {name!r}", self.drivers[0].listing)
            chosen |= {each.key: each for each in found}
        return list(chosen.values()) if names else domains

    def warnings(self, policies: PolicySet) -> list[str]:
        return [warning for driver in self.drivers for warning in driver.warnings(policies)]

    def tidy(self, policies: PolicySet, paths: Paths, clear_marks: bool = False) -> None:
        for driver in self.drivers:
            driver.tidy(policies, paths, clear_marks)


def refuse_to_start_libvirtd() -> None:
    """Connecting would, through its socket. On dom0 a connection never does."""
    if not kernel.is_dom0():
        from vm_iopolicy.hypervisors.libvirt.connection import daemon_is_running

        if not daemon_is_running():
            raise Unreachable("libvirtd is not running")


def _libvirt() -> Driver:
    from vm_iopolicy.hypervisors.libvirt.connection import Connection
    from vm_iopolicy.hypervisors.libvirt.driver import Libvirt

    return Libvirt(Connection())
