"""Turns a disk's counters into how much work it did and how long its requests waited."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from vm_iopolicy.host.block.blockstat import Stat
from vm_iopolicy.host.block.cost_models import PAGE

# iocost adds up its charges only once a period, so one sample's sum can be off by this much.
CHARGE_ERROR = 0.2
SAMPLES_AVERAGED = 8


class DiskReading(NamedTuple):
    at: float
    stat: Stat
    usage: float  # The root cgroup's cost.usage, in seconds.
    vrate: float  # cost.vrate, as a fraction.
    model: dict[str, int]  # The model that the kernel has now.


class DiskSample(NamedTuple):
    at: float
    speed: float  # The work that cgroups got done. 1 is what the disk's model expects.
    requests: float  # Reads and writes a second.
    depth: float  # The mean number of reads and writes in the disk and its scheduler.

    @property
    def latency(self) -> float:
        """The mean time of a request in the disk and its scheduler, in seconds."""
        return self.depth / self.requests if self.requests else 0


def mean(samples: Sequence[DiskSample]) -> DiskSample:
    return DiskSample(*map(fmean, zip(*samples, strict=True)))._replace(at=samples[-1].at)


class DiskMeter:
    """Combines two sources that are each incomplete.

    The disk's counters are exact, but do not tell sequential requests from random ones, or the
    kernel's own from a cgroup's. iocost's charges do tell, but are coarse. So the meter prices
    every request as a random one, and scales that by the part which iocost has lately charged.
    """

    def __init__(self, model: dict[str, int]) -> None:
        self._model = model
        self._last: DiskReading | None = None
        self._charged_parts: deque[float] = deque(maxlen=SAMPLES_AVERAGED)
        self._is_restarted = False

    def restart(self, reading: DiskReading) -> None:
        """Skip the time up to this reading, because the kernel's model changed during it."""
        self._is_restarted = self._last is not None and bool(self._charged_parts)
        self._last = reading

    def sample(self, reading: DiskReading) -> DiskSample | None:
        """Return the sample since the last reading, or None if this is the first reading."""
        last, self._last = self._last, reading
        if last is None or reading.at <= last.at:
            return None
        done, seconds = reading.stat.since(last.stat), reading.at - last.at
        requests = done.reads + done.writes
        if requests <= 0:
            return DiskSample(reading.at, 0, 0, 0)
        # iocost charges a request when it is issued, and counts in units of the present vrate.
        issued = _cost(done, reading.model) * max(1, requests + done.in_flight) / requests
        charged = max(0, reading.usage - last.usage) * reading.vrate
        # After a restart, some of the charges were made at the earlier model's prices.
        if not self._is_restarted:
            self._add_charged_part(charged / issued)
        self._is_restarted = False
        part = 1 if self._charged_part > 1 - CHARGE_ERROR else self._charged_part
        work = max(part * _cost(done, self._model), _cost(done, self._model, "seq"))
        return DiskSample(
            at=reading.at,
            speed=work / seconds,
            requests=requests / seconds,
            depth=(done.read_time + done.write_time) / 1000 / seconds,
        )

    @property
    def _charged_part(self) -> float:
        return sum(self._charged_parts) / len(self._charged_parts)

    def _add_charged_part(self, part: float) -> None:
        if self._charged_parts and abs(part - self._charged_part) > CHARGE_ERROR * part:
            self._charged_parts.clear()
        self._charged_parts.append(part)


def _cost(done: Stat, model: dict[str, int], pattern: str = "rand") -> float:
    """Return the seconds that iocost would charge if all requests had this access pattern."""
    total = 0.0
    for rw, requests, size in (
        ("r", done.reads, done.read_bytes),
        ("w", done.writes, done.write_bytes),
    ):
        page = PAGE / model[f"{rw}bps"]
        total += requests * max(1 / model[f"{rw}{pattern}iops"] - page, 0)
        total += max(size / PAGE, requests) * page
    return total
