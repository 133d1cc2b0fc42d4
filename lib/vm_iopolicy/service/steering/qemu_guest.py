"""What steering knows of one libvirt guest's throttles, and the calls that change them."""

from __future__ import annotations

import time
from concurrent.futures import Future
from typing import NamedTuple

from vm_iopolicy.host.block import io_counters
from vm_iopolicy.host.block.io_counters import Counts, Reading
from vm_iopolicy.hypervisors.libvirt import direct_calls, guest_description, throttle_caps
from vm_iopolicy.hypervisors.libvirt.connection import SILENT, Connection, DomainHandle, translated
from vm_iopolicy.hypervisors.libvirt.settings.capped_iotune import capped, without_bursts
from vm_iopolicy.hypervisors.libvirt.settings.iotune import Iotune
from vm_iopolicy.hypervisors.libvirt.storage_check import StorageCheck
from vm_iopolicy.hypervisors.libvirt.xml import cap_record
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.service.own_events import OwnEvents
from vm_iopolicy.service.steering.burst_debt import BurstDebt
from vm_iopolicy.state import capped_domains, domain_files
from vm_iopolicy.util.errors import Gone
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.threads import in_background

# A guest whose counters or caps are overdue by this many seconds is no longer steered.
PATIENCE = 6.0
# An event can be lost, so a capped guest's throttles are read again after this many seconds.
READ_AGAIN = 45.0
# The seconds between two checks of the storage, and those for which a good result is relied on.
CHECK_AGAIN, CHECK_VALID = 1.0, 2.5


class ThrottleCap(NamedTuple):
    rates: dict[str, int]  # By the policy's keys.
    read_part: float = 0.5


class Request(NamedTuple):
    """The caps that a guest is to have, by throttle."""

    caps: dict[str, ThrottleCap]
    # Whether its datastores are completing requests, so that a throttle can be turned off safely.
    may_turn_off: bool = False
    # The throttles that have used their bursts, and must not get new ones by being written.
    in_debt: frozenset[str] = frozenset()


class Layout(NamedTuple):
    """By the disk's name: the throttle that it is in, and its limit."""

    throttles: dict[str, str]
    limits: dict[str, Iotune]


class QemuGuest:
    """Several threads use this, so each field is replaced as a whole and never changed."""

    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        self.domain: DomainHandle | None = None
        self.disks: frozenset[str] = frozenset()  # Those that are steered.
        self.layout = Layout({}, {})
        self.readings: dict[str, Reading] = {}
        self.used: dict[str, Counts] = {}  # Per second, by the disk's name.
        self.unanswered_since: float | None = None
        self.wanted = Request({})
        self.in_force: dict[str, ThrottleCap] = {}
        self.is_throttled = True  # Whether QEMU may have a value of ours, even one out of reach.
        self.out_of_reach: dict[str, StorageCheck] = {}  # The throttles that wait to be turned off.
        self.debt = BurstDebt()
        self.is_stale = True  # Whether someone else may have changed the guest.
        self.is_being_read = self.is_being_changed = False
        self.due_since: float | None = None
        self.failure: str | None = None  # Of the last change.
        # Why the last reading failed, and the last such cause that was logged.
        self.read_failure: str | None = None
        self.logged_failure: str | None = None
        self.retry_at = 0.0
        self._read_at = 0.0
        self._without_bursts: frozenset[str] = frozenset()
        self._check: Future[None] | None = None
        self._check_at = 0.0
        self._safe_until: dict[str, float] = {}  # For turning off, by throttle.

    @property
    def name(self) -> str:
        return self.domain.name if self.domain else self.uuid

    def is_due(self) -> bool:
        """Whether `carry_out` has something to do."""
        caps, may_turn_off, in_debt = self.wanted
        has_leftovers = not self._without_bursts <= in_debt or any(
            may_turn_off or self._is_safe(throttle) for throttle in self.out_of_reach
        )
        is_old = bool(caps) and time.monotonic() - self._read_at > READ_AGAIN
        return self.is_stale or is_old or has_leftovers or caps != self.in_force

    def trouble(self) -> str | None:
        if self.failure and _is_overdue(self.due_since):
            return self.failure
        if _is_overdue(self.unanswered_since):
            return self.read_failure or SILENT
        return SILENT if _is_overdue(self.due_since) else None

    def read_counters(self, connection: Connection) -> None:
        """Read the steered disks, and those that share a throttle with one. This can hang."""
        domain, throttles = self.domain, self.layout.throttles
        if not domain or domain.connection is not connection:
            # A guest that has come from other storage needs a handle of this connection.
            self.is_stale = True
            return
        # A call would wait for 30 s behind any other that this QEMU does not answer.
        if (self.is_being_changed or _is_overdue(self.unanswered_since)) and domain.is_stuck():
            return
        steered = {throttles.get(disk) for disk in self.disks}
        with translated():
            readings = {
                disk: direct_calls.read_counters(domain.handle, disk)
                for disk, throttle in throttles.items()
                if throttle in steered
            }
        self.used = {
            disk: io_counters.rates(self.readings.get(disk), reading) or {}
            for disk, reading in readings.items()
        }
        self.readings, self.unanswered_since = readings, None

    def check_storage(self) -> None:
        """Begin to find out which of the throttles that are out of reach can be turned off."""
        is_free = not self._check or self._check.done()
        if self.out_of_reach and self.domain and is_free and time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + CHECK_AGAIN
            self._check = in_background(self._check_storage, self.domain)

    def carry_out(self, connection: Connection, paths: Paths, events: OwnEvents) -> None:
        """Read the guest's limits, and give it the caps that are wanted. This can hang."""
        request, self.is_stale = self.wanted, False
        try:
            with translated(), domain_files.lock(paths, self.uuid, deadline=0):
                if not (self.domain and self.domain.connection is connection):
                    handle = connection.handle.lookupByUUIDString(self.uuid)
                    self.domain = DomainHandle(connection, handle)
                self._write(self.domain, request, events)
        except Gone:
            self.domain, self.is_throttled = None, False
            self.readings, self.used, self.unanswered_since = {}, {}, None
            self.out_of_reach, self._without_bursts = {}, frozenset()
            capped_domains.unmark(self.uuid)
        except BaseException:
            self.is_stale = True
            raise
        self.in_force, self.due_since, self.failure = request.caps, None, None

    def _write(self, domain: DomainHandle, request: Request, events: OwnEvents) -> None:
        throttle_caps.refuse_if_busy(domain)
        if not (xml := domain.live_xml()):
            raise Gone(f"{domain.name} has stopped")
        live, self._read_at = Definition(xml), time.monotonic()
        throttles = throttle_caps.throttles(live)
        self.layout = Layout(throttles, {d: throttle_caps.limit_of(live, d) for d in throttles})
        waiting = {
            throttle
            for throttle in throttle_caps.only_capped(live) - request.caps.keys()
            if not (request.may_turn_off or self._is_safe(throttle))
        }
        values = dict.fromkeys(waiting, throttle_caps.OUT_OF_REACH)
        for throttle, cap in request.caps.items():
            if throttles.get(throttle) == throttle:
                values[throttle] = capped(self.layout.limits[throttle], *cap)
        withheld = set()
        for throttle in request.in_debt.intersection(throttles.values()):
            wanted = values.get(throttle, self.layout.limits[throttle])
            if not cap_record.is_same(wanted, live.iotune_in_force(throttle)):
                values[throttle] = without_bursts(wanted)
                withheld.add(throttle)
        if values:
            self.is_throttled = True
            capped_domains.mark(self.uuid)
        throttle_caps.write(domain, live, values, lambda *call: events.expect(self.uuid, *call))
        disks = guest_description.disks_of(live) if waiting else []
        failed = {name for name, check in self.out_of_reach.items() if not check.may_probe}
        self.out_of_reach = {
            disk.name: StorageCheck(disk, live.disks[disk.name], disk.name not in failed)
            for disk in disks
            if disk.name in waiting
        }
        self._without_bursts, self._safe_until = frozenset(withheld), {}
        if not values:
            self.is_throttled = False
            capped_domains.unmark(self.uuid)

    def _check_storage(self, domain: DomainHandle) -> None:
        try:
            for throttle, check in self.out_of_reach.items():
                if check.is_safe(domain):
                    self._safe_until = self._safe_until | {throttle: time.monotonic() + CHECK_VALID}
        except Exception:
            # The guest may have stopped, or lost the disk.
            self.is_stale = True

    def _is_safe(self, throttle: str) -> bool:
        return time.monotonic() < self._safe_until.get(throttle, 0)


def _is_overdue(since: float | None) -> bool:
    return since is not None and time.monotonic() - since > PATIENCE
