"""Computes the share of a disk or datastore that each guest gets when all of them are busy."""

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
    from collections.abc import Iterable

    from vm_iopolicy.engine.qos.steered_datastores import Participant, SteeredDatastore
    from vm_iopolicy.policy.runtime.resolved import Policy


class Competitor(NamedTuple):
    name: str
    weight: int
    group: str | None = None
    group_weight: int = 0
    reserved: float = 0  # Its minimum, as a fraction of the disk.


def competitor(
    guest: Guest, policy: Policy | None, disk: Disk, host: disk_controllers.HostDisks
) -> Competitor:
    if not policy:
        return Competitor(guest.name, io_weight.DEFAULT)
    own = policy.settings.get("io", {}).get("weight", io_weight.DEFAULT)
    own = weights.by_disk(guest, policy).get(disk, (own,))[0]
    group_weight = policy.group_weight or io_weight.DEFAULT
    model = host.model(disk)
    reserved = minimums.iops_of(policy) / cost_models.small_requests(model) if model else 0
    if host.control(disk).controller == disk_controllers.BFQ:
        reserved = 0
        own, group_weight = (
            min(own, io_weight.BFQ_HIGHEST),
            min(group_weight, io_weight.BFQ_HIGHEST),
        )
    return Competitor(guest.name, own, policy.settings.get("group"), group_weight, reserved)


def on_datastore(
    name: str,
    policy: Policy | None,
    disks: Iterable[str],
    capacity: float | None,
    participants: Iterable[Participant] = (),
) -> Competitor:
    """`disks` names the guest's disks on the datastore, and `capacity` is the datastore's IOPS.

    Unless the guest is among the `participants` of steering, its highest weight there counts.
    """
    if not policy:
        return Competitor(name, io_weight.DEFAULT)
    own = policy.settings.get("io", {}).get("weight", io_weight.DEFAULT)
    highest = max(policy.disk(disk, False).get("weight", own) for disk in disks)
    return Competitor(
        name,
        next((_steered_weight(each) for each in participants if each["name"] == name), highest),
        policy.settings.get("group"),
        policy.group_weight or io_weight.DEFAULT,
        minimums.iops_of(policy) / capacity if capacity else 0,
    )


def of_participant(
    participant: Participant, datastore: SteeredDatastore, capacity: float | None
) -> Competitor:
    """Like `on_datastore`, from what the ledger has told the service."""
    name, group = participant["name"], participant["group"]
    return Competitor(
        name,
        _steered_weight(participant),
        group["name"] if group else None,
        group["weight"] if group else 0,
        datastore.minimums.get(name, 0) / capacity if capacity else 0,
    )


def _steered_weight(participant: Participant) -> int:
    """Each cap with a weight of its own competes beside the guest's other disks."""
    by_cap = {
        disk.get("competes_as", disk["name"]) if disk["weight"] else None: disk["weight"]
        for disk in participant["disks"]
    }
    return sum(weight or participant["weight"] for weight in by_cap.values())


def divide(competitors: list[Competitor]) -> list[float]:
    """Return each competitor's share in percent.

    Groups compete with the guests that have no group, and members divide their group's share.
    """
    members: dict[str | None, list[Node]] = {}
    for position, each in enumerate(competitors):
        members.setdefault(each.group, []).append(Node(str(position), each.weight, each.reserved))
    weights = {each.group: each.group_weight for each in competitors}
    alone = members.pop(None, [])
    groups = [Node(f"/{name}", weights[name], 0, (*nodes,)) for name, nodes in members.items()]
    found = minimum_weights.plan(Node("/", 1, 0, (*alone, *groups))).shares
    return [100 * found[str(position)] for position in range(len(competitors))]
