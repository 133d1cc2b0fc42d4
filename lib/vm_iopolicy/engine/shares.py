"""Each guest's share of a disk when all of them are busy."""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.governor import boosts
from vm_iopolicy.governor.boosts import Node


class Competitor(NamedTuple):
    name: str
    weight: int
    group: str | None = None
    group_weight: int = 0
    promised: float = 0  # As a part of the disk.


def divide(competitors: list[Competitor]) -> list[float]:
    """Percentages. Groups and ungrouped guests compete as equals; members divide their group's."""
    members: dict[str | None, list[Node]] = {}
    for position, each in enumerate(competitors):
        members.setdefault(each.group, []).append(Node(str(position), each.weight, each.promised))
    weights = {each.group: each.group_weight for each in competitors}
    alone = members.pop(None, [])
    groups = [Node(f"/{name}", weights[name], 0, (*nodes,)) for name, nodes in members.items()]
    found = boosts.plan(Node("/", 1, 0, (*alone, *groups))).shares
    return [100 * found[str(position)] for position in range(len(competitors))]
