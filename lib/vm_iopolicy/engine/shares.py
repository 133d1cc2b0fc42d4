"""Each guest's share of a disk when all of them are busy."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.engine import boosts, controls, promises, sharing
from vm_iopolicy.engine.boosts import Node
from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.host import models, weights
from vm_iopolicy.host.disks import Disk

if TYPE_CHECKING:
    from vm_iopolicy.policy.resolved import Policy


class Competitor(NamedTuple):
    name: str
    weight: int
    group: str | None = None
    group_weight: int = 0
    promised: float = 0  # As a part of the disk.


def competitor(guest: Guest, policy: Policy | None, disk: Disk, host: controls.Host) -> Competitor:
    if not policy:
        return Competitor(guest.name, weights.DEFAULT)
    own = policy.settings.get("io", {}).get("weight", weights.DEFAULT)
    own = sharing.by_disk(guest, policy).get(disk, (own,))[0]
    common = policy.group_weight or weights.DEFAULT
    model = host.model(disk)
    promised = promises.iops_of(policy) / models.small_requests(model) if model else 0
    if host.control(disk).controller == controls.BFQ:
        promised = 0
        own, common = min(own, weights.BFQ_HIGHEST), min(common, weights.BFQ_HIGHEST)
    return Competitor(guest.name, own, policy.settings.get("group"), common, promised)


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
