"""The knobs for a block device's scheduler, read-ahead, direct I/O and iocost controller."""

from __future__ import annotations

import os

from vm_iopolicy.host import hung_storage, kernel_files
from vm_iopolicy.host.block import cost_models
from vm_iopolicy.host.block.disks import Disk
from vm_iopolicy.host.cgroup import adjustments, hierarchy
from vm_iopolicy.util import files
from vm_iopolicy.util.knob import Knob, Value
from vm_iopolicy.util.units import round_up

# These bounds apply while the service does not control the rate. The kernel then lowers the rate
# when this many requests wait in the disk, and raises it while fewer do.
TOLERATED_QUEUE = 10
LOWEST_RATE, MODEL_RATE, HIGHEST_RATE = 90, 100, 10_000  # In percent of the model's rate.
SHORTEST_LATENCY = 25_000  # Microseconds. iocost's period is twice the latency.

# With low_latency on, BFQ multiplies some queues' weights by 30.
FAIR_BFQ = "bfq low_latency=0"
DEADLINE = "mq-deadline"
LOOP_SET_DIRECT_IO = 0x4C08


class DiskKnob(Knob):
    """Address: the device's name, number and sequence number."""

    title = ""

    @classmethod
    def of(cls, disk: Disk) -> Knob:
        return cls(disk.name, disk.number, disk.sequence)

    @property
    def number(self) -> str:
        return self.address[1]

    def describe(self) -> str:
        return f"{self.title} of {self.address[0]}"

    def exists(self) -> bool:
        sequence = kernel_files.read_optional(f"/sys/dev/block/{self.number}/diskseq") or ""
        return kernel_files.exists(self.attribute("")) and sequence == self.address[2]

    def check_access(self) -> None:
        hung_storage.check(self.number, with_request=True)

    def attribute(self, name: str) -> str:
        return f"/sys/dev/block/{self.number}/queue/{name}"

    def read_attribute(self, name: str) -> str:
        hung_storage.check(self.number)
        return kernel_files.read(self.attribute(name))

    def write_attribute(self, name: str, text: str) -> None:
        hung_storage.write(self.number, self.attribute(name), text)


class Scheduler(DiskKnob):
    kind = "scheduler"
    title = "the scheduler"
    host_wide = True

    def read(self) -> str:
        choices = self.read_attribute("scheduler")
        name = choices.partition("[")[2].partition("]")[0] or choices
        if name == "bfq":
            return f"bfq low_latency={self.read_attribute('iosched/low_latency')}"
        return name

    def write(self, value: Value) -> None:
        name, _, low_latency = value.partition(" low_latency=")
        self.write_attribute("scheduler", name)
        if low_latency:
            self.write_attribute("iosched/low_latency", low_latency)


class ReadAhead(DiskKnob):
    """Value: KiB."""

    kind = "read-ahead"
    title = "the read-ahead"

    @staticmethod
    def in_whole_pages(size: int) -> int:
        return round_up(size, os.sysconf("SC_PAGE_SIZE")) // 1024

    def read(self) -> int:
        return int(self.read_attribute("read_ahead_kb"))

    def write(self, value: Value) -> None:
        self.write_attribute("read_ahead_kb", str(value))

    def format(self, value: Value) -> str:
        return f"{value}KiB"

    def merge(self, latest: Value, requested: list[Value]) -> Value:
        return max(requested)


class LoopDirect(DiskKnob):
    """Whether a loop device bypasses the page cache. The kernel flushes it before it switches."""

    kind = "loop-direct"
    title = "direct I/O"
    may_vanish = True

    def exists(self) -> bool:
        return super().exists() and kernel_files.exists(self._state)

    def read(self) -> bool:
        return kernel_files.read_optional(self._state) == "1"

    def prepare(self) -> None:
        files.flush(kernel_files.path(f"/dev/{self.address[0]}"))

    def write(self, value: Value) -> None:
        kernel_files.control(f"/dev/{self.address[0]}", LOOP_SET_DIRECT_IO, int(value))

    def format(self, value: Value) -> str:
        return "on" if value else "off"

    @property
    def _state(self) -> str:
        return f"/sys/dev/block/{self.number}/loop/dio"


class CostKnob(DiskKnob):
    """The device's line in one of the root cgroup's io.cost files."""

    file = ""
    untouched = ""  # The value for a device that has no line.
    host_wide = True

    def read(self) -> str:
        line = adjustments.original_lines(self.file).get(self.number, self.untouched)
        # The values after ctrl=auto are the kernel's choice. Writing them back would make them
        # fixed.
        head, auto, _ = line.partition("ctrl=auto")
        return head + auto

    def write(self, value: Value) -> None:
        hung_storage.write(self.number, self.file, f"{self.number} {value}")
        adjustments.forget(self.file, self.number)


class CostModel(CostKnob):
    kind = "iocost-model"
    title = "the iocost model"
    file = f"{hierarchy.TOP}/io.cost.model"
    untouched = "ctrl=auto"

    @staticmethod
    def line(model: dict[str, int]) -> str:
        return "ctrl=user model=linear " + " ".join(
            f"{key}={model[key]}" for key in cost_models.KEYS
        )

    @staticmethod
    def parse(line: str) -> dict[str, int] | None:
        """Return the model in a line of io.cost.model, or None unless someone has set all of it."""
        fields = dict(field.split("=") for field in line.split())
        model = {key: int(fields.get(key, 0)) for key in cost_models.KEYS}
        return model if fields.get("ctrl") == "user" and all(model.values()) else None


class CostControl(CostKnob):
    kind = "iocost-qos"
    title = "the iocost controller"
    file = f"{hierarchy.TOP}/io.cost.qos"
    untouched = "enable=0 ctrl=auto"

    @staticmethod
    def line(model: dict[str, int], latency: int | None = None, adaptive: bool = True) -> str:
        read, write = (
            latency or max(SHORTEST_LATENCY, TOLERATED_QUEUE * 1_000_000 // model[f"{rw}randiops"])
            for rw in "rw"
        )
        targets = f"rpct=90.00 rlat={read} wpct=90.00 wlat={write}"
        highest = HIGHEST_RATE if adaptive else MODEL_RATE
        return f"enable=1 ctrl=user {targets} min={LOWEST_RATE}.00 max={highest}.00"


def has_iocost() -> bool:
    return kernel_files.exists(CostControl.file)


def iocost_is_on(disk: Disk) -> bool:
    return bool(CostControl.of(disk).read().startswith("enable=1"))
