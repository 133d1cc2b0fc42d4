"""Keeps the sum of a host's caps exact with few writes, for when the caps decide the queue.

An error of 2% in that sum adds 40 ms to the latency in a period. But each write of QEMU's throttle
lets a tenth of a second's requests through at once, so writing every cap would add even more.
"""

from __future__ import annotations

# A single cap may be wrong by this fraction, and the sum by SUM_TOLERATED. Either may be wrong by
# one request a second, because the throttles take only whole numbers.
TOLERATED, SUM_TOLERATED = 0.05, 0.002


def corrected(caps: dict[str, float], parts: dict[str, float]) -> dict[str, float]:
    """Return the caps, with as few of them set to their parts as makes their sum right."""
    found = {
        name: cap if abs(parts[name] - cap) < max(1, TOLERATED * cap) else round(parts[name])
        for name, cap in caps.items()
    }
    missing = sum(parts[name] - cap for name, cap in found.items())
    tolerated = max(1, SUM_TOLERATED * sum(found.values()))
    for name in sorted(found, key=lambda name: parts[name] / found[name], reverse=missing > 0):
        step = round(parts[name]) - found[name]
        if abs(missing) >= tolerated and abs(missing - step) < abs(missing):
            found[name] += step
            missing -= step
    return found
