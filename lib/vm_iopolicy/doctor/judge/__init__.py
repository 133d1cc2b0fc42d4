"""From facts to findings. Nothing here reads the host."""

from __future__ import annotations

from vm_iopolicy.doctor.judge import capacity, devices, gigantic, installation, rivals, storage
from vm_iopolicy.doctor.judge.checks import Check

CHECKS = [
    each
    for module in (installation, rivals, storage, devices, capacity, gigantic)
    for each in vars(module).values()
    if isinstance(each, Check)
]
