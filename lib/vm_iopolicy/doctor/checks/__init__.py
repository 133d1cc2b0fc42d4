"""From facts to findings. Nothing here reads the host."""

from __future__ import annotations

from vm_iopolicy.doctor.checks import (
    capacity,
    conflicts,
    devices,
    hugepages_1g,
    installation,
    storage,
)
from vm_iopolicy.doctor.checks.base import Check

CHECKS = [
    each
    for module in (installation, conflicts, storage, devices, capacity, hugepages_1g)
    for each in vars(module).values()
    if isinstance(each, Check)
]
