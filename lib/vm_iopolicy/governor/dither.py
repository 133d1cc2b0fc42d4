"""Low limits on requests, out of those that the kernel can hold. Pure.

io.max lets a whole number of requests through in each tenth of a second, and loses the rest, so it
holds 19 a second to 10. Some kernels have a step of 50. A cap in between takes turns at the two
around it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from vm_iopolicy.governor.divider import NEARLY, Caps, Divider, Member
from vm_iopolicy.host.cgroup.hierarchy import iops_around

# From this many steps on, the kernel loses under one percent.
EXACT = 100


class Rationer:
    """A divider whose caps the kernel can hold, and which is shielded from their turns."""

    def __init__(self, limit: int, counts_requests: bool, step_of: Callable[[str], int]) -> None:
        """`step_of` gives the kernel's step for limits on requests, by the device's number."""
        self._step_of = step_of
        self._divider = Divider(limit)
        self._dither = Dither() if counts_requests else None
        self._meant: dict[str, float] = {}
        self._laid: dict[str, int] = {}

    def divide(self, members: dict[str, Member]) -> Caps:
        caps = self._divider.divide({name: self._even(name, m) for name, m in members.items()})
        if not self._dither:
            return caps
        busy = {name for name, member in members.items() if self._has_filled(name, member)}
        self._meant = {name: max(flows.values()) for name, flows in caps.items() if flows}
        devices = {device for flows in caps.values() for device, _ in flows}
        step = max(map(self._step_of, devices), default=1)
        self._laid = self._dither.round(self._meant, busy, step)
        return {name: dict.fromkeys(caps[name], cap) for name, cap in self._laid.items()}

    def _has_filled(self, name: str, member: Member) -> bool:
        cap = min(self._laid.get(name, math.inf), self._meant.get(name, math.inf))
        return max(member.used.values(), default=0) >= NEARLY * cap

    def _even(self, name: str, member: Member) -> Member:
        """What it would have used under the cap that was meant."""
        if not self._has_filled(name, member) or self._meant[name] == self._laid[name]:
            return member
        scale = self._meant[name] / max(member.used.values())
        return member._replace(used={flow: scale * used for flow, used in member.used.items()})


class Dither:
    def __init__(self) -> None:
        self._owed: dict[str, float] = {}

    def round(self, caps: dict[str, float], busy: set[str], step: int) -> dict[str, int]:
        """Of caps that share a limit. The busy ones take opposite turns, to keep their sum."""
        owed, self._owed, found, spare = self._owed, {}, {}, 0.0
        for key, cap in caps.items():
            low, high = (round(cap), round(cap)) if cap >= EXACT * step else iops_around(cap, step)
            due = cap + owed.get(key, 0)
            found[key] = low if key in busy and due + spare < (low + high) / 2 else high
            if key in busy:
                self._owed[key] = max(-step, min(step, due - found[key]))
                spare += cap - found[key]
        return found
