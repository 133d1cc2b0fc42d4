"""Steering's part of each of the governor's cycles.

It runs in the governor's thread, so systemd's watchdog notices when it gets stuck. It never waits
long for libvirt, and it does not take the ledger's lock.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from vm_iopolicy.engine.qos import steered_datastores
from vm_iopolicy.engine.qos.steered_datastores import DatastoreReport, SteeredDatastore
from vm_iopolicy.governor.cycle import Cycle, SteeredMember
from vm_iopolicy.governor.steering.controller_types import Rate
from vm_iopolicy.host import datastore_counters, kernel_files
from vm_iopolicy.host.block import io_counters
from vm_iopolicy.host.block.io_counters import Counts, Reading
from vm_iopolicy.service.own_events import OwnEvents
from vm_iopolicy.service.steering.datastore import Datastore
from vm_iopolicy.service.steering.io_max_throttles import IoMaxThrottles
from vm_iopolicy.service.steering.rate_sums import total_of
from vm_iopolicy.service.steering.throttle_types import Cap, Flow, InQemu, Place
from vm_iopolicy.state import capped_domains, pause
from vm_iopolicy.util import files
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.service.steering.qemu_throttles import QemuThrottles

# The seconds for which a cycle waits for libvirt. A later answer is used in the next cycle.
LONGEST_WAIT = 0.5
# With more participants than this, only every second cycle steers.
MANY_PARTICIPANTS = 50
# For a shared limit, a member's use in QEMU counts as at least its mean over this many divisions.
# Otherwise each short dip would move the caps, and QEMU lets extra requests through at each write.
DIVISIONS_IN_MEAN = 5
PAUSED = "the host is paused; see: vm-iopolicy resume"


class Steering:
    def __init__(self, paths: Paths, events: OwnEvents) -> None:
        self.io_max = IoMaxThrottles()
        self._paths = paths
        self._events = events
        self._qemu: QemuThrottles | None = None
        self._entries: list[SteeredDatastore] = []
        self._datastores: dict[str, Datastore] = {}
        self._in_qemu: dict[str, InQemu] = {}  # By the domain's UUID.
        self._limited: set[str] = set()  # The cgroups that are members of a shared limit.
        self._due: list[Datastore] = []
        self._is_paused = False
        self._flows: dict[str, Flow] = {}  # By the name that the governor's divider has for each.
        self._divided: dict[Place, list[Reading | None]] = {}  # The counters at recent divisions.
        self._last_report: dict[str, DatastoreReport] | None = None
        if capped_domains.uuids():
            self._qemu_throttles()

    @property
    def is_idle(self) -> bool:
        """Whether nothing is steered, and no cap is left to remove."""
        return not self._entries and (not self._qemu or self._qemu.is_idle)

    def update(self, entries: list[SteeredDatastore], limited: set[str]) -> None:
        """Follow a change of the ledger. `limited` has the members of the shared limits."""
        self._entries, self._limited, self._in_qemu = entries, limited, {}
        for entry in entries:
            for each in entry.participants:
                if names := {disk["name"] for disk in each["disks"] if not disk["device"]}:
                    disks, datastores = self._in_qemu.get(each["key"], InQemu())
                    self._in_qemu[each["key"]] = InQemu(disks | names, datastores | {entry.id})
        if self._in_qemu or self._qemu:
            self._qemu_throttles().follow(self._in_qemu)
        self._datastores = {e.id: self._datastores.get(e.id) or Datastore() for e in entries}
        for entry in entries:
            self._datastores[entry.id].update(entry, self.io_max, self._qemu)

    def measure(self, is_full: bool) -> None:
        """Read the kernel's counters, and the guests' on the datastores that are due."""
        if (is_paused := pause.current(self._paths) is not None) != self._is_paused:
            self._is_paused = is_paused
            self._start_afresh()
        self._due = []
        is_many = sum(len(entry.participants) for entry in self._entries) > MANY_PARTICIPANTS
        if is_paused or (is_many and not is_full):
            return
        settings = [entry.settings for entry in self._entries]
        counters = datastore_counters.read(
            {device for each in settings for device in each["devices"]},
            any(each["nfs_servers"] for each in settings),
        )
        for datastore in self._datastores.values():
            datastore.look(counters)
            participants = datastore.entry.participants
            if datastore.is_due() or any(each["cgroup"] in self._limited for each in participants):
                self._due.append(datastore)
        if self._qemu and self._due:
            silent = {id_ for id_, datastore in self._datastores.items() if datastore.is_silent}
            self._qemu.read_counters({datastore.entry.id for datastore in self._due}, silent)
            self._qemu.wait(LONGEST_WAIT)

    def members(self) -> dict[str, SteeredMember]:
        """Return the members of shared limits by cgroup, with their use since the last call."""
        weights: dict[str, int] = {}
        places: dict[str, set[Place]] = {}
        for each in (each for entry in self._entries for each in entry.participants):
            if (cgroup := each["cgroup"]) and cgroup in self._limited:
                weights[cgroup] = each["weight"]
                own = {(each["key"], disk["name"]) for disk in each["disks"] if not disk["device"]}
                places[cgroup] = places.get(cgroup, set()) | own
        earlier, self._divided, self._flows = self._divided, {}, {}
        return {
            cgroup: SteeredMember(weight, self._use_in_qemu(sorted(places[cgroup]), earlier))
            for cgroup, weight in weights.items()
        }

    def steer(self, cycle: Cycle) -> None:
        """Decide the caps, and begin to write those in QEMU."""
        for datastore in self._due:
            datastore.steer(cycle.parts)
        for uuid in self._events.take_changed():
            if self._qemu:
                self._qemu.notice_change(uuid)
        if not self._due and self._entries and not self._is_paused:
            return
        in_kernel: dict[Flow, Rate] = {}
        in_qemu: dict[Flow, Rate] = {}
        for datastore in self._datastores.values():
            for flow, cap in datastore.caps.items():
                caps = in_kernel if flow.direction else in_qemu
                caps[flow] = Rate(*map(min, cap, caps[flow])) if flow in caps else cap
        self.io_max.set_caps(in_kernel)
        if self._qemu:
            shares = {f: {"iops": c.iops, "bandwidth": c.bps} for f, c in in_qemu.items()}
            active = {id_ for id_, datastore in self._datastores.items() if datastore.is_active}
            self._qemu.follow(self._in_qemu)
            if self._is_paused:
                self._qemu.lift_caps()
            else:
                self._qemu.set_caps(shares, self._shared_limit_caps(cycle), active)

    def report(self) -> None:
        path = kernel_files.path(steered_datastores.REPORT)
        if not self._entries:
            files.remove(path)
            return
        is_written = self._last_report is not None and os.path.exists(path)
        report = self._last_report or {}
        if self._due or self._is_paused or not is_written:
            trouble = PAUSED if self._is_paused else None
            report = {id_: each.report(trouble) for id_, each in self._datastores.items()}
        if is_written and report == self._last_report:
            os.utime(path)
        else:
            files.write_record(path, steered_datastores.REPORT_VERSION, {"datastores": report})
        self._last_report = report

    def lapse(self) -> None:
        """End all caps, and forget what has been learnt."""
        self.io_max = IoMaxThrottles()
        if self._qemu:
            self._qemu.lift_caps()
        self._start_afresh()

    def remove_caps_in_qemu(self) -> None:
        """Wait until they are gone. The governor removes those in io.max, with its other lines."""
        if self._qemu:
            self._qemu.remove_all()

    def _start_afresh(self) -> None:
        self._datastores, self._flows, self._due = {}, {}, []
        self.update(self._entries, self._limited)

    def _qemu_throttles(self) -> QemuThrottles:
        """A Xen host may not have libvirt's binding, so this is imported only when it is needed."""
        from vm_iopolicy.service.steering.qemu_throttles import QemuThrottles

        self._qemu = self._qemu or QemuThrottles(self._paths, self._events)
        return self._qemu

    def _use_in_qemu(
        self, places: list[Place], earlier: dict[Place, list[Reading | None]]
    ) -> dict[str, Counts]:
        if not (places and self._qemu) or self._is_paused or self._qemu.trouble(places[0]):
            return {}
        rates = {}
        for place in places:
            reading, before = self._qemu.reading(place), earlier.get(place, [None])
            self._divided[place] = [*before, reading][-DIVISIONS_IN_MEAN:]
            latest = io_counters.rates(before[-1], reading)
            latest = self._qemu.latest_use(place) if latest is None else latest
            rates[place] = max(latest, io_counters.rates(before[0], reading) or {}, key=total_of)
        flows = {str(flow): flow for flow in self._qemu.flows(rates)}
        self._flows |= flows
        return {
            name: io_counters.together(Reading(0, rates[place]) for place in flow.places).counts
            for name, flow in flows.items()
        }

    def _shared_limit_caps(self, cycle: Cycle) -> dict[Flow, Cap]:
        return {
            flow: dict(cycle.caps_in_qemu[name])
            for name, flow in self._flows.items()
            if name in cycle.caps_in_qemu and flow.owner in self._in_qemu
        }
