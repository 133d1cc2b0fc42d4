"""Computes the I/O of a guest's backups and block jobs from two samples. It does no I/O.

QEMU does not count that I/O for the guest's disks, but the kernel counts it for QEMU. So the job's
I/O is the difference. On storage that the kernel does not count, the job's progress is used.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from vm_iopolicy.host.block.io_counters import Counts, rates
from vm_iopolicy.monitor import io_figures
from vm_iopolicy.monitor.sample import Consumer


def row(
    previous: Consumer | None, now: Consumer, served: Collection[Counts], seconds: float
) -> dict[str, Any] | None:
    """`served` has the rates of the guest's own disks. Return None if it has no job."""
    if not now.jobs:
        return None
    figures: dict[str, float | None] = dict.fromkeys(("iops", "read_bandwidth", "write_bandwidth"))
    if previous:
        uses = [rates(previous.uses.get(disk), reading) for disk, reading in now.uses.items()]
        if now.counted_by and uses and all(uses):
            whole, own = io_figures.total(list(filter(None, uses))), io_figures.total(served)
            rest = {key: max(0, whole[key] - own[key]) for key in whole}
            figures = {"iops": io_figures.requests(rest), "read_bandwidth": rest["read_bytes"]}
            figures["write_bandwidth"] = rest["write_bytes"]
        elif seconds:
            earlier = {job.disk: job.done for job in previous.jobs}
            done = sum(max(0, job.done - earlier.get(job.disk, job.done)) for job in now.jobs)
            figures |= {"read_bandwidth": done / seconds, "write_bandwidth": 0}
    limits = [job.bandwidth for job in now.jobs]
    return {
        "kind": now.jobs[0].kind,
        "disks": [job.disk for job in now.jobs],
        "bandwidth_limit": sum(limits) if all(limits) else None,
        **{key: None if value is None else round(value, 1) for key, value in figures.items()},
    }
