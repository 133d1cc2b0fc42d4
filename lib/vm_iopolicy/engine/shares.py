"""Each guest's share of a disk when all of them are busy."""

from __future__ import annotations

from typing import NamedTuple


class Competitor(NamedTuple):
    name: str
    weight: int
    group: str | None = None
    group_weight: int = 0


def divide(competitors: list[Competitor]) -> list[float]:
    """Percentages. Groups and ungrouped guests compete as equals; members divide their group's."""
    groups = {each.group: each.group_weight for each in competitors if each.group}
    total = sum(groups.values()) + sum(each.weight for each in competitors if not each.group)
    shares = []
    for each in competitors:
        weight = float(each.weight)
        if each.group:
            members = sum(other.weight for other in competitors if other.group == each.group)
            weight *= groups[each.group] / members
        shares.append(100 * weight / total)
    return shares
