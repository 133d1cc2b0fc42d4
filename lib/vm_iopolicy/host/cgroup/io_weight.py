"""The knobs for the I/O weights of cgroups.

The weights of systemd's scopes and slices are set as unit properties, because every daemon-reload
rewrites the cgroup's files from the properties. They are read back from the kernel, because systemd
does not report a write that failed.
"""

from __future__ import annotations

from vm_iopolicy.host import commands, hung_storage, kernel_files
from vm_iopolicy.host.cgroup import adjustments, hierarchy
from vm_iopolicy.util.knob import Knob, Value

DEFAULT = 100
HIGHEST = 10000
BFQ_HIGHEST = 1000


def property_for_bfq(weight: int) -> int:
    """Return the value of IODeviceWeight that systemd scales down to this BFQ weight."""
    return weight if weight <= DEFAULT else DEFAULT + (weight - DEFAULT) * 11


def value_of(weight: int, bfq_disks: list[str], by_disk: dict[str, int] | None = None) -> Value:
    """Return a weight knob's value. `bfq_disks` and `by_disk` name disks by their numbers."""
    own = {disk: each for disk, each in (by_disk or {}).items() if each != weight}
    bfq = {disk: min(own.pop(disk, weight), BFQ_HIGHEST) for disk in dict.fromkeys(bfq_disks)}
    return {"weight": weight, "bfq": bfq} | ({"iocost": own} if own else {})


def at_least(lowest: int, value: Value) -> Value:
    """Return the value with each of its weights raised to at least `lowest`."""
    by_disk = {disk: max(w, lowest) for disk, w in (value["bfq"] | value.get("iocost", {})).items()}
    return value_of(max(value["weight"], lowest), list(value["bfq"]), by_disk)


def on_disk(cgroup: str, disk: str) -> int:
    """Return the cgroup's iocost weight on the disk, without the governor's adjustment."""
    found = adjustments.original_lines(f"{hierarchy.TOP}{cgroup}/io.weight")
    return int(found.get(disk) or found.get("default") or DEFAULT)


def of(cgroup: str) -> Knob:
    """Return the knob for this cgroup's weight."""
    return UnitWeight(cgroup) if cgroup.endswith((".scope", ".slice")) else PlainWeight(cgroup)


def _has_one_path(number: str) -> bool:
    """Return whether the device has exactly one device beneath it.

    systemd would then set the weight on the lower device, where it has no effect.
    """
    return len(kernel_files.entries(f"/sys/dev/block/{number}/slaves")) == 1


class UnitWeight(Knob):
    """Address: the cgroup. Value: its weight, and its BFQ weights by device number."""

    kind = "weight"

    @property
    def unit(self) -> str:
        return self.address[0].rpartition("/")[2]

    def describe(self) -> str:
        return f"the weight of {hierarchy.title_of(self.address[0])}"

    def exists(self) -> bool:
        return kernel_files.exists(self._file(""))

    def read(self) -> Value:
        bfq, iocost = self._lines("io.bfq.weight"), self._lines("io.weight")
        bfq.pop("default", None)
        value: Value = {"weight": iocost.pop("default", DEFAULT), "bfq": bfq}
        # A device's own line overrides the default weight, so it must show even if someone else
        # wrote it.
        if own := {number: weight for number, weight in iocost.items() if number not in bfq}:
            value["iocost"] = own
        return value

    def write(self, value: Value) -> None:
        self._remove_adjustments()
        devices = {number: property_for_bfq(weight) for number, weight in value["bfq"].items()}
        devices |= value.get("iocost", {})
        weight = "" if value["weight"] == DEFAULT else value["weight"]
        # Always clear the list first: systemd may remember a device that the kernel no longer
        # shows.
        properties = [f"IOWeight={weight}", "IODeviceWeight="]
        by_systemd = {n: each for n, each in devices.items() if not _has_one_path(n)}
        properties += [f"IODeviceWeight=/dev/block/{n} {each}" for n, each in by_systemd.items()]
        # Writing a device's weight waits for its queue, and systemd must never hang there.
        for number in by_systemd:
            hung_storage.check(number)
        commands.run("systemctl", "set-property", "--runtime", "--", self.unit, *properties)
        for name, lines in ("io.weight", value.get("iocost", {})), ("io.bfq.weight", value["bfq"]):
            for number in lines.keys() - by_systemd.keys():
                hung_storage.write(number, self._file(name), f"{number} {lines[number]}")
        # When systemd forgets a device, it leaves the device's line in the kernel.
        for name in ("io.weight", "io.bfq.weight"):
            self._clear(name, devices)
            # It also leaves a default weight that it no longer needs, if a child keeps the files
            # there.
            if not weight and self._lines(name).get("default", DEFAULT) != DEFAULT:
                kernel_files.write(self._file(name), f"default {DEFAULT}")

    def format(self, value: Value) -> str:
        parts = [str(value["weight"])]
        parts += [f"{weight} on BFQ {disk}" for disk, weight in value["bfq"].items()]
        parts += [f"{weight} on {disk}" for disk, weight in value.get("iocost", {}).items()]
        return ", ".join(parts)

    def _clear(self, name: str, kept: dict[str, int]) -> None:
        for number in self._lines(name).keys() - {"default", *kept}:
            hung_storage.write(number, self._file(name), f"{number} default")

    def _file(self, name: str) -> str:
        return f"{hierarchy.TOP}{self.address[0]}/{name}"

    def _lines(self, name: str) -> dict[str, int]:
        return {
            device: int(weight)
            for device, weight in adjustments.original_lines(self._file(name)).items()
        }

    def _remove_adjustments(self) -> None:
        adjustments.remove(
            place for place in adjustments.places() if place[0] == self._file("io.weight")
        )


class PlainWeight(UnitWeight):
    """The weight of a cgroup that is not a unit, and whose files systemd leaves alone."""

    kind = "plain-weight"

    def write(self, value: Value) -> None:
        self._remove_adjustments()
        kernel_files.write(self._file("io.weight"), f"default {value['weight']}")
        files = {"io.weight": value.get("iocost", {}), "io.bfq.weight": value["bfq"]}
        for name, devices in files.items():
            for number, weight in devices.items():
                hung_storage.write(number, self._file(name), f"{number} {weight}")
            self._clear(name, devices)
