"""Computes a disk's rates from a limit, which may depend on the disk's size (`per_gib`)."""

from __future__ import annotations

from vm_iopolicy.util.units import GIB

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.setting_types import Limit

# QEMU's THROTTLE_VALUE_MAX, which also bounds a burst's rate times its length.
QEMU_MAXIMUM = 10**15
RATES = ("iops", "read_iops", "write_iops", "bandwidth", "read_bandwidth", "write_bandwidth")


def ceilings(limit: Limit) -> dict[str, int]:
    """Return the limit's fixed rates, which do not depend on the disk's size."""
    return {key: value for key, value in limit.items() if key in RATES}


def as_iops(limit: Limit) -> dict[str, int]:
    """Return how many requests of 4 KiB a second each of the limit's fixed rates allows."""
    return {key: n if "iops" in key else n // 4096 for key, n in ceilings(limit).items()}


def rates(limit: Limit, size: int | None) -> dict[str, int]:
    """Return the rates for a disk of `size` bytes. Without a size, only the fixed rates apply."""
    found = ceilings(limit)
    for key, per_gib in limit.get("per_gib", {}).items() if size else ():
        for_size = max(-(-per_gib * size // GIB), limit.get("floor", {}).get(key, 1))
        found[key] = min(for_size, found.get(key, QEMU_MAXIMUM))
    if "request_size" in limit and any("iops" in key for key in found):
        found["request_size"] = limit["request_size"]
    return found


def burst_above(burst: dict[str, int], limit: Limit, disk_rates: dict[str, int]) -> dict[str, int]:
    """Drop each burst rate that the disk's per-GiB rate already reaches.

    `disk_rates` is the result of `rates`. Besides its rates, a burst has the key "for", which is
    its length in seconds. If only that key is left, there is no burst.
    """
    per_gib = limit.get("per_gib", {})
    kept = {
        key: value
        for key, value in burst.items()
        if key not in per_gib or value > disk_rates.get(key, value)
    }
    return kept if kept.keys() - {"for"} else {}
