"""Keeps a stored end time the same distance away when somebody sets the clock.

End times are stored as times of day, because they outlast a reboot. Each record also has a stamp,
from which a reader in the same boot can tell how far the clock has been set since.
"""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def stamp() -> dict[str, Any]:
    return {"boot": _boot_id(), "booted_at": _booted_at()}


def since(earlier: dict[str, Any] | None) -> int:
    """Return the seconds by which the clock has been set forward. 0.4.0 stored no stamp."""
    step = round(_booted_at() - earlier["booted_at"]) if earlier else 0
    return step if earlier and step and earlier["boot"] == _boot_id() else 0


def _booted_at() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
        return file.read().strip()
