"""Reads the I/O counters of Xen's running domains from blkback or QEMU. It needs no cgroup."""

from __future__ import annotations

from vm_iopolicy.engine.guest import BlockJob, Guest
from vm_iopolicy.engine.settings import shared_limits
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disks, io_counters, qdisk
from vm_iopolicy.host.block.io_counters import Counts, Reading, Served
from vm_iopolicy.host.cgroup import adjustments, hierarchy, io_max
from vm_iopolicy.host.processes import Process
from vm_iopolicy.hypervisors.xen import enforce
from vm_iopolicy.hypervisors.xen.dom0 import identity, observe, xenstore
from vm_iopolicy.hypervisors.xen.dom0.identity import Identity
from vm_iopolicy.hypervisors.xen.guest_devices import (
    LOOP,
    PHY,
    TAP,
    GuestDevices,
    XenDisk,
    as_guest_disk,
)
from vm_iopolicy.policy.runtime.setting_types import HostSettings
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.units import SECTOR

STATISTICS = "/sys/bus/xen-backend/devices/vbd-{}-{}/statistics"
QEMU_TIMEOUT = 1.0


class GuestList:
    title = "Xen"

    def running(self, host: HostSettings) -> list[BackendCounters]:
        with xenstore.connect() as store:
            # Two domains can share a name in a migration. Sort the one that stays last, to keep it.
            order = sorted(
                identity.running_domains(store), key=lambda w: (not w.in_transit, w.domid)
            )
            named = {domain.name: domain for domain in order}
            return [
                BackendCounters(domain, observe.observe(store, domain), host)
                for domain in named.values()
            ]


class BackendCounters:
    def __init__(self, domain: Identity, machine: GuestDevices, host: HostSettings) -> None:
        self.name = domain.name
        self.id = domain.domain_id(host)
        self.key = enforce.key_of(domain.name)
        self.instance = domain.claim
        self.trouble: str | None = None
        self.jobs: list[BlockJob] = []
        self._machine = machine

    def describe(self) -> Guest:
        machine = self._machine
        described = [as_guest_disk(disk, self._is_direct(disk)) for disk in machine.disks]
        cgroup = next(filter(None, map(self._backend_cgroup, machine.disks)), None)
        return Guest(
            self.name, self.instance, described, scope=cgroup and cgroup.rpartition("/")[0]
        )

    def read(self) -> dict[str, Served]:
        by_image: dict[str, Reading] = {}
        if self._machine.qemu and any(map(self._is_served_by_qemu, self._machine.disks)):
            try:
                by_image = self._ask_qemu()
            except (Error, OSError):
                self.trouble = "its QEMU does not answer"
        return {
            disk.name: self._served(
                disk,
                by_image.get(disk.target) if self._is_served_by_qemu(disk) else self._blkback(disk),
            )
            for disk in self._machine.disks
        }

    def _served(self, disk: XenDisk, reading: Reading | None) -> Served:
        cgroup = self._backend_cgroup(disk)
        device = (
            cgroup
            and (
                disks.locate_device(disk.device) if disk.device else disks.locate(disk.target)
            ).device
        )
        if not (cgroup and device):
            return Served(reading, {}, {})
        held = io_max.limits_in(
            adjustments.original_lines(f"{hierarchy.TOP}{cgroup}/io.max").get(device.number, "")
        )
        limit = {
            key: held[fields[0]]
            for key, fields in shared_limits.IO_MAX.items()
            if len(fields) == 1 and fields[0] in held
        }
        max_rates = {
            key: max_rate
            for key, max_rate in io_counters.max_rates(cgroup).items()
            if f" {device.number} " in key
        }
        return Served(reading, limit, max_rates, cgroup)

    def _is_served_by_qemu(self, disk: XenDisk) -> bool:
        """QEMU serves qdisk disks, and emulates an HVM guest's disks until a PV driver loads."""
        is_emulated = self._machine.is_hvm and not (disk.connected or disk.ambiguous_threads)
        return bool(disk.target) and (disk.backing == TAP or is_emulated)

    def _is_direct(self, disk: XenDisk) -> bool:
        if self._is_served_by_qemu(disk):
            qemu = self._machine.qemu
            return bool(qemu and qdisk.is_direct(qemu, disk.target))
        if disk.backing == LOOP:
            return disks.is_direct_loop(disk.device)
        return disk.backing == PHY

    def _backend_cgroup(self, disk: XenDisk) -> str | None:
        """Return the cgroup of the disk's backend, if vm-iopolicy has placed it in the guest's."""
        backend: Process | None = next(iter(disk.threads), None)
        backend = self._machine.qemu if self._is_served_by_qemu(disk) else backend
        cgroup = (backend and backend.cgroup()) or ""
        return cgroup if cgroup.split("/")[-2:-1] == [f"xen-{self._machine.domid}"] else None

    def _blkback(self, disk: XenDisk) -> Reading | None:
        folder = STATISTICS.format(self._machine.domid, disk.devid)
        counts: Counts = {}
        for direction, prefix in (("read", "rd"), ("write", "wr")):
            requests, sectors = (
                kernel_files.read_optional(f"{folder}/{prefix}_{what}") for what in ("req", "sect")
            )
            if not (requests and sectors):
                return None
            counts |= {f"{direction}s": int(requests), f"{direction}_bytes": int(sectors) * SECTOR}
        counts["flushes"] = int(kernel_files.read_optional(f"{folder}/f_req") or 0)
        # blkback does not measure latency, so take that from the device beneath it.
        if device := disk.device and io_counters.of_device(disk.device):
            counts |= {key: device.counts[key] for key in io_counters.TIMES}
        return Reading.now(counts)

    def _ask_qemu(self) -> dict[str, Reading]:
        with qdisk.monitor(str(self._machine.domid), QEMU_TIMEOUT) as call:
            nodes = call("query-named-block-nodes", {"flat": True})
            backends = call("query-blockstats", {})
        images = {node["node-name"]: node["file"] for node in nodes}
        found: dict[str, list[Reading]] = {}
        for backend in backends:
            stats = backend["stats"]
            counts = {"flushes": stats.get("flush_operations", 0)}
            for direction, prefix in (("read", "rd"), ("write", "wr")):
                counts[f"{direction}s"] = counts[f"timed_{direction}s"] = stats[
                    f"{prefix}_operations"
                ]
                counts[f"{direction}_bytes"] = stats[f"{prefix}_bytes"]
                counts[f"{direction}_time"] = stats[f"{prefix}_total_time_ns"] / 1e9
            if image := images.get(backend.get("node-name")):
                found.setdefault(image, []).append(Reading.now(counts))
        # An HVM guest has an image twice: as an emulated disk, and as a PV one.
        return {image: io_counters.together(each) for image, each in found.items()}
