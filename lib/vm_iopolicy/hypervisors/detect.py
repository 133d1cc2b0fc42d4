"""Finds this host's hypervisors, and their domains. Each driver is imported only when it is used.

A Xen dom0 has Xen, and may have QEMU domains of libvirt as well. Every other host has libvirt.
The domains of libvirt's libxl driver count as Xen's.
"""

from __future__ import annotations

from contextlib import suppress
from enum import Enum, auto
from typing import TYPE_CHECKING, TypeVar

from vm_iopolicy.host import kernel
from vm_iopolicy.host.dom0 import is_dom0
from vm_iopolicy.hypervisors.libvirt import daemon
from vm_iopolicy.util.errors import Refused, Unreachable

if TYPE_CHECKING:
    from collections.abc import Callable

    from vm_iopolicy.hypervisors.base import Domain, Driver
    from vm_iopolicy.hypervisors.migration_driver import MigrationDriver
    from vm_iopolicy.policy.runtime.settings import HostSettings
    from vm_iopolicy.policy.store import PolicySet
    from vm_iopolicy.util.paths import Paths

UUID_LENGTH = 36
T = TypeVar("T")


class Hypervisor(Enum):
    XEN = auto()
    LIBVIRT = auto()


def primary() -> Hypervisor:
    return Hypervisor.XEN if is_dom0() else Hypervisor.LIBVIRT


def available() -> list[Hypervisor]:
    """Return the hypervisors that may be asked now, the primary one first."""
    return _with_libvirt_if(daemon.is_running)


def with_domains() -> list[Hypervisor]:
    """Return the hypervisors that may have domains, even if they cannot be asked now."""
    return _with_libvirt_if(daemon.has_qemu_domains)


def connect_each(xen: Callable[[], T], libvirt: Callable[[], T]) -> list[T]:
    """Call the function of each hypervisor. On dom0, libvirt is left out if it refuses."""
    if primary() is Hypervisor.LIBVIRT:
        return [libvirt()]
    found = [xen()]
    with suppress(Refused):
        found.append(libvirt())
    return found


def is_any_installed() -> bool:
    return primary() is Hypervisor.XEN or kernel.exists(daemon.DEFINITIONS)


def connect_for_migration(paths: Paths) -> MigrationDriver:
    """Return the migration driver of the primary hypervisor."""
    if primary() is Hypervisor.XEN:
        from vm_iopolicy.hypervisors.xen.migrate.driver import XenMigrationDriver

        return XenMigrationDriver(paths)
    from vm_iopolicy.hypervisors.libvirt.migrate.driver import QemuMigrationDriver

    return QemuMigrationDriver(paths)


def refuse_to_start_libvirtd() -> None:
    """Raise Unreachable if connecting would start libvirtd through its socket."""
    if daemon.may_be_started() and not daemon.is_running():
        raise Unreachable("libvirtd is not running")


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

    def warnings(self, policies: PolicySet) -> list[str]:
        return [warning for driver in self.drivers for warning in driver.warnings(policies)]

    def tidy(self, policies: PolicySet, paths: Paths, clear_marks: bool = False) -> None:
        for driver in self.drivers:
            driver.tidy(policies, paths, clear_marks)


def _with_libvirt_if(is_beside_xen: Callable[[], bool]) -> list[Hypervisor]:
    found = [primary()]
    if found == [Hypervisor.XEN] and is_beside_xen():
        found.append(Hypervisor.LIBVIRT)
    return found


def _xen_driver() -> Driver:
    from vm_iopolicy.hypervisors.xen.driver import Xen

    return Xen()


def _libvirt_driver() -> Driver:
    from vm_iopolicy.hypervisors.libvirt.connection import Connection
    from vm_iopolicy.hypervisors.libvirt.driver import Libvirt

    return Libvirt(Connection())
