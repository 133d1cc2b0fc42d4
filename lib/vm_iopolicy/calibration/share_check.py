"""Tests a new model: three jobs with different weights compete, and their shares are measured.

This is the last step of a calibration. The jobs only read.
"""

from __future__ import annotations

import os
import subprocess
import time
from contextlib import ExitStack
from typing import NamedTuple

from vm_iopolicy.calibration import counters, fio, fio_target, measure, signals
from vm_iopolicy.calibration.fio_target import FioTarget
from vm_iopolicy.engine import ledger
from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.engine.qos import governor_status
from vm_iopolicy.engine.settings.disk_controllers import BAND, IOCOST, HostDisks
from vm_iopolicy.host import processes
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.host.commands import CommandFailed
from vm_iopolicy.policy import store
from vm_iopolicy.state import pause
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.units import MIB

WEIGHTS = (400, 200, 100)
# How many seconds to wait for a job's first request, and for the service to find the disk's speed.
START_TIMEOUT, WARM_UP = 60, 14
# Requests in flight for each job, on a slow disk and on a fast one.
DEPTH, FAST_DEPTH = 16, 128


class ShareResult(NamedTuple):
    shares: list[float]  # In percent, in the order of the weights.
    iops: float
    unmanaged_iops: float

    @property
    def error(self) -> float:
        """The largest difference between a share and the ideal one, in percentage points."""
        pairs = zip(self.shares, WEIGHTS, strict=True)
        return max(abs(share - 100 * weight / sum(WEIGHTS)) for share, weight in pairs)

    @property
    def cost(self) -> float:
        """The throughput that was lost, in percent."""
        return max(0, 100 * (1 - self.iops / self.unmanaged_iops))


def run(disk: Disk, model: dict[str, int], seconds: int, paths: Paths) -> ShareResult:
    """Run the test. Raises Refused if the service would not apply this model to guests."""
    if not governor_status.is_governed() or paths.state != Paths().state:
        raise Refused("vm-iopolicy.service is not running with this state directory")
    if pause.current(paths):
        raise Refused("vm-iopolicy is paused")
    host = HostDisks(store.load(paths).host, paths)
    control = host.control(disk)
    if control.controller not in (IOCOST, BAND) or not control.targets:
        raise Refused(control.obstacle or f"host.yaml says controller: {host.choice(disk)}")
    if host.model(disk) != model:
        raise Refused("host.yaml has a model for this disk, which is used instead")
    is_fast = model["rrandiops"] > measure.FAST.requests
    # The claim names this process, so the service releases it if we are killed.
    claimant = Guest("calibrate", f"calibrate-{os.getpid()}", [], processes.find(os.getpid()))
    with fio_target.whole_disk(disk) as space:
        part = space.size // len(WEIGHTS) // MIB * MIB
        depth = FAST_DEPTH if is_fast else DEPTH
        options = ["--rw=randread", "--bs=4k", f"--iodepth={depth}", f"--size={part}"]
        job_options = [[*options, f"--offset={number * part}"] for number in range(len(WEIGHTS))]
        together = [*options, f"--numjobs={len(WEIGHTS)}", f"--offset_increment={part}"]
        unmanaged = measure.requests_per_second(space, together, seconds)
        try:
            with ledger.locked(paths) as host_ledger:
                host_ledger.apply(claimant, control.targets)
            total, *rates = _compete(space, job_options, seconds)
        finally:
            with ledger.locked(paths) as host_ledger:
                host_ledger.release(claimant.uuid)
    if not (unmanaged and sum(rates)):
        raise CommandFailed("the jobs completed no request")
    return ShareResult([100 * rate / sum(rates) for rate in rates], total, unmanaged)


def _compete(space: FioTarget, job_options: list[list[str]], seconds: int) -> list[float]:
    """Return the requests a second of the whole disk, and then of each job."""
    (disk,) = space.disks
    units = [f"vm-iopolicy-calibrate-{os.urandom(4).hex()}.scope" for _ in WEIGHTS]

    def counts() -> list[float]:
        found = (hierarchy.counters(f"{hierarchy.MACHINES}/{unit}") for unit in units)
        whole = counters.read(disk)
        return [whole.reads + whole.writes, *(f.get(disk.number, {}).get("rios", 0) for f in found)]

    with ExitStack() as running:
        for unit, weight, options in zip(units, WEIGHTS, job_options, strict=True):
            command = [
                *("systemd-run", "--quiet", "--scope", "--collect", f"--unit={unit}"),
                *("--slice=machine.slice", f"--property=IOWeight={weight}", "--"),
                *fio.command(space, [*options, "--time_based", "--runtime=1d"]),
            ]
            job = subprocess.Popen(command, stdout=subprocess.DEVNULL, pass_fds=[space.descriptor])
            running.callback(job.wait)
            running.callback(job.kill)
        give_up = time.monotonic() + START_TIMEOUT
        while not all(counts()):
            if time.monotonic() > give_up:
                raise CommandFailed("the jobs did not start")
            signals.pause(0.2)
        signals.pause(WARM_UP)
        began, before = time.monotonic(), counts()
        signals.pause(seconds)
        elapsed, after = time.monotonic() - began, counts()
    return [(end - start) / elapsed for start, end in zip(before, after, strict=True)]
