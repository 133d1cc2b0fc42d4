"""Runs rate control on one disk: reads its counters, and says what iocost's files should hold.

The limit is put into effect by scaling the kernel's cost model, with its vrate held at 100%. A
new model counts at once, whereas vrate follows new bounds slowly and only within a factor of 100.
"""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from vm_iopolicy.engine.qos.qos_targets import RateSettings
from vm_iopolicy.governor.counter_rates import CounterRates
from vm_iopolicy.governor.rate.competition import CompetitionMeter
from vm_iopolicy.governor.rate.congestion import QUEUE_DEPTH, LatencyTarget
from vm_iopolicy.governor.rate.controller import RateController
from vm_iopolicy.governor.rate.disk_meter import DiskMeter, DiskReading
from vm_iopolicy.governor.rate.performance_report import PerformanceReport
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import blockstat, disk_knobs
from vm_iopolicy.host.cgroup import adjustments, hierarchy
from vm_iopolicy.host.cgroup.adjustments import Place

# These latencies only set iocost's period, to a tenth of a second.
FIXED_VRATE = "rpct=0.00 rlat=50000 wpct=0.00 wlat=50000 min=100.00 max=100.00"
# The kernel moves vrate towards its bounds only in periods in which a latency target is missed or a
# cgroup runs out of budget. With this line a period lasts a millisecond, and every request misses
# the target.
RESET_VRATE = "rpct=100.00 rlat=1 wpct=100.00 wlat=1 min=100.00 max=100.00"
# iocost prints its charges in microseconds, so with an infinitely fast model they would all be 0.
# "No limit" is therefore a model that is this many times faster than the disk has been.
HEADROOM = 16
HIGHEST_RATE = 10**18


class CostFiles(NamedTuple):
    """The files that have a line for every disk. Each cycle reads them only once."""

    models: dict[str, str]
    root_counters: dict[str, str]

    @classmethod
    def read(cls) -> CostFiles:
        return cls(adjustments.lines(disk_knobs.CostModel.file), hierarchy.counter_lines(""))


class ControlledDisk:
    def __init__(
        self, number: str, model: dict[str, int], settings: RateSettings, counters: CounterRates
    ) -> None:
        self.is_stalled = False  # Whether it has requests in flight and has completed none.
        self._number, self._model, self._is_adaptive = number, model, settings.adaptive
        self._controller = RateController(
            LatencyTarget(settings.latency and settings.latency / 1e6)
        )
        self._performance = PerformanceReport(self._controller, settings.adaptive)
        self._meter = DiskMeter(model)
        self._counters = counters
        self._competition = CompetitionMeter(lambda cgroup: counters.weight(cgroup, number))
        self._no_limit = float(HEADROOM)
        self._last: DiskReading | None = None
        self._is_changing = True

    def observe(self, files: CostFiles) -> None:
        earlier = self._last
        if not (reading := self._read(files)):
            return
        done = reading.stat.since(earlier.stat) if earlier else None
        self.is_stalled = bool(done and reading.stat.in_flight and not done.queued_time)
        if self._is_changing or not self._is_in_force(reading):
            self._restart(reading)
        elif sample := self._meter.sample(reading):
            # Reading every cgroup's counters takes time, so it is done only when it can matter.
            is_needed = sample.depth >= QUEUE_DEPTH or self._controller.limit is not None
            uses = self._counters.uses(self._number) if is_needed else {}
            competition = self._competition.measure(uses)
            if sample.speed > self._no_limit / 2:
                self._no_limit *= HEADROOM
            if self._is_adaptive:
                self._controller.observe(sample, competition)
            self._performance.observe(sample, competition)
            self._is_changing = not self._is_in_force(reading)

    def note_change(self) -> None:
        """Begin the next sample now, if the kernel has accepted the new lines."""
        if self._is_changing and (reading := self._read(CostFiles.read())):
            self._restart(reading)

    def lines(self) -> dict[Place, str]:
        if not (self._is_adaptive and self._last):
            return {}
        qos = FIXED_VRATE if self._last.vrate == 1 else RESET_VRATE
        return {
            (disk_knobs.CostModel.file, self._number): disk_knobs.CostModel.line(
                self._scaled_model()
            ),
            (disk_knobs.CostControl.file, self._number): f"enable=1 ctrl=user {qos}",
        }

    def report(self) -> dict[str, Any]:
        return self._performance.report(time.monotonic())

    def _restart(self, reading: DiskReading) -> None:
        self._meter.restart(reading)
        self._is_changing = not self._is_in_force(reading)

    def _is_in_force(self, reading: DiskReading) -> bool:
        return not self._is_adaptive or reading.model == self._scaled_model()

    def _scaled_model(self) -> dict[str, int]:
        scale = self._controller.rate or self._no_limit
        return {k: min(HIGHEST_RATE, max(1, int(rate * scale))) for k, rate in self._model.items()}

    def _read(self, files: CostFiles) -> DiskReading | None:
        """Read the disk's counters. Return None once the disk has gone."""
        at = time.monotonic()
        stat = kernel_files.read_optional(f"/sys/dev/block/{self._number}/stat")
        model = disk_knobs.CostModel.parse(files.models.get(self._number, ""))
        if not (stat and model):
            return None
        root = hierarchy.counters_in(files.root_counters.get(self._number, ""))
        usage, vrate = root.get("cost.usage", 0) / 1e6, root.get("cost.vrate", 100) / 100
        self._last = DiskReading(at, blockstat.parse(stat), usage, vrate, model)
        return self._last
