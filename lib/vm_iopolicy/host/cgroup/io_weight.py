"""The weights of cgroups.

Those of systemd's scopes and slices are set as unit properties, because every daemon-reload
rewrites the cgroup's files from those, and read from the kernel, because systemd keeps quiet when
a write fails.
"""

from __future__ import annotations

from vm_iopolicy.host import commands, disk_access, kernel
from vm_iopolicy.host.cgroup import adjustments, hierarchy
from vm_iopolicy.util.knob import Knob, Value

DEFAULT = 100
HIGHEST = 10000
BFQ_HIGHEST = 1000


def unsqueezed(weight: int) -> int:
    """The property that systemd turns into this BFQ weight."""
    return weight if weight <= DEFAULT else DEFAULT + (weight - DEFAULT) * 11


def value_of(weight: int, bfq_disks: list[str], by_disk: dict[str, int] | None = None) -> Value:
    """Disks go by their numbers."""
    own = {disk: each for disk, each in (by_disk or {}).items() if each != weight}
    bfq = {disk: min(own.pop(disk, weight), BFQ_HIGHEST) for disk in dict.fromkeys(bfq_disks)}
    return {"weight": weight, "bfq": bfq} | ({"iocost": own} if own else {})


def at_least(lowest: int, value: Value) -> Value:
    by_disk = {disk: max(w, lowest) for disk, w in (value["bfq"] | value.get("iocost", {})).items()}
    return value_of(max(value["weight"], lowest), list(value["bfq"]), by_disk)


def on_disk(cgroup: str, disk: str) -> int:
    """What iocost would go by without the governor."""
    found = adjustments.original_lines(f"{hierarchy.TOP}{cgroup}/io.weight")
    return int(found.get(disk) or found.get("default") or DEFAULT)


def of(cgroup: str) -> Knob:
    return UnitWeight(cgroup) if cgroup.endswith((".scope", ".slice")) else PlainWeight(cgroup)


def _has_one_path(number: str) -> bool:
    """systemd would give the weight to the path, where it does nothing, and not to this device."""
    return len(kernel.entries(f"/sys/dev/block/{number}/slaves")) == 1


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
        self._lift_trims()
        devices = {number: unsqueezed(weight) for number, weight in value["bfq"].items()}
        devices |= value.get("iocost", {})
        weight = "" if value["weight"] == DEFAULT else value["weight"]
        # Always emptied first: systemd may hold a device of which the kernel shows nothing now.
        properties = [f"IOWeight={weight}", "IODeviceWeight="]
        by_systemd = {n: each for n, each in devices.items() if not _has_one_path(n)}
        properties += [f"IODeviceWeight=/dev/block/{n} {each}" for n, each in by_systemd.items()]
        # A device's weight waits for its queue, and systemd itself must never hang there.
        for number in by_systemd:
            disk_access.check(number)
        commands.run("systemctl", "set-property", "--runtime", "--", self.unit, *properties)
        for name, lines in ("io.weight", value.get("iocost", {})), ("io.bfq.weight", value["bfq"]):
            for number in lines.keys() - by_systemd.keys():
                disk_access.write(number, self._file(name), f"{number} {lines[number]}")
        # systemd forgets a device without taking its line out of the kernel.
        for name in ("io.weight", "io.bfq.weight"):
            self._clear(name, devices)
            # Nor does it reset a weight that it no longer needs, where a child keeps the files.
            if not weight and self._lines(name).get("default", DEFAULT) != DEFAULT:
                kernel.write(self._file(name), f"default {DEFAULT}")

    def format(self, value: Value) -> str:
        parts = [str(value["weight"])]
        parts += [f"{weight} on BFQ {disk}" for disk, weight in value["bfq"].items()]
        parts += [f"{weight} on {disk}" for disk, weight in value.get("iocost", {}).items()]
        return ", ".join(parts)

    def _clear(self, name: str, but: dict[str, int]) -> None:
        for number in self._lines(name).keys() - {"default", *but}:
            disk_access.write(number, self._file(name), f"{number} default")

    def _file(self, name: str) -> str:
        return f"{hierarchy.TOP}{self.address[0]}/{name}"

    def _lines(self, name: str) -> dict[str, int]:
        return {
            device: int(weight)
            for device, weight in adjustments.original_lines(self._file(name)).items()
        }

    def _lift_trims(self) -> None:
        adjustments.remove(
            place for place in adjustments.places() if place[0] == self._file("io.weight")
        )


class PlainWeight(UnitWeight):
    """Of a cgroup that is no unit, whose files systemd leaves alone."""

    kind = "plain-weight"

    def write(self, value: Value) -> None:
        self._lift_trims()
        kernel.write(self._file("io.weight"), f"default {value['weight']}")
        files = {"io.weight": value.get("iocost", {}), "io.bfq.weight": value["bfq"]}
        for name, devices in files.items():
            for number, weight in devices.items():
                disk_access.write(number, self._file(name), f"{number} {weight}")
            self._clear(name, devices)
