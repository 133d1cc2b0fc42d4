"""Turns one limit into a cap for each member, device and direction, from what each used. Pure.

The kernel tells what a member has used, and not what it has wanted. So one that fills its cap
counts as wanting any amount. One that is held only by the limit around them all is given a little
room from time to time, to see whether it takes it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from vm_iopolicy.engine.qos.fair_share import Claim, level
from vm_iopolicy.host.cgroup.hierarchy import LOWEST_LIMIT

# A cap is filled at the first part, and stays so at the second for some rounds.
FILLED, NEARLY, ROUNDS_NEARLY = 0.96, 0.85, 3
# Without the headroom, each count that comes out low would be given away for good.
HEADROOM, ROOM, TAKEN = 1.03, 1.15, 1.07
ROUNDS_BETWEEN_OFFERS = 6
ONE = 0.5  # One request in a round, by which any count can be short.

Flow = tuple[str, str]  # A device's number, and a field of io.max.
Caps = dict[str, dict[Flow, int]]


class Member(NamedTuple):
    weight: int
    floor: float
    used: dict[Flow, float]  # A second.

    @property
    def total(self) -> float:
        return sum(self.used.values())


class Divider:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._caps: Caps = {}
        self._totals: dict[str, float] = {}
        self._short: dict[str, int] = {}  # For how many rounds each has only nearly filled its cap.
        self._offered: set[str] = set()
        self._next_offer = 0

    def divide(self, members: dict[str, Member]) -> Caps:
        demands = self._demands(members)
        claims = {name: Claim(m.weight, demands[name], m.floor) for name, m in members.items()}
        common = level(self.limit, claims.values())
        self._totals = {name: member.total for name, member in members.items()}
        self._caps = {}
        for name, member in members.items():
            # Holding the busiest flow to its part holds the total, whether the rest follow or not.
            part = max(member.used.values()) / member.total if member.total else 1
            cap = round(part * min(self.limit, claims[name].allowed(common)))
            self._caps[name] = dict.fromkeys(member.used, max(LOWEST_LIMIT, cap))
        return self._caps

    def _filled(self, members: dict[str, Member]) -> set[str]:
        earlier, self._short = self._short, {}
        for name, member in members.items():
            caps = self._caps.get(name, {})
            fill = max(((member.used.get(f, 0) + ONE) / cap for f, cap in caps.items()), default=0)
            if fill >= NEARLY:
                self._short[name] = 0 if fill >= FILLED else earlier.get(name, ROUNDS_NEARLY) + 1
        return {name for name, rounds in self._short.items() if rounds < ROUNDS_NEARLY}

    def _demands(self, members: dict[str, Member]) -> dict[str, float]:
        used = {name: member.total for name, member in members.items() if member.total}
        growth = {name: n / (self._totals.get(name) or 1e-9) for name, n in used.items()}
        hungry = self._filled(members) | {n for n in self._offered if growth.get(n, 0) >= TAKEN}
        demands = {name: math.inf if name in hungry else used.get(name, 0) for name in members}
        leaders = set()
        if sum(used.values()) >= NEARLY * self.limit:
            # Those that wait for the common limit are served in turns, so they lead together.
            lead = NEARLY * max(used.values())
            leaders = {name for name in used if used[name] + ONE >= lead} - hungry
        self._next_offer -= 1
        is_due = self._next_offer <= 0 or any(growth[name] >= ROOM for name in leaders)
        self._offered = leaders if is_due else set()
        for name in leaders:
            # Caps are whole numbers, so the room has to be enough to move the others'.
            demands[name] = ROOM * used[name] + len(used) / 2 if is_due else HEADROOM * used[name]
        if self._offered:
            self._next_offer = ROUNDS_BETWEEN_OFFERS
        return demands
