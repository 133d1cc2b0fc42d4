"""Finds this host's hypervisors. Each driver is imported only when it is used.

A Xen dom0 has Xen, and may have QEMU domains of libvirt as well. Every other host has libvirt.
The domains of libvirt's libxl driver count as Xen's.
"""

from __future__ import annotations

from contextlib import suppress
from enum import Enum, auto
from typing import TYPE_CHECKING, TypeVar

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.dom0 import is_dom0
from vm_iopolicy.hypervisors.libvirt import daemon
from vm_iopolicy.util.errors import Refused, Unreachable

if TYPE_CHECKING:
    from collections.abc import Callable

    from vm_iopolicy.hypervisors.migration_driver import MigrationDriver
    from vm_iopolicy.util.paths import Paths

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
    return primary() is Hypervisor.XEN or kernel_files.exists(daemon.DEFINITIONS)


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


def _with_libvirt_if(is_beside_xen: Callable[[], bool]) -> list[Hypervisor]:
    found = [primary()]
    if found == [Hypervisor.XEN] and is_beside_xen():
        found.append(Hypervisor.LIBVIRT)
    return found
