"""Turns one limit into a cap for each member, device and direction, from what each used. Pure.

The kernel tells what a member has used, and not what it has wanted. So one that fills its cap
counts as wanting any amount. One that is held only by the limit around them all is given a little
room from time to time, to see whether it takes it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from vm_iopolicy.governor.division import Claim, level

FILLED = 0.85
ROOM = 1.15
TAKEN = 1.07
ROUNDS_BETWEEN_OFFERS = 6

Flow = tuple[str, str]  # A device's number, and a field of io.max.
Caps = dict[str, dict[Flow, float]]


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
        self._offered: dict[str, float] = {}  # What each used when it was given room.
        self._next_offer = 0

    def divide(self, members: dict[str, Member]) -> Caps:
        filled = {name: self._filled(name, member) for name, member in members.items()}
        demands = self._demands(members, filled)
        claims = {name: Claim(m.weight, demands[name], m.floor) for name, m in members.items()}
        common = level(self.limit, claims.values())
        self._caps = {}
        for name, member in members.items():
            allowed = min(self.limit, claims[name].allowed(common))
            flows = [
                Claim(demand=math.inf if flow in filled[name] else used)
                for flow, used in member.used.items()
            ]
            self._caps[name] = dict.fromkeys(member.used, min(allowed, level(allowed, flows)))
        return self._caps

    def _filled(self, name: str, member: Member) -> set[Flow]:
        caps = self._caps.get(name, {})
        return {flow for flow, used in member.used.items() if used >= FILLED * caps.get(flow, 1e30)}

    def _demands(
        self, members: dict[str, Member], filled: dict[str, set[Flow]]
    ) -> dict[str, float]:
        is_full = sum(member.total for member in members.values()) >= FILLED * self.limit
        # The kernel serves those that wait for the common limit in turns, so they lead together.
        lead = max((member.total for member in members.values()), default=0)
        offered, self._offered = self._offered, {}
        self._next_offer -= 1
        demands = {}
        for name, member in members.items():
            demands[name] = member.total
            if filled[name] or member.total >= TAKEN * offered.get(name, math.inf):
                demands[name] = math.inf
            elif is_full and self._next_offer <= 0 and member.total >= FILLED * lead:
                self._offered[name] = member.total
                demands[name] *= ROOM
        if self._offered:
            self._next_offer = ROUNDS_BETWEEN_OFFERS
        return demands
