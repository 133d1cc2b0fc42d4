"""The checks, which turn facts into findings. Nothing in this package reads the host."""

from __future__ import annotations

from vm_iopolicy.doctor.checks import (
    conflicts,
    cpu_and_memory,
    devices,
    enforcement,
    hugepages_1g,
    installation,
    storage,
)

CHECKS = [
    *installation.CHECKS,
    *enforcement.CHECKS,
    *conflicts.CHECKS,
    *storage.CHECKS,
    *devices.CHECKS,
    *cpu_and_memory.CHECKS,
    *hugepages_1g.CHECKS,
]
