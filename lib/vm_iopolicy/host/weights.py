"""The weights of systemd's scopes and slices.

They are set as unit properties, because every daemon-reload rewrites the cgroup's files from
those, and read from the kernel, because systemd keeps quiet when a write fails.
"""

from __future__ import annotations

from vm_iopolicy.host import commands, kernel
from vm_iopolicy.knob import Knob, Value

DEFAULT = 100
BFQ_HIGHEST = 1000


def unsqueezed(weight: int) -> int:
    """The property that systemd turns into this BFQ weight."""
    return weight if weight <= DEFAULT else DEFAULT + (weight - DEFAULT) * 11


def value_of(weight: int, bfq_disks: list[str]) -> Value:
    return {"weight": weight, "bfq": dict.fromkeys(bfq_disks, min(weight, BFQ_HIGHEST))}


class UnitWeight(Knob):
    """Address: the cgroup. Value: its weight, and its BFQ weights by device number."""

    kind = "weight"

    @property
    def unit(self) -> str:
        return self.address[0].rpartition("/")[2]

    def describe(self) -> str:
        return f"the weight of {self.unit}"

    def exists(self) -> bool:
        return kernel.exists(self._file(""))

    def read(self) -> Value:
        bfq = self._lines("io.bfq.weight")
        bfq.pop("default", None)
        return value_of(self._lines("io.weight").get("default", DEFAULT), []) | {"bfq": bfq}

    def write(self, value: Value) -> None:
        stale = self.read()["bfq"].keys() - value["bfq"].keys()
        properties = [f"IOWeight={'' if value['weight'] == DEFAULT else value['weight']}"]
        if stale:
            properties.append("IODeviceWeight=")
        for number, weight in value["bfq"].items():
            properties.append(f"IODeviceWeight=/dev/block/{number} {unsqueezed(weight)}")
        commands.run("systemctl", "set-property", "--runtime", "--", self.unit, *properties)
        # systemd forgets a device without taking its line out of the kernel.
        for name in ("io.weight", "io.bfq.weight"):
            for number in stale & self._lines(name).keys():
                kernel.write(self._file(name), f"{number} default")

    def spell(self, value: Value) -> str:
        on_bfq = "".join(f", {weight} on BFQ {disk}" for disk, weight in value["bfq"].items())
        return f"{value['weight']}{on_bfq}"

    def _file(self, name: str) -> str:
        return f"/sys/fs/cgroup{self.address[0]}/{name}"

    def _lines(self, name: str) -> dict[str, int]:
        lines = (
            line.split() for line in (kernel.read_optional(self._file(name)) or "").split("\n")
        )
        return {words[0]: int(words[1]) for words in lines if len(words) == 2}
