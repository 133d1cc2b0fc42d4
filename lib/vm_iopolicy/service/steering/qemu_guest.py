"""What steering knows of one libvirt guest's throttles, and the calls that change them."""

from __future__ import annotations

import time
from typing import NamedTuple

from vm_iopolicy.host.block import io_counters
from vm_iopolicy.host.block.io_counters import Counts, Reading
from vm_iopolicy.hypervisors.libvirt import direct_calls, throttle_caps
from vm_iopolicy.hypervisors.libvirt.connection import SILENT, Connection, DomainHandle, translated
from vm_iopolicy.hypervisors.libvirt.settings.capped_iotune import capped
from vm_iopolicy.hypervisors.libvirt.settings.iotune import Iotune
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.service.own_events import OwnEvents
from vm_iopolicy.state import capped_domains, domain_files
from vm_iopolicy.util.errors import Gone
from vm_iopolicy.util.paths import Paths

# A guest whose counters or caps are overdue by this many seconds is no longer steered.
PATIENCE = 6.0
# An event can be lost, so a capped guest's throttles are read again after this many seconds.
READ_AGAIN = 45.0


class ThrottleCap(NamedTuple):
    rates: dict[str, int]  # By the policy's keys.
    read_part: float = 0.5


class Request(NamedTuple):
    """The caps that a guest is to have, by throttle."""

    caps: dict[str, ThrottleCap]
    # Whether its storage is known to answer, so that a throttle can be turned off safely.
    may_turn_off: bool = True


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
        self.is_stale = True  # Whether someone else may have changed the guest.
        self.is_being_read = self.is_being_changed = False
        self.due_since: float | None = None
        self.failure: str | None = None
        self.retry_at = 0.0
        self._read_at = 0.0

    @property
    def name(self) -> str:
        return self.domain.name if self.domain else self.uuid

    def is_due(self) -> bool:
        """Whether `carry_out` has something to do."""
        caps, may_turn_off = self.wanted
        has_leftovers = self.is_throttled and may_turn_off and not caps
        is_old = bool(caps) and time.monotonic() - self._read_at > READ_AGAIN
        return self.is_stale or is_old or has_leftovers or caps != self.in_force

    def trouble(self) -> str | None:
        if self.failure and _is_overdue(self.due_since):
            return self.failure
        return SILENT if any(map(_is_overdue, (self.unanswered_since, self.due_since))) else None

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
        values = {} if request.may_turn_off else throttle_caps.out_of_reach(live)
        for throttle, cap in request.caps.items():
            if throttles.get(throttle) == throttle:
                values[throttle] = capped(self.layout.limits[throttle], *cap)
        if values:
            self.is_throttled = True
            capped_domains.mark(self.uuid)
        throttle_caps.write(domain, live, values, lambda *call: events.expect(self.uuid, *call))
        if not values:
            self.is_throttled = False
            capped_domains.unmark(self.uuid)


def _is_overdue(since: float | None) -> bool:
    return since is not None and time.monotonic() - since > PATIENCE
