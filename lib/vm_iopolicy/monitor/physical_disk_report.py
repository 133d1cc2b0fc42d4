"""Describes a physical disk: its I/O controller, and how its speed compares with its model."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.engine.settings.disk_controllers import BFQ, IOCOST
from vm_iopolicy.host import hung_storage
from vm_iopolicy.host.block import disk_knobs, disks

# `status` does not mention a disk whose speed is within these percentages of its model.
USUAL_PERCENT = range(80, 126)


def controller_of(disk: disks.Disk) -> str | None:
    """Return the controller that the kernel runs on a physical disk."""
    if disk_knobs.iocost_is_on(disk):
        return IOCOST
    with suppress(OSError, hung_storage.Hung):
        if disk_knobs.Scheduler.of(disk).read().startswith(BFQ):
            return BFQ
    return None


def governed_disks() -> list[dict[str, Any]]:
    """Return the disks whose rate the governor controls, as `status --json` prints them."""
    by_number = governor_status.report()
    return [
        {
            "name": disk.name,
            "percent_of_model": measured["rate"],
            "wrong_model": measured.get("wrong_model"),
            "shares_unmet": bool(measured.get("behind")),
        }
        for disk in (disks.physical() if by_number else ())
        if (measured := by_number.get(disk.number))
    ]


def wrong_model(name: str, speed: float) -> str:
    """`speed` is the disk's measured speed divided by the speed in its model."""
    factor = f"{speed:.0f} times faster" if speed > 1 else f"{1 / speed:.0f} times slower"
    remedy = f"correct it in host.yaml, or run: vm-iopolicy calibrate {name}"
    return f"{name} is about {factor} than its model; if that lasts, {remedy}"


def remarks(disk: dict[str, Any]) -> list[str]:
    name, percent, lines = disk["name"], disk["percent_of_model"], []
    if disk["wrong_model"]:
        lines.append(f"warning: {wrong_model(name, disk['wrong_model'])}")
    elif percent not in USUAL_PERCENT:
        lines.append(f"{name} is running at {percent}% of its model's speed")
    if disk["shares_unmet"]:
        lines.append(f"warning: shares are not being met on {name}: requests queue in the disk")
    return lines
