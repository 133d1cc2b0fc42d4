"""The backends' own counts for each disk of the running domains, which need no cgroup."""

from __future__ import annotations

from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.engine.settings import shared_limits
from vm_iopolicy.host import kernel
from vm_iopolicy.host.block import disks, io_counters, qdisk
from vm_iopolicy.host.block.io_counters import Counts, Reading, Served
from vm_iopolicy.host.cgroup import adjustments, hierarchy
from vm_iopolicy.host.processes import Process
from vm_iopolicy.hypervisors.xen import enforce
from vm_iopolicy.hypervisors.xen.dom0 import cgroup_placement, identity, observe, xenstore
from vm_iopolicy.hypervisors.xen.dom0.identity import Identity
from vm_iopolicy.hypervisors.xen.guest_devices import LOOP, PHY, TAP, Disk, Machine
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.units import SECTOR

STATISTICS = "/sys/bus/xen-backend/devices/vbd-{}-{}/statistics"
PATIENCE = 1.0


class Source:
    title = "Xen"

    def running(self) -> list[CounterReader]:
        with xenstore.connect() as store:
            # Of two domains with one name, the one that stays comes last.
            order = sorted(identity.everyone(store), key=lambda w: (not w.in_transit, w.domid))
            named = {who.name: who for who in order}
            return [CounterReader(who, observe.observe(store, who)) for who in named.values()]


class CounterReader:
    def __init__(self, who: Identity, machine: Machine) -> None:
        self.name = who.name
        self.uuid = who.uuid
        self.key = enforce.key_of(who.name)
        self.run = who.claim
        self.trouble: str | None = None
        self._machine = machine

    def describe(self) -> Guest:
        machine = self._machine
        described = [
            cgroup_placement.describe(disk, self._is_direct(disk)) for disk in machine.disks
        ]
        leaf = next(filter(None, map(self._leaf, machine.disks)), None)
        return Guest(self.name, self.run, described, scope=leaf and leaf.rpartition("/")[0])

    def read(self) -> dict[str, Served]:
        by_image: dict[str, Reading] = {}
        if self._machine.qemu and any(map(self._is_qemus, self._machine.disks)):
            try:
                by_image = self._ask_qemu()
            except (Error, OSError):
                self.trouble = "its QEMU does not answer"
        return {
            disk.name: self._served(
                disk, by_image.get(disk.target) if self._is_qemus(disk) else self._blkback(disk)
            )
            for disk in self._machine.disks
        }

    def _served(self, disk: Disk, reading: Reading | None) -> Served:
        leaf = self._leaf(disk)
        device = (
            leaf
            and (
                disks.locate_device(disk.device) if disk.device else disks.locate(disk.target)
            ).device
        )
        if not (leaf and device):
            return Served(reading, {}, {})
        held = hierarchy.limits_in(
            adjustments.original_lines(f"{hierarchy.TOP}{leaf}/io.max").get(device.number, "")
        )
        limit = {
            key: held[fields[0]]
            for key, fields in shared_limits.IO_MAX.items()
            if len(fields) == 1 and fields[0] in held
        }
        caps = {
            key: cap for key, cap in io_counters.caps(leaf).items() if f" {device.number} " in key
        }
        return Served(reading, limit, caps, leaf)

    def _is_qemus(self, disk: Disk) -> bool:
        """It emulates an HVM guest's disks until a PV driver takes over."""
        is_emulated = self._machine.is_hvm and not (disk.connected or disk.mistakable)
        return bool(disk.target) and (disk.backing == TAP or is_emulated)

    def _is_direct(self, disk: Disk) -> bool:
        if self._is_qemus(disk):
            qemu = self._machine.qemu
            return bool(qemu and qdisk.is_direct(qemu, disk.target))
        if disk.backing == LOOP:
            return disks.is_direct_loop(disk.device)
        return disk.backing == PHY

    def _leaf(self, disk: Disk) -> str | None:
        """The cgroup of whatever serves the disk, if the guest has been adopted."""
        servant: Process | None = next(iter(disk.threads), None)
        servant = self._machine.qemu if self._is_qemus(disk) else servant
        cgroup = (servant and servant.cgroup()) or ""
        return cgroup if cgroup.split("/")[-2:-1] == [f"xen-{self._machine.domid}"] else None

    def _blkback(self, disk: Disk) -> Reading | None:
        folder = STATISTICS.format(self._machine.domid, disk.devid)
        counts: Counts = {}
        for way, theirs in (("read", "rd"), ("write", "wr")):
            requests, sectors = (
                kernel.read_optional(f"{folder}/{theirs}_{what}") for what in ("req", "sect")
            )
            if not (requests and sectors):
                return None
            counts |= {f"{way}s": int(requests), f"{way}_bytes": int(sectors) * SECTOR}
        # blkback times nothing.
        if device := disk.device and io_counters.of_device(disk.device):
            counts |= {key: device.counts[key] for key in io_counters.TIMES}
        return Reading.now(counts)

    def _ask_qemu(self) -> dict[str, Reading]:
        with qdisk.monitor(str(self._machine.domid), PATIENCE) as call:
            nodes = call("query-named-block-nodes", {"flat": True})
            backends = call("query-blockstats", {})
        images = {node["node-name"]: node["file"] for node in nodes}
        found: dict[str, list[Reading]] = {}
        for backend in backends:
            stats, counts = backend["stats"], {}
            for way, theirs in (("read", "rd"), ("write", "wr")):
                counts[f"{way}s"] = counts[f"timed_{way}s"] = stats[f"{theirs}_operations"]
                counts[f"{way}_bytes"] = stats[f"{theirs}_bytes"]
                counts[f"{way}_time"] = stats[f"{theirs}_total_time_ns"] / 1e9
            if image := images.get(backend.get("node-name")):
                found.setdefault(image, []).append(Reading.now(counts))
        # An HVM guest has an image twice: as an emulated disk, and as a PV one.
        return {image: io_counters.together(each) for image, each in found.items()}
