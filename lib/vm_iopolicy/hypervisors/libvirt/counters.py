"""Reads QEMU's I/O counters and limits for each disk of the running libvirt domains."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any

from vm_iopolicy.engine.guest import BlockJob, Guest, GuestDisk
from vm_iopolicy.engine.settings import shared_limits
from vm_iopolicy.host.block import io_counters, mounts
from vm_iopolicy.host.block.io_counters import MaxRate, Reading, Served
from vm_iopolicy.hypervisors.libvirt import block_jobs, direct_calls, guest_description
from vm_iopolicy.hypervisors.libvirt.connection import (
    MOST_OPEN,
    SILENT,
    Connection,
    DomainHandle,
    api,
    translated,
)
from vm_iopolicy.hypervisors.libvirt.settings.iotune import REQUEST_SIZE, rates_in
from vm_iopolicy.hypervisors.libvirt.settings.limits import KINDS_OUTSIDE_QEMU
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, number
from vm_iopolicy.policy.runtime.setting_types import HostSettings
from vm_iopolicy.util.errors import Busy, Gone

TRIES, RETRY_DELAY = 10, 0.1


class GuestList:
    """Lists the running domains. After a failure, it connects to libvirt again."""

    title = "libvirt"

    def __init__(self) -> None:
        self._connection: Connection | None = None
        self._open_calls = threading.Semaphore(MOST_OPEN)

    def running(self, host: HostSettings) -> list[QemuCounters]:
        connection, self._connection = self._connection or Connection(), None
        # ID() is cached, while isActive() would cost a call to libvirtd for each domain.
        domains = [each for each in connection.domains() if each.handle.ID() >= 0]
        self._connection = connection
        stuck = [each for each in domains if each.is_stuck()]
        not_asked = f"not asked, while {len(stuck)} other QEMUs do not answer"
        others = not_asked if len(stuck) >= MOST_OPEN else None
        return [
            QemuCounters(each, self._open_calls, SILENT if each in stuck else others)
            for each in domains
        ]


class QemuCounters:
    """Reads one domain's counters. `obstacle`, if set, is why its QEMU must not be asked."""

    def __init__(
        self, domain: DomainHandle, open_calls: threading.Semaphore, obstacle: str | None
    ) -> None:
        self.name = domain.name
        self.id = domain.id
        self.key = domain.uuid
        self.instance = f"{domain.uuid}:{domain.handle.ID()}"
        self.trouble = obstacle
        self.jobs: list[BlockJob] = []
        self._domain = domain
        self._open_calls = open_calls
        self._obstacle = obstacle

    def describe(self) -> Guest:
        if self._obstacle == SILENT:
            raise Busy(SILENT)
        with translated():
            xml = self._domain.live_xml()
        if not xml:
            raise Gone(f"{self.name} has stopped")
        self._live = Definition(xml)
        guest = guest_description.guest_of(self._live, running=True)
        in_qemu = [disk for disk in guest.disks if disk.kind not in KINDS_OUTSIDE_QEMU]
        self._has_counts = any(not disk.removable for disk in in_qemu)
        # libvirt has no counters for an empty drive.
        self._disks = [d.name for d in in_qemu if not d.removable or d.path or d.is_remote]
        self._is_on_network = any(map(_is_on_network, in_qemu))
        return guest

    def read(self) -> dict[str, Served]:
        readings: dict[str, Reading] = {}
        try:
            readings = {} if self._obstacle else self._ask_qemu()
            if readings and block_jobs.may_have_any(self.name):
                with self._open_calls, suppress(api.libvirtError):  # The job may just have ended.
                    is_free = not self._domain.why_unchangeable()
                    self.jobs = block_jobs.of(self._domain, self._disks) if is_free else []
        except Busy as error:
            self.trouble = error.message
        return {name: self._served(name, readings) for name in self._live.disks}

    def _ask_qemu(self) -> dict[str, Reading]:
        for _ in range(TRIES):
            with self._open_calls, translated():
                readings = self._ask_each_disk() if self._is_on_network else self._ask_all_disks()
            if readings or not self._has_counts:
                return readings
            time.sleep(RETRY_DELAY)
        raise Busy("libvirt has no counters for it at the moment")

    def _ask_all_disks(self) -> dict[str, Reading]:
        """Without NOWAIT, libvirt would wait for up to 30 s while another call has the monitor."""
        no_wait = api.VIR_CONNECT_GET_ALL_DOMAINS_STATS_NOWAIT
        ask = self._domain.connection.handle.domainListGetStats
        answers = ask([self._domain.handle], api.VIR_DOMAIN_STATS_BLOCK, no_wait)
        return _readings(answers[0][1]) if answers else {}

    def _ask_each_disk(self) -> dict[str, Reading]:
        """The call for all disks examines every image, which stops the guest on a busy server."""
        readings = {}
        # This call has no NOWAIT.
        for disk in () if self._domain.is_stuck() else self._disks:
            # The disk may have been detached since the guest was described.
            with suppress(api.libvirtError):
                readings[disk] = direct_calls.read_counters(self._domain.handle, disk)
        return readings

    def _served(self, name: str, readings: dict[str, Reading]) -> Served:
        iotune = self._live.iotune_in_force(name)
        limit, burst = (rates_in(iotune, form) for form in ("", "_max"))
        max_rates = {}
        if name in readings:
            sharing = [name, *self._live.throttle_group(name)]
            used = io_counters.together(readings[each] for each in sharing if each in readings)
            size = {"request_size": number(iotune[REQUEST_SIZE])} if REQUEST_SIZE in iotune else {}
            bursts = shared_limits.for_kernel(burst | size)
            for key, rate in shared_limits.for_kernel(limit | size).items():
                count = sum(
                    used.counts[io_counters.IO_MAX[field]] for field in shared_limits.IO_MAX[key]
                )
                max_rates[key] = MaxRate(used.at, count, rate, bursts.get(key, 0))
        own_limit = rates_in(self._live.get(f"disk/{name}/iotune") or {})
        return Served(readings.get(name), own_limit, max_rates)


def _is_on_network(disk: GuestDisk) -> bool:
    return any(
        each.kind == "network" or each.uri or (each.path and mounts.is_served(each.path))
        for each in disk.layers()
    )


def _readings(stats: dict[str, Any]) -> dict[str, Reading]:
    found = {}
    for block in (f"block.{n}" for n in range(stats.get("block.count", 0))):
        if f"{block}.rd.reqs" not in stats:
            continue
        counts = {}
        for direction, prefix in (("read", f"{block}.rd"), ("write", f"{block}.wr")):
            counts[f"{direction}s"] = counts[f"timed_{direction}s"] = stats[f"{prefix}.reqs"]
            counts[f"{direction}_bytes"] = stats[f"{prefix}.bytes"]
            counts[f"{direction}_time"] = stats[f"{prefix}.times"] / 1e9
        counts["flushes"] = stats.get(f"{block}.fl.reqs", 0)
        found[stats[f"{block}.name"]] = Reading.now(counts)
    return found
