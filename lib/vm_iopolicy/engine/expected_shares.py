"""Each guest's share of a disk when all of them are busy."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.engine.qos import minimum_weights
from vm_iopolicy.engine.qos.minimum_weights import Node
from vm_iopolicy.engine.settings import disk_controllers, minimums, weights
from vm_iopolicy.host.block import cost_models
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import io_weight

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy


class Competitor(NamedTuple):
    name: str
    weight: int
    group: str | None = None
    group_weight: int = 0
    promised: float = 0  # As a part of the disk.


def competitor(
    guest: Guest, policy: Policy | None, disk: Disk, host: disk_controllers.Host
) -> Competitor:
    if not policy:
        return Competitor(guest.name, io_weight.DEFAULT)
    own = policy.settings.get("io", {}).get("weight", io_weight.DEFAULT)
    own = weights.by_disk(guest, policy).get(disk, (own,))[0]
    common = policy.group_weight or io_weight.DEFAULT
    model = host.model(disk)
    promised = minimums.iops_of(policy) / cost_models.small_requests(model) if model else 0
    if host.control(disk).controller == disk_controllers.BFQ:
        promised = 0
        own, common = min(own, io_weight.BFQ_HIGHEST), min(common, io_weight.BFQ_HIGHEST)
    return Competitor(guest.name, own, policy.settings.get("group"), common, promised)


def divide(competitors: list[Competitor]) -> list[float]:
    """Percentages. Groups and ungrouped guests compete as equals; members divide their group's."""
    members: dict[str | None, list[Node]] = {}
    for position, each in enumerate(competitors):
        members.setdefault(each.group, []).append(Node(str(position), each.weight, each.promised))
    weights = {each.group: each.group_weight for each in competitors}
    alone = members.pop(None, [])
    groups = [Node(f"/{name}", weights[name], 0, (*nodes,)) for name, nodes in members.items()]
    found = minimum_weights.plan(Node("/", 1, 0, (*alone, *groups))).shares
    return [100 * found[str(position)] for position in range(len(competitors))]
