"""Finds out about libvirtd without connecting to it, because a connection would start it."""

from __future__ import annotations

from vm_iopolicy.host import kernel_files, processes
from vm_iopolicy.host.dom0 import is_dom0
from vm_iopolicy.host.processes import Process

DEFINITIONS = "/etc/libvirt/qemu"
STATUS_FILES = "/run/libvirt/qemu"


def process() -> Process | None:
    return processes.from_pid_file("/run/libvirtd.pid")


def is_running() -> bool:
    return process() is not None


def may_be_started() -> bool:
    """Not on dom0: libvirtd's unit conflicts with xendomains, which would stop Xen's guests."""
    return not is_dom0()


def has_qemu_domains() -> bool:
    """Whether libvirt has stored the definition or the status of any QEMU domain."""
    names = kernel_files.entries(DEFINITIONS) + kernel_files.entries(STATUS_FILES)
    return any(name.endswith(".xml") for name in names)
