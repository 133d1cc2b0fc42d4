"""Computes the weights that give guests their minimums among the cgroups that use one disk."""

from __future__ import annotations

import math
from typing import NamedTuple

from vm_iopolicy.engine.qos.fair_share import Party, level
from vm_iopolicy.host.cgroup.io_weight import HIGHEST

MARGIN = 1.02  # A guest is given this much more than its minimum.
# At each level of the tree, minimums get at most this fraction, and the other cgroups keep the
# rest. What a disk can reserve, times the margin, must fit through three levels.
MOST = 0.975
# The most that rounding up may add to the weights at one level, as a fraction of their sum.
ROUNDING = 0.005


class Node(NamedTuple):
    cgroup: str
    weight: int
    reserved: float = 0  # Its minimum, as a fraction of the disk.
    children: tuple[Node, ...] = ()

    @property
    def need(self) -> float:
        """The fraction of the disk that the minimums in this cgroup and beneath it need."""
        return MARGIN * self.reserved + sum(child.need for child in self.children) / self.most

    @property
    def most(self) -> float:
        """The fraction of this cgroup's share that may go to its children's minimums."""
        return 1 if all(child.need for child in self.children) else MOST


class WeightPlan(NamedTuple):
    weights: dict[str, int]  # By cgroup. Only those that differ from the policy's weights.
    shares: dict[str, float]  # By cgroup, as fractions of the disk when all are busy.


def plan(node: Node, share: float = 1) -> WeightPlan:
    """Return the weights and shares beneath a cgroup that gets `share` of the disk."""
    found = WeightPlan({}, {node.cgroup: share})
    needs = [child.need for child in node.children]
    if not needs:
        return found
    scale = min(1, node.most * share / sum(needs)) if any(needs) else 1
    claims = [Party(c.weight, floor=scale * n) for c, n in zip(node.children, needs, strict=True)]
    common = level(share, claims)
    weights = _as_integers([claim.allowed(common) / common for claim in claims])
    for child, claim, weight in zip(node.children, claims, weights, strict=True):
        if weight != child.weight:
            found.weights[child.cgroup] = weight
        below = plan(child, claim.allowed(common))
        found.weights.update(below.weights)
        found.shares.update(below.shares)
    return found


def _as_integers(weights: list[float]) -> list[int]:
    """Return whole weights in the same proportions, within the kernel's range."""
    fractions = sum(abs(weight - round(weight)) > 1e-6 for weight in weights)
    finer = max(1, math.ceil(fractions / ROUNDING / sum(weights)))
    scale = min(finer, HIGHEST / max(weights))
    return [max(1, math.ceil(weight * scale - 1e-6)) for weight in weights]
