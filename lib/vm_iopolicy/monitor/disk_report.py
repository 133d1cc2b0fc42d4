"""What `status` and the log say about a disk's speed."""

from __future__ import annotations

from typing import Any

from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.host.block import disks

# A disk within these percentages of its model is not worth a remark.
USUAL_PERCENT = range(80, 126)


def governed_disks() -> list[dict[str, Any]]:
    """As `status --json` prints them."""
    seen = qos_targets.report()
    return [
        {
            "name": disk.name,
            "percent_of_model": found["rate"],
            "wrong_model": found.get("wrong_model"),
            "shares_unmet": bool(found.get("behind")),
        }
        for disk in (disks.physical() if seen else ())
        if (found := seen.get(disk.number))
    ]


def wrong_model(name: str, speed: float) -> str:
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
