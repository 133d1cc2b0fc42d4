"""Runs the six workloads that measure a disk, and checks that each result can be trusted."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from vm_iopolicy.calibration import fio, idle_check, online_fit
from vm_iopolicy.calibration.counters import Counters
from vm_iopolicy.calibration.fio_target import FioTarget, whole_disk
from vm_iopolicy.calibration.fit import Capacity, MeasuredRate
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.units import MIB

RAMP_SECONDS = 1.5
# This share of a run is left out at its end, where the queue is emptying.
TAIL = 0.03
# A disk above this rate is not a spinning one, and a single CPU may be what limits the run.
FAST = MeasuredRate(requests=20_000, bytes=1000 * MIB)
MOST_JOBS = 32
# A disk counts as busy from this queue depth. It is under 1 because, of two similar disks in a
# mirror, the slower one has the whole queue and the other has none.
BUSY_DEPTH = 0.5
# This much other I/O is tolerated during a run: a share of ours, plus a fixed amount.
OTHERS_SHARE = 0.05
OTHERS_REQUESTS = 10
# The rate of random reads on the whole disk is used if it is below this share of the rate on the
# scratch space.
LONG_SEEKS = 0.95


class Workload(NamedTuple):
    direction: Literal["read", "write"]
    pattern: Literal["random", "sequential", "large"]

    def __str__(self) -> str:
        kind = "1 MiB sequential" if self.pattern == "large" else f"4 KiB {self.pattern}"
        return f"{kind} {self.direction}s"

    def options(self) -> list[str]:
        if self.pattern == "large":
            return [f"--rw={self.direction}", "--bs=1m", "--iodepth=16"]
        # The gaps keep the kernel, and whatever lies beneath it, from merging requests.
        mode = f"rand{self.direction}" if self.pattern == "random" else f"{self.direction}:4k"
        return [f"--rw={mode}", "--bs=4k", "--iodepth=64"]

    def work(self, used: Counters) -> tuple[float, float]:
        """Return the work in this direction and in the other: bytes if large, or else requests."""
        if self.pattern == "large":
            read, written = used.read_bytes, used.written_bytes
        else:
            read, written = used.reads, used.writes
        return (read, written) if self.direction == "read" else (written, read)


class Measured(NamedTuple):
    read: Capacity
    write: Capacity


def measure(
    scratch: FioTarget,
    disks: Sequence[Disk],
    seconds: int,
    say: Callable[[str], None],
    online: bool = False,
) -> dict[Disk, Measured]:
    """Measure the capacity of `disks`, which are among the disks beneath `scratch`.

    With `online`, other I/O on the disks is allowed, and the result is corrected for it.
    """
    # A disk answers a read of a block that was never written without doing any work.
    fill = ["--rw=write", "--bs=1m", "--iodepth=8", f"--size={scratch.size}", "--end_fsync=1"]
    fio.run(scratch, fill, timeout=120 + scratch.size / MIB)
    if not online:
        idle_check.require_idle(scratch.disks)

    runs: dict[Disk, list[Counters]] = {disk: [] for disk in disks}
    for direction in ("read", "write"):
        for pattern in ("random", "sequential", "large"):
            workload = Workload(direction, pattern)
            for disk, used in _saturate(scratch, disks, workload, seconds, online).items():
                runs[disk].append(used)
                rate = _rate(used)
                speed = f"{rate.requests:.0f} requests/s, {rate.bytes / MIB:.1f} MiB/s"
                say(f"{disk.name}: {workload}: {speed}")
    found = {}
    for disk, results in runs.items():
        if online:
            read, write = online_fit.separate(
                disk.name, online_fit.Runs(*results[:3]), online_fit.Runs(*results[3:])
            )
        else:
            read, write = Capacity(*map(_rate, results[:3])), Capacity(*map(_rate, results[3:]))
        slowdown = _slowdown_by_seeks(disk, _rate(results[0]), seconds, say, online)
        found[disk] = _with_seeks(Measured(read, write), slowdown)
    if not online:
        idle_check.require_idle(scratch.disks)
    return found


def requests_per_second(space: FioTarget, options: list[str], seconds: int) -> float:
    """Return the total request rate of the one disk beneath `space` while fio runs."""
    (series,) = _run(space, options, seconds).samples.values()
    return _rate(_busiest_part(series, seconds)).requests


def _slowdown_by_seeks(
    disk: Disk, on_scratch: MeasuredRate, seconds: int, say: Callable[[str], None], online: bool
) -> float:
    """Return the rate of random reads on the whole disk, as a share of that on the scratch space.

    Seeks within scratch space are short, and all of it may fit in a controller's cache.
    """
    workload = Workload("read", "random")
    with whole_disk(disk) as space:
        rate = _rate(_saturate(space, [disk], workload, seconds, online)[disk])
    say(f"{disk.name}: {workload} of the whole disk: {rate.requests:.0f} requests/s")
    return rate.requests / on_scratch.requests


def _with_seeks(measured: Measured, slowdown: float) -> Measured:
    """Lower the random rates by the slowdown that was measured on the whole disk.

    A faster result is ignored, because many disks answer reads of unwritten blocks at once. Writes
    cannot be tested on the whole disk, but they have to seek as far as reads do.
    """
    if slowdown > LONG_SEEKS:
        return measured
    read, write = measured
    slower = MeasuredRate(*(slowdown * rate for rate in read.random))
    return Measured(read._replace(random=slower), write._replace(random=min(write.random, slower)))


def _rate(used: Counters) -> MeasuredRate:
    requests, size = used.reads + used.writes, used.read_bytes + used.written_bytes
    return MeasuredRate(requests / used.seconds, size / used.seconds)


def _saturate(
    scratch: FioTarget, disks: Sequence[Disk], workload: Workload, seconds: int, online: bool
) -> dict[Disk, Counters]:
    """Run the workload so that it keeps each disk busy, and return the disks' counters.

    One job is tried first, because several jobs make a spinning disk seek.
    """
    runs = _attempt(scratch, workload, seconds, 1, online)
    # A mirror serves one sequential reader from one member.
    jobs = 1 if runs.keys() >= set(disks) else len(scratch.disks)
    rates = map(_rate, runs.values())
    if any(rate.requests > FAST.requests or rate.bytes > FAST.bytes for rate in rates):
        jobs = max(jobs, len(os.sched_getaffinity(0)))
    if jobs > 1:
        for disk, used in _attempt(
            scratch, workload, seconds, min(jobs, MOST_JOBS), online
        ).items():
            runs[disk] = max(used, runs.get(disk, used), key=lambda run: _rate(run).bytes)
    for disk in disks:
        if disk not in runs:
            raise Refused(
                f"{workload} on {scratch.description} did not keep {disk.name} busy",
                "give it a volume group or filesystem of its own, or write its model in host.yaml",
            )
    return {disk: runs[disk] for disk in disks}


def _attempt(
    scratch: FioTarget, workload: Workload, seconds: int, jobs: int, online: bool
) -> dict[Disk, Counters]:
    """Run the workload once, and return the counters of the disks that it kept busy."""
    part = scratch.size // jobs // MIB * MIB
    spread = [f"--numjobs={jobs}", f"--size={part}", f"--offset_increment={part}"]
    run = _run(scratch, [*workload.options(), *spread], seconds)
    totals = {disk: series[-1].since(series[0]) for disk, series in run.samples.items()}
    if sum(used.read_bytes + used.written_bytes for used in totals.values()) < run.bytes / 2:
        raise Refused(
            f"most {workload} on {scratch.description} never reached a disk",
            "a cache or compression is in between; name a path or volume group without one",
        )
    found = {}
    for disk, series in run.samples.items():
        steady = (
            _busiest_part(series, seconds) if online else _steady_part(series, workload, seconds)
        )
        # A member of an array that waits for a slower one shows that one's speed.
        if not workload.work(steady)[0] or (len(totals) > 1 and steady.depth < BUSY_DEPTH):
            continue
        if not online:
            _require_alone(disk, workload, run, totals[disk], steady)
        found[disk] = steady
    return found


def _run(scratch: FioTarget, options: list[str], seconds: int) -> fio.Run:
    runtime = RAMP_SECONDS + seconds * (1 + TAIL)
    timed = [*options, "--time_based", f"--runtime={runtime * 1000:.0f}ms"]
    return fio.run(scratch, timed, timeout=runtime + 120)


def _busiest_part(series: list[Counters], seconds: int) -> Counters:
    """Return the period with the deepest queue. With other I/O, only that shows when fio ran."""
    parts = (
        next(
            (end.since(start) for end in series[index:] if end.seconds >= start.seconds + seconds),
            None,
        )
        for index, start in enumerate(series)
    )
    return max(
        filter(None, parts), key=lambda part: part.depth, default=series[-1].since(series[0])
    )


def _steady_part(series: list[Counters], workload: Workload, seconds: int) -> Counters:
    """Return the last `seconds` before the run's tail. It is unknown when exactly fio started."""
    done = [workload.work(sample.since(series[0]))[0] for sample in series]
    last = max(index for index, work in enumerate(done) if work <= (1 - TAIL) * done[-1])
    end = series[last]
    earlier = [sample for sample in series if sample.seconds <= end.seconds - seconds]
    return end.since(earlier[-1] if earlier else series[0])


def _require_alone(
    disk: Disk, workload: Workload, run: fio.Run, total: Counters, steady: Counters
) -> None:
    ours = run.bytes if workload.pattern == "large" else run.requests
    same, opposite = workload.work(steady)
    if (
        workload.work(total)[0] > ours * (1 + OTHERS_SHARE) + OTHERS_REQUESTS
        or opposite > same * OTHERS_SHARE + OTHERS_REQUESTS
    ):
        raise Refused(
            f"other I/O reached {disk.name} during the {workload}, which spoils the measurement",
            idle_check.BUSY_HINT,
        )
