"""Divides a rate by weight, where some parties need less than their part or have a minimum."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple


class Party(NamedTuple):
    """One party to the division. It uses at most `demand`, and is allowed at least `floor`."""

    weight: float = 1
    demand: float = math.inf
    floor: float = 0

    def allowed(self, level: float) -> float:
        return max(self.floor, level * self.weight)


def level(total: float, claims: Collection[Party]) -> float:
    """Return the rate for each unit of weight at which the total is used up, or infinity."""
    if sum(claim.demand for claim in claims) <= total:
        return math.inf
    # Floors that add up to the total may exceed it by a rounding error.
    left = total * (1 + 1e-12) - sum(min(claim.floor, claim.demand) for claim in claims)
    if left < 0:
        return 0.0
    # A party's use grows with the level from where it leaves its floor to where it has its demand.
    turns = []
    for weight, demand, floor in claims:
        if demand > floor:
            turns += [(floor / weight, weight), (demand / weight, -weight)]
    reached = growing = 0.0
    for turn, change in sorted(turns):
        needed = growing * (turn - reached)
        if needed > left:
            return reached + left / growing
        reached, left, growing = turn, left - needed, growing + change
    return reached
