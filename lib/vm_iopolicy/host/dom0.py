"""Tells whether this host is Xen's dom0."""

from __future__ import annotations

from vm_iopolicy.host import kernel_files

XENFEAT_DOM0 = 1 << 11


def is_dom0() -> bool:
    """Return whether this is Xen's dom0. /proc/xen is mounted only once Xen's service runs."""
    if "control_d" in (kernel_files.read_optional("/proc/xen/capabilities") or ""):
        return True
    features = kernel_files.read_optional("/sys/hypervisor/properties/features")
    return bool(int(features or "0", 16) & XENFEAT_DOM0)
