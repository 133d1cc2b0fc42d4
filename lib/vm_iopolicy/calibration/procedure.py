"""Runs one calibration: it chooses scratch space, measures the disks and saves their models."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from vm_iopolicy.calibration import (
    fio,
    fit,
    idle_check,
    lvm,
    scratch,
    scratch_placement,
    signals,
)
from vm_iopolicy.calibration.measure import Measured, measure
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import cost_models
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.units import MIB

# This is not in the state directory, because runs with different ones still share the disks.
LOCK = "/run/vm-iopolicy/calibrate.lock"


class CalibrationResult(NamedTuple):
    disk: Disk
    measured: Measured
    model: dict[str, int]


def calibrate(
    paths: Paths,
    name: str,
    seconds: int,
    size: int | None,
    say: Callable[[str], None],
    online: bool = False,
) -> list[CalibrationResult]:
    """Save a model for every disk beneath `name`. If a measurement fails, save none."""
    fio.require()
    with ExitStack() as stack:
        try:
            stack.enter_context(files.Lock(kernel_files.path(LOCK), deadline=0))
        except Refused:
            raise Refused("another calibration is running", "wait for it to finish") from None
        stack.enter_context(signals.deferred())
        for volume in lvm.remove_scratch():
            say(f"removed {volume}, left by a calibration that was killed")

        jobs = scratch_placement.plan(name, size)
        require = idle_check.require_counted if online else idle_check.require_idle
        require([disk for job in jobs for disk in job.place.disks])
        if online:
            say("guests on these disks will be slow until the measurement is over")
        results = []
        for job in jobs:
            names = ", ".join(disk.name for disk in job.disks)
            say(f"{names}: writing {job.size // MIB} MiB of scratch space in {job.place}")
            with scratch.allocate(job.place, job.size) as space:
                for disk, measured in measure(space, job.disks, seconds, say, online).items():
                    results.append(CalibrationResult(disk, measured, fit.model(*measured)))

        signals.pause(0)  # Stop here if a signal has arrived.
        for result in results:
            cost_models.save(paths, result.disk, result.model)
    return results
