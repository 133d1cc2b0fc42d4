"""Approximates low IOPS caps with the values that the kernel enforces exactly. It does no I/O.

io.max lets a whole number of requests through in each tenth of a second and drops the remainder, so
a limit of 19 a second allows only 10. Some kernels have a step of 50. A cap between two steps
therefore alternates between them.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from vm_iopolicy.governor.divider import NEARLY, Caps, Divider, Member
from vm_iopolicy.host.cgroup.io_max import iops_around

# With a cap of this many steps or more, the kernel's rounding loses less than one percent.
EXACT = 100
# Each write of a cap restarts the kernel's count, which costs the member about one request. At most
# this many requests a second are made up for. A larger shortfall has another cause.
MOST_MADE_UP = 1.0


class DitheredDivider:
    """Wraps a `Divider`: dithers its caps, and hides the effect of that from it."""

    def __init__(self, limit: int, counts_requests: bool, step_of: Callable[[str], int]) -> None:
        """`step_of` gives the kernel's step for limits on requests, by the device's number."""
        self._step_of = step_of
        self._divider = Divider(limit)
        self._dither = Dither() if counts_requests else None
        self._ideal: dict[str, float] = {}
        self._written: dict[str, int] = {}

    def divide(self, members: dict[str, Member]) -> Caps:
        caps = self._divider.divide(
            {name: self._undithered(name, m) for name, m in members.items()}
        )
        if not self._dither:
            return caps
        busy = {name for name, member in members.items() if self._has_filled(name, member)}
        for name in busy:
            self._dither.make_up(name, self._written[name] - max(members[name].used.values()))
        self._ideal = {name: max(flows.values()) for name, flows in caps.items() if flows}
        devices = {device for flows in caps.values() for device, _ in flows}
        step = max(map(self._step_of, devices), default=1)
        self._written = self._dither.round(self._ideal, busy, step)
        return {name: dict.fromkeys(caps[name], cap) for name, cap in self._written.items()}

    def _has_filled(self, name: str, member: Member) -> bool:
        cap = min(self._written.get(name, math.inf), self._ideal.get(name, math.inf))
        return max(member.used.values(), default=0) >= NEARLY * cap

    def _undithered(self, name: str, member: Member) -> Member:
        """Return the member with what it would have used under the ideal cap."""
        if not self._has_filled(name, member) or self._ideal[name] == self._written[name]:
            return member
        most = max(member.used.values())
        # Reads and writes on one device slow down together. A less busy device keeps its rate.
        held = {device for (device, _), used in member.used.items() if used >= NEARLY * most}
        scale = self._ideal[name] / most
        return member._replace(
            used={flow: n * (scale if flow[0] in held else 1) for flow, n in member.used.items()}
        )


class Dither:
    def __init__(self) -> None:
        self._error: dict[str, float] = {}

    def make_up(self, key: str, shortfall: float) -> None:
        """Count the difference between a member's last cap and its use as a rounding error."""
        bounded = max(-MOST_MADE_UP, min(MOST_MADE_UP, shortfall))
        self._error[key] = self._error.get(key, 0) + bounded

    def round(self, caps: dict[str, float], busy: set[str], step: int) -> dict[str, int]:
        """Round caps that share a limit. Busy members round in opposite ways, to keep the sum."""
        error, self._error, found, spare = self._error, {}, {}, 0.0
        for key, cap in caps.items():
            low, high = (round(cap), round(cap)) if cap >= EXACT * step else iops_around(cap, step)
            due = cap + error.get(key, 0)
            found[key] = low if key in busy and due + spare < (low + high) / 2 else high
            if key in busy:
                self._error[key] = max(-step, min(step, due - found[key]))
                spare += cap - found[key]
        return found
