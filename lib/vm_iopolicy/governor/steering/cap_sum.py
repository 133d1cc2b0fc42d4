"""Keeps the sum of a host's caps exact with few writes, for when the caps decide the queue.

An error of 2% in that sum adds 40 ms to the latency in a period. But each write of QEMU's throttle
lets a tenth of a second's requests through at once, so writing every cap would add even more.
"""

from __future__ import annotations

from vm_iopolicy.host.cgroup.io_max import LOWEST_LIMIT

# A single cap may be wrong by this fraction, and the sum by SUM_TOLERATED. Either may be wrong by
# one request a second, because the throttles take only whole numbers.
TOLERATED, SUM_TOLERATED = 0.06, 0.002
# A cap that is written may go this far past its part, which saves writing another.
BEYOND = 0.04


def corrected(caps: dict[str, float], parts: dict[str, float]) -> dict[str, float]:
    """Return the caps, with as few of them changed as makes their sum right."""
    found = {
        name: cap if abs(parts[name] - cap) < max(1, TOLERATED * cap) else round(parts[name])
        for name, cap in caps.items()
    }
    missing = sum(parts[name] - cap for name, cap in found.items())
    tolerated = max(1, SUM_TOLERATED * sum(found.values()))
    for name in sorted(found, key=lambda name: parts[name] / found[name], reverse=missing > 0):
        low, high = max(LOWEST_LIMIT, (1 - BEYOND) * parts[name]), (1 + BEYOND) * parts[name]
        step = round(min(high, max(low, found[name] + missing))) - found[name]
        if abs(missing) >= tolerated and abs(missing - step) < abs(missing):
            found[name] += step
            missing -= step
    return found
