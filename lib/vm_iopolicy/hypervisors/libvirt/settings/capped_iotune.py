"""Combines a cap of the service with a disk's limit, into the one <iotune> that QEMU can hold."""

from __future__ import annotations

import math
from collections.abc import Mapping

from vm_iopolicy.hypervisors.libvirt.settings.iotune import FORMS, IOTUNE, Iotune, rates_in
from vm_iopolicy.policy.runtime.limit_rates import QEMU_MAXIMUM

# When a total has to be divided between reads and writes, each gets at least this part of it.
LEAST_PART = 0.05
# A limit that someone sets by hand is told from a cap by its value, and such limits are round
# numbers. So a cap is never a multiple of this.
ROUND_NUMBER = 50


def capped(limit: Iotune, cap: Mapping[str, float], read_part: float = 0.5) -> Iotune:
    """Return an <iotune> that keeps a disk within both. `cap` has the policy's keys.

    `read_part` is the part of the disk's I/O that is reads. It matters only if a total meets a rate
    for one direction, because QEMU cannot have both.
    """
    limits, bursts, lengths = (rates_in(limit, form) for form in FORMS)
    found = dict(limit)
    for total in ("iops", "bandwidth"):
        keys = (total, f"read_{total}", f"write_{total}")
        caps = {key: _whole(cap[key]) for key in keys if cap.get(key, math.inf) < QEMU_MAXIMUM}
        if not caps:
            continue
        rates = _lowest(keys, caps, limits, read_part)
        peaks = _lowest(keys, caps, limits | bursts, read_part)
        for key in keys:
            for form in FORMS:
                found.pop(IOTUNE[key] + form, None)
        for key, rate in rates.items():
            found[IOTUNE[key]] = str(rate)
            if key in bursts and rates.keys() == peaks.keys() and peaks[key] > rate:
                found[f"{IOTUNE[key]}_max"] = str(peaks[key])
                found[f"{IOTUNE[key]}_max_length"] = str(lengths.get(key, 1))
    return found


def without_bursts(iotune: Iotune) -> Iotune:
    return {field: value for field, value in iotune.items() if "_max" not in field}


def _lowest(
    keys: tuple[str, str, str], caps: dict[str, int], limits: dict[str, int], read_part: float
) -> dict[str, int]:
    """Return either a total, or rates for the directions, within both the caps and the limits."""
    total, *ways = keys
    rates = {
        key: min(given)
        for key in keys
        if (given := [each[key] for each in (caps, limits) if key in each])
    }
    if total not in rates:
        return rates
    most = rates[total]
    if all(rates.get(way, most) >= most for way in ways):
        return {total: most}
    reads = max(1, round(most * max(LEAST_PART, min(1 - LEAST_PART, read_part))))
    parts = zip(ways, (reads, max(1, most - reads)), strict=True)
    return {way: min(part, rates.get(way, part)) for way, part in parts}


def _whole(rate: float) -> int:
    whole = max(1, round(rate))
    return whole if whole % ROUND_NUMBER else whole - 1
