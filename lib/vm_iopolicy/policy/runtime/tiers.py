"""Limits that follow a disk's size."""

from __future__ import annotations

from vm_iopolicy.util.units import GIB

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.settings import Limit

# QEMU's THROTTLE_VALUE_MAX, which also bounds a burst's rate times its length.
QEMU_MAXIMUM = 10**15
RATES = ("iops", "read_iops", "write_iops", "bandwidth", "read_bandwidth", "write_bandwidth")


def ceilings(limit: Limit) -> dict[str, int]:
    return {key: value for key, value in limit.items() if key in RATES}


def small_requests(limit: Limit) -> dict[str, int]:
    """How many requests of 4 KiB a second each of its ceilings lets through."""
    return {key: n if "iops" in key else n // 4096 for key, n in ceilings(limit).items()}


def rates(limit: Limit, size: int | None) -> dict[str, int]:
    """For a disk of this many bytes. Where that is unknown, the ceilings are all that is left."""
    found = ceilings(limit)
    for key, each in limit.get("per_gib", {}).items() if size else ():
        earned = max(-(-each * size // GIB), limit.get("floor", {}).get(key, 1))
        found[key] = min(earned, found.get(key, QEMU_MAXIMUM))
    if "request_size" in limit and any("iops" in key for key in found):
        found["request_size"] = limit["request_size"]
    return found


def burst_above(burst: dict[str, int], limit: Limit, held: dict[str, int]) -> dict[str, int]:
    """A disk that has earned as much as its burst needs none. `held` is from `rates`."""
    earned = limit.get("per_gib", {})
    kept = {
        key: value
        for key, value in burst.items()
        if key not in earned or value > held.get(key, value)
    }
    return kept if kept.keys() - {"for"} else {}
