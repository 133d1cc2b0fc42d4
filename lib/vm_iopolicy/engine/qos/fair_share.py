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
    low, high = 0.0, total / min(claim.weight for claim in claims)
    # Floors that add up to the total may exceed it by a rounding error.
    total *= 1 + 1e-12
    for _ in range(60):
        middle = (low + high) / 2
        if sum(min(claim.demand, claim.allowed(middle)) for claim in claims) > total:
            high = middle
        else:
            low = middle
    return high
