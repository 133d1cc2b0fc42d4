"""Estimates a disk's capacity for `calibrate --online`, when guests use the disk at the same time.

In each run the disk is saturated by some mix of reads and writes, small and large. Four different
mixes give the cost of a request and of a byte in each direction. With those costs, the guests' I/O
can be subtracted from each run. There is no need to know who sent which request.
"""

from __future__ import annotations

from typing import NamedTuple

from vm_iopolicy.calibration.counters import Counters
from vm_iopolicy.calibration.fit import Capacity, MeasuredRate
from vm_iopolicy.host.block.cost_models import PAGE
from vm_iopolicy.util.errors import Refused

ITERATIONS = 50
# The measurement is refused below any of these bounds. They are the share of the disk's time that
# is left for the workload, and how much the share of reads differs between read and write runs.
LEAST_TIME, LEAST_SHIFT = 0.3, 0.2
# Requests in the large run must be this many times as large as those in the small run.
LEAST_CONTRAST = 1.8


class Runs(NamedTuple):
    """The disk's counters during the three workloads of one direction."""

    random: Counters
    sequential: Counters
    large: Counters


class Cost(NamedTuple):
    """The disk time that one request and one byte take, in seconds."""

    request: float = 0
    byte: float = 0

    def of(self, rate: MeasuredRate) -> float:
        return self.request * rate.requests + self.byte * rate.bytes


def separate(name: str, read: Runs, write: Runs) -> tuple[Capacity, Capacity]:
    """Return the read and write capacity of the disk `name`. Raises Refused if it is too busy."""
    reading, writing = Cost(), Cost()
    for _ in range(ITERATIONS):
        reading = _solve(name, _one_direction(name, read, True, writing, least=0.01))
        writing = _solve(name, _one_direction(name, write, False, reading, least=0.01))
    # If every run had the same mix, any split between the two directions would fit.
    in_read, in_write = (
        reading.of(_read_and_write_rates(runs.random)[0]) for runs in (read, write)
    )
    if in_read - in_write < LEAST_SHIFT:
        raise _too_busy(name)
    return (
        _without_large_requests(name, _one_direction(name, read, True, writing), reading),
        _without_large_requests(name, _one_direction(name, write, False, reading), writing),
    )


def _one_direction(name: str, runs: Runs, is_read: bool, other: Cost, least: float = 0) -> Capacity:
    """Scale the rates up, as if the time spent on the other direction had gone to this one."""
    found = []
    for run in runs:
        reads, writes = _read_and_write_rates(run)
        same, opposite = (reads, writes) if is_read else (writes, reads)
        left = 1 - other.of(opposite)
        if not least and left < LEAST_TIME:
            raise _too_busy(name)
        found.append(MeasuredRate(*(rate / max(left, least) for rate in same)))
    return Capacity(*found)


def _read_and_write_rates(run: Counters) -> tuple[MeasuredRate, MeasuredRate]:
    return (
        MeasuredRate(run.reads / run.seconds, run.read_bytes / run.seconds),
        MeasuredRate(run.writes / run.seconds, run.written_bytes / run.seconds),
    )


def _solve(name: str, capacity: Capacity) -> Cost:
    """Return the costs at which the small run and the large run each fill the disk's time."""
    small, _, large = capacity
    if large.bytes * small.requests <= LEAST_CONTRAST * small.bytes * large.requests:
        raise _too_busy(name)
    determinant = small.requests * large.bytes - large.requests * small.bytes
    request = (large.bytes - small.bytes) / determinant
    byte = (small.requests - large.requests) / determinant
    if byte < 0:
        return Cost(request=1 / small.requests)
    return Cost(request, byte) if request >= 0 else Cost(byte=1 / large.bytes)


def _without_large_requests(name: str, capacity: Capacity, cost: Cost) -> Capacity:
    """Correct the rates of the small runs for the larger requests that guests added to them."""

    def small(rate: MeasuredRate) -> MeasuredRate:
        left = 1 - cost.byte * max(0, rate.bytes - PAGE * rate.requests)
        if left < LEAST_TIME:
            raise _too_busy(name)
        return MeasuredRate(rate.requests / left, PAGE * rate.requests / left)

    return Capacity(small(capacity.random), small(capacity.sequential), capacity.large)


def _too_busy(name: str) -> Refused:
    return Refused(
        f"{name} has too much other I/O to be measured",
        "try at a quieter time, or copy the model of an identical disk to host.yaml",
    )
