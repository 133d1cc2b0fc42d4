"""The weights that give guests their minimums on one disk, among those who are using it. Pure."""

from __future__ import annotations

import math
from typing import NamedTuple

from vm_iopolicy.engine.qos.fair_share import Claim, level
from vm_iopolicy.host.cgroup.io_weight import HIGHEST

MARGIN = 1.02
# At each level of the tree, those with no minimum keep the rest. What a disk can promise,
# with the margin, has to fit through three levels.
MOST = 0.975
# The most that rounding up may add to the weights at one level, as a part of their sum.
ROUNDING = 0.005


class Node(NamedTuple):
    cgroup: str
    weight: int
    promised: float = 0  # As a part of the disk.
    children: tuple[Node, ...] = ()

    @property
    def need(self) -> float:
        return MARGIN * self.promised + sum(child.need for child in self.children) / self.most

    @property
    def most(self) -> float:
        return 1 if all(child.need for child in self.children) else MOST


class Boosts(NamedTuple):
    weights: dict[str, int]  # Only those that differ from the policy's.
    shares: dict[str, float]  # When all are busy.


def plan(node: Node, share: float = 1) -> Boosts:
    found = Boosts({}, {node.cgroup: share})
    needs = [child.need for child in node.children]
    if not needs:
        return found
    scale = min(1, node.most * share / sum(needs)) if any(needs) else 1
    claims = [Claim(c.weight, floor=scale * n) for c, n in zip(node.children, needs, strict=True)]
    common = level(share, claims)
    weights = _whole([claim.allowed(common) / common for claim in claims])
    for child, claim, weight in zip(node.children, claims, weights, strict=True):
        if weight != child.weight:
            found.weights[child.cgroup] = weight
        below = plan(child, claim.allowed(common))
        found.weights.update(below.weights)
        found.shares.update(below.shares)
    return found


def _whole(weights: list[float]) -> list[int]:
    """In the same proportions, and within the kernel's range."""
    fractions = sum(abs(weight - round(weight)) > 1e-6 for weight in weights)
    finer = max(1, math.ceil(fractions / ROUNDING / sum(weights)))
    scale = min(finer, HIGHEST / max(weights))
    return [max(1, math.ceil(weight * scale - 1e-6)) for weight in weights]
