"""The weights of cgroups.

Those of systemd's scopes and slices are set as unit properties, because every daemon-reload
rewrites the cgroup's files from those, and read from the kernel, because systemd keeps quiet when
a write fails.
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


def of(cgroup: str) -> Knob:
    return UnitWeight(cgroup) if cgroup.endswith((".scope", ".slice")) else PlainWeight(cgroup)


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
        bfq, iocost = self._lines("io.bfq.weight"), self._lines("io.weight")
        bfq.pop("default", None)
        value: Value = {"weight": iocost.pop("default", DEFAULT), "bfq": bfq}
        # A device's own line outranks the weight, so one that we did not write must show.
        if own := {number: weight for number, weight in iocost.items() if number not in bfq}:
            value["iocost"] = own
        return value

    def write(self, value: Value) -> None:
        devices = {number: unsqueezed(weight) for number, weight in value["bfq"].items()}
        devices |= value.get("iocost", {})
        weight = "" if value["weight"] == DEFAULT else value["weight"]
        # Always emptied first: systemd may hold a device of which the kernel shows nothing now.
        properties = [f"IOWeight={weight}", "IODeviceWeight="]
        properties += [f"IODeviceWeight=/dev/block/{n} {each}" for n, each in devices.items()]
        commands.run("systemctl", "set-property", "--runtime", "--", self.unit, *properties)
        # systemd forgets a device without taking its line out of the kernel.
        for name in ("io.weight", "io.bfq.weight"):
            self._clear(name, devices)
            # Nor does it reset a weight that it no longer needs, where a child keeps the files.
            if not weight and self._lines(name).get("default", DEFAULT) != DEFAULT:
                kernel.write(self._file(name), f"default {DEFAULT}")

    def spell(self, value: Value) -> str:
        parts = [str(value["weight"])]
        parts += [f"{weight} on BFQ {disk}" for disk, weight in value["bfq"].items()]
        parts += [f"{weight} on {disk}" for disk, weight in value.get("iocost", {}).items()]
        return ", ".join(parts)

    def _clear(self, name: str, but: dict[str, int]) -> None:
        for number in self._lines(name).keys() - {"default", *but}:
            kernel.write(self._file(name), f"{number} default")

    def _file(self, name: str) -> str:
        return f"/sys/fs/cgroup{self.address[0]}/{name}"

    def _lines(self, name: str) -> dict[str, int]:
        lines = (
            line.split() for line in (kernel.read_optional(self._file(name)) or "").split("\n")
        )
        return {words[0]: int(words[1]) for words in lines if len(words) == 2}


class PlainWeight(UnitWeight):
    """Of a cgroup that is no unit, whose files systemd leaves alone."""

    kind = "plain-weight"

    def write(self, value: Value) -> None:
        kernel.write(self._file("io.weight"), f"default {value['weight']}")
        files = {"io.weight": value.get("iocost", {}), "io.bfq.weight": value["bfq"]}
        for name, devices in files.items():
            for number, weight in devices.items():
                kernel.write(self._file(name), f"{number} {weight}")
            self._clear(name, devices)
