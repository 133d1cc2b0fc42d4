"""Finds a knob again from the kind and the address that the ledger stores.

Any process that takes the host's lock may have to undo another process's change. Every kind of
knob that the ledger can hold is therefore defined below the hypervisors and listed here.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.host.block import disk_knobs
from vm_iopolicy.host.cgroup import hierarchy, io_max
from vm_iopolicy.host.cgroup.io_weight import PlainWeight, UnitWeight
from vm_iopolicy.host.hugepages import Pool
from vm_iopolicy.util.knob import Knob

# Release 0.4.0 fails on a ledger with a kind that it does not know. ClassWait shows how to add a
# knob without adding a kind.
COMMON_KNOBS: dict[str, type[Knob]] = {
    knob.kind: knob
    for knob in (
        disk_knobs.Scheduler,
        disk_knobs.ReadAhead,
        disk_knobs.CostModel,
        disk_knobs.CostControl,
        disk_knobs.LoopDirect,
        UnitWeight,
        PlainWeight,
        Pool,
        hierarchy.Cgroup,
        hierarchy.Membership,
        io_max.IoMax,
        qos_targets.AdaptiveRate,
        qos_targets.SharedLimit,
        qos_targets.Reservation,
    )
}


@functools.cache
def all_knobs() -> dict[str, type[Knob]]:
    """Return every knob by its kind. Most starts of a guest need none of the modules below."""
    from vm_iopolicy.host.affinity import Affinity
    from vm_iopolicy.host.block import qdisk
    from vm_iopolicy.host.cgroup import jobs
    from vm_iopolicy.host.ioprio import IoPriority
    from vm_iopolicy.host.net import open_vswitch, shaping

    others = (
        qdisk.Direct,
        IoPriority,
        Affinity,
        shaping.ToGuest,
        shaping.FromGuest,
        open_vswitch.PortToGuest,
        open_vswitch.PortFromGuest,
        jobs.Accounting,
    )
    return COMMON_KNOBS | {knob.kind: knob for knob in others}


def is_known(kind: str) -> bool:
    return kind in COMMON_KNOBS or kind in all_knobs()


def from_record(record: Sequence[str]) -> Knob:
    """Return the knob that `Knob.as_record` made this record from."""
    kind, *address = record
    if kind == disk_knobs.Scheduler.kind:
        from vm_iopolicy.host.block import deadline_aging

        if address[-1] == deadline_aging.TUNABLE:
            return deadline_aging.ClassWait(*address)
    if kind == qos_targets.Steering.kind and address[1].startswith(qos_targets.DATASTORE):
        return qos_targets.Steering(*address)
    return (COMMON_KNOBS.get(kind) or all_knobs()[kind])(*address)
