"""From a saturated disk's counters, with guests' I/O among them, to what it does for one workload.

In each run the disk spends its whole time on some mix of reads and writes, small and large. Four
different mixes give the cost of a request and of a byte in each direction, and with those the rest
of a run can be told from the workload. Nothing needs to know who sent which request.
"""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.calibration.counters import Counters
from vm_iopolicy.calibration.fit import Capacity, Rate
from vm_iopolicy.host.block.cost_models import PAGE
from vm_iopolicy.util.errors import Refused

ROUNDS = 50
# Beyond this, the workload says too little about its own direction.
LEAST_TIME, LEAST_SHIFT = 0.3, 0.2
LEAST_CONTRAST = 1.8


class Runs(NamedTuple):
    """Of one direction's workloads."""

    random: Counters
    sequential: Counters
    large: Counters


class Cost(NamedTuple):
    """In seconds."""

    request: float = 0
    byte: float = 0

    def of(self, rate: Rate) -> float:
        return self.request * rate.requests + self.byte * rate.bytes


def separate(name: str, read: Runs, write: Runs) -> tuple[Capacity, Capacity]:
    reading, writing = Cost(), Cost()
    for _ in range(ROUNDS):
        reading = _solve(name, _alone(name, read, True, writing, least=0.01))
        writing = _solve(name, _alone(name, write, False, reading, least=0.01))
    # The same mix in every run would fit any split between the two directions.
    in_read, in_write = (reading.of(_ways(runs.random)[0]) for runs in (read, write))
    if in_read - in_write < LEAST_SHIFT:
        raise _too_busy(name)
    return (
        _pure(name, _alone(name, read, True, writing), reading),
        _pure(name, _alone(name, write, False, reading), writing),
    )


def _alone(name: str, runs: Runs, is_read: bool, other: Cost, least: float = 0) -> Capacity:
    """As if the time spent on the other direction had gone to this one."""
    found = []
    for run in runs:
        reads, writes = _ways(run)
        along, against = (reads, writes) if is_read else (writes, reads)
        left = 1 - other.of(against)
        if not least and left < LEAST_TIME:
            raise _too_busy(name)
        found.append(Rate(*(each / max(left, least) for each in along)))
    return Capacity(*found)


def _ways(run: Counters) -> tuple[Rate, Rate]:
    return (
        Rate(run.reads / run.seconds, run.read_bytes / run.seconds),
        Rate(run.writes / run.seconds, run.written_bytes / run.seconds),
    )


def _solve(name: str, alone: Capacity) -> Cost:
    small, _, large = alone
    if large.bytes * small.requests <= LEAST_CONTRAST * small.bytes * large.requests:
        raise _too_busy(name)
    determinant = small.requests * large.bytes - large.requests * small.bytes
    request = (large.bytes - small.bytes) / determinant
    byte = (small.requests - large.requests) / determinant
    if byte < 0:
        return Cost(request=1 / small.requests)
    return Cost(request, byte) if request >= 0 else Cost(byte=1 / large.bytes)


def _pure(name: str, alone: Capacity, cost: Cost) -> Capacity:
    """As if the small runs had had no larger requests among them."""

    def small(rate: Rate) -> Rate:
        left = 1 - cost.byte * max(0, rate.bytes - PAGE * rate.requests)
        if left < LEAST_TIME:
            raise _too_busy(name)
        return Rate(rate.requests / left, PAGE * rate.requests / left)

    return Capacity(small(alone.random), small(alone.sequential), alone.large)


def _too_busy(name: str) -> Refused:
    return Refused(
        f"the other I/O on {name} drowns out the measurement",
        "try at a quieter time, or copy the model of an identical disk to host.yaml",
    )
