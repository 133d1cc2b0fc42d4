"""Divides one shared limit into a cap for each member, device and direction. It does no I/O.

The kernel counts what a member has used, not what it would have used without a cap. So a member
that fills its cap is assumed to want any amount. A member that is held back only by the shared
limit itself is offered a little more from time to time, to see whether it takes it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from vm_iopolicy.engine.qos.fair_share import Party, level
from vm_iopolicy.host.cgroup.io_max import LOWEST_LIMIT

# A cap counts as filled when a member uses FILLED of it. It still counts as filled for
# CYCLES_NEARLY cycles while the member uses NEARLY of it.
FILLED, NEARLY, CYCLES_NEARLY = 0.96, 0.85, 3
# Factors of a member's use. It normally keeps HEADROOM, because otherwise every count that comes
# out low would shrink its part for good. An offer gives it ROOM, and counts as accepted when its
# use grows by TAKEN.
HEADROOM, ROOM, TAKEN = 1.03, 1.15, 1.07
CYCLES_BETWEEN_OFFERS = 6
ONE_REQUEST = 0.5  # One request in a cycle, as a rate. Any count can be short by this much.

Flow = tuple[str, str]  # A device's number, and a field of io.max.
Caps = dict[str, dict[Flow, int]]


class Member(NamedTuple):
    weight: int
    floor: float
    used: dict[Flow, float]  # Per second.

    @property
    def total(self) -> float:
        return sum(self.used.values())


class Divider:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._caps: Caps = {}
        self._totals: dict[str, float] = {}
        # For how many cycles each member has only nearly filled its cap.
        self._nearly_filled: dict[str, int] = {}
        self._offered: set[str] = set()
        self._next_offer = 0

    def divide(self, members: dict[str, Member]) -> Caps:
        demands = self._demands(members)
        claims = {name: Party(m.weight, demands[name], m.floor) for name, m in members.items()}
        common = level(self.limit, claims.values())
        self._totals = {name: member.total for name, member in members.items()}
        self._caps = {}
        for name, member in members.items():
            # Capping the busiest flow at its part limits the member's total, whether or not its
            # other flows slow down with it.
            part = max(member.used.values()) / member.total if member.total else 1
            cap = round(part * min(self.limit, claims[name].allowed(common)))
            self._caps[name] = dict.fromkeys(member.used, max(LOWEST_LIMIT, cap))
        return self._caps

    def _filled(self, members: dict[str, Member]) -> set[str]:
        """Return the members that fill their caps."""
        earlier, self._nearly_filled = self._nearly_filled, {}
        for name, member in members.items():
            caps = self._caps.get(name, {})
            fill = max(
                ((member.used.get(f, 0) + ONE_REQUEST) / cap for f, cap in caps.items()), default=0
            )
            if fill >= NEARLY:
                self._nearly_filled[name] = (
                    0 if fill >= FILLED else earlier.get(name, CYCLES_NEARLY) + 1
                )
        return {name for name, cycles in self._nearly_filled.items() if cycles < CYCLES_NEARLY}

    def _demands(self, members: dict[str, Member]) -> dict[str, float]:
        """Estimate how much each member would use if it could."""
        used = {name: member.total for name, member in members.items() if member.total}
        growth = {name: n / (self._totals.get(name) or 1e-9) for name, n in used.items()}
        wanting_more = self._filled(members) | {
            n for n in self._offered if growth.get(n, 0) >= TAKEN
        }
        demands = {
            name: math.inf if name in wanting_more else used.get(name, 0) for name in members
        }
        leaders = set()
        if sum(used.values()) >= NEARLY * self.limit:
            # Members that wait for the shared limit are served in turn, so they use about the same,
            # and more than the others.
            lead = NEARLY * max(used.values())
            leaders = {name for name in used if used[name] + ONE_REQUEST >= lead} - wanting_more
        self._next_offer -= 1
        is_due = self._next_offer <= 0 or any(growth[name] >= ROOM for name in leaders)
        self._offered = leaders if is_due else set()
        for name in leaders:
            # Caps are whole numbers, so the offer has to be large enough to change the others'
            # caps.
            demands[name] = ROOM * used[name] + len(used) / 2 if is_due else HEADROOM * used[name]
        if self._offered:
            self._next_offer = CYCLES_BETWEEN_OFFERS
        return demands
