"""The checks, which turn facts into findings. Nothing in this package reads the host."""

from __future__ import annotations

from vm_iopolicy.doctor.checks import (
    cpu_and_memory,
    enforcement,
    hugepages_1g,
    installation,
    storage,
    udev_and_tuned,
    virtual_devices,
)

CHECKS = [
    *installation.CHECKS,
    *enforcement.CHECKS,
    *udev_and_tuned.CHECKS,
    *storage.CHECKS,
    *virtual_devices.CHECKS,
    *cpu_and_memory.CHECKS,
    *hugepages_1g.CHECKS,
]
