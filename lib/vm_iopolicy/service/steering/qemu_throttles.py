"""Counts a guest's I/O with libvirt's block statistics, and caps it with QEMU's throttle."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Collection
from concurrent import futures

from vm_iopolicy.governor.limit_usage import counted_towards
from vm_iopolicy.governor.steering.controller_types import UNLIMITED, Rate
from vm_iopolicy.host import log
from vm_iopolicy.host.block import io_counters
from vm_iopolicy.host.block.io_counters import Counts, Reading
from vm_iopolicy.hypervisors.libvirt import daemon
from vm_iopolicy.hypervisors.libvirt.connection import SILENT
from vm_iopolicy.hypervisors.libvirt.settings.iotune import rates_in
from vm_iopolicy.service.own_events import OwnEvents
from vm_iopolicy.service.steering.burst_debt import qemu_factor
from vm_iopolicy.service.steering.qemu_calls import QemuCalls
from vm_iopolicy.service.steering.qemu_guest import QemuGuest, Request, ThrottleCap
from vm_iopolicy.service.steering.rate_sums import added, total_of
from vm_iopolicy.service.steering.throttle_types import Cap, Flow, InQemu, Place
from vm_iopolicy.state import capped_domains
from vm_iopolicy.util.paths import Paths

# A cap that would change by less than this fraction is kept. Each write restarts QEMU's count.
SLACK = 0.02
# A share of this much of the limit needs no cap. After each write QEMU lets a tenth of a second's
# requests through at once, so a changing cap that is any higher could exceed the limit.
NEAR_LIMIT = 0.95
# The disks that only share a throttle group with a capped disk keep this many times their use.
ROOM_FOR_OTHERS = 1.25
# In seconds, for each of the two passes of `remove_all`. systemd allows a service 90 to stop.
LONGEST_PASS, TIME_PER_GUEST, INTERVAL = 5.0, 0.1, 0.1
LEFT_OUT_OF_REACH = (
    "its storage may not answer, so its throttle stays on, at a rate that no disk reaches, "
    "until vm-iopolicy.service runs again"
)


class QemuThrottles:
    def __init__(self, paths: Paths, events: OwnEvents) -> None:
        self._paths = paths
        self._events = events
        self._guests: dict[str, QemuGuest] = {}
        # By the ids of the guests' datastores. A guest that is no longer steered has none.
        self._calls: dict[frozenset[str], QemuCalls] = {}
        # An earlier run of the service may have left caps.
        self.follow(dict.fromkeys(capped_domains.uuids(), InQemu()))

    @property
    def is_idle(self) -> bool:
        """Whether no guest is steered, and none has a cap left."""
        return not self._guests

    def follow(self, steered: dict[str, InQemu]) -> None:
        """Steer these guests, given by UUID. Any other guest is kept until its caps are gone."""
        kept = {
            uuid: guest
            for uuid, guest in self._guests.items()
            # A cap that is only wanted may be waiting in a writer's queue.
            if uuid in steered or guest.wanted.caps or guest.is_being_changed or guest.is_throttled
        }
        self._guests = kept | {uuid: QemuGuest(uuid) for uuid in steered.keys() - kept.keys()}
        by_storage = defaultdict(list)
        for uuid, guest in self._guests.items():
            guest.disks, datastores = steered.get(uuid, InQemu())
            by_storage[datastores].append(guest)
        self._calls = {
            ids: self._calls.get(ids) or QemuCalls(self._paths, self._events)
            for ids in {*by_storage, *(ids for ids, c in self._calls.items() if not c.is_idle())}
        }
        for ids, calls in self._calls.items():
            calls.guests = by_storage[ids]

    def notice_change(self, uuid: str) -> None:
        if guest := self._guests.get(uuid):
            guest.is_stale = True

    def read_counters(self, due: Collection[str], silent: Collection[str]) -> None:
        """Begin to read the guests of the datastores that are due.

        Those on `silent` storage are not asked, because they have completed nothing.
        """
        for ids, calls in self._calls.items():
            if ids.issubset(silent):
                for guest in calls.guests:
                    guest.readings = {n: Reading.now(r.counts) for n, r in guest.readings.items()}
                    guest.used, guest.unanswered_since = {}, None
            elif not ids.isdisjoint(due):
                calls.read_counters()

    def wait(self, seconds: float) -> None:
        """Give the calls that are under way time to end."""
        futures.wait([call for calls in self._calls.values() for call in calls.running()], seconds)

    def remove_all(self) -> None:
        """Remove all caps, and wait for that. One that stays keeps its mark, for the next run."""
        capped = [guest for guest in self._guests.values() if guest.is_throttled]
        active = {guest for guest in capped if guest.wanted.may_turn_off}
        # Turning a throttle off can hang, so every cap is first raised out of reach.
        for is_last in (False, True):
            for guest in self._guests.values():
                guest.wanted = Request({}, is_last and guest in active)
            give_up = time.monotonic() + LONGEST_PASS + TIME_PER_GUEST * len(capped)
            while daemon.is_running() and time.monotonic() < give_up:
                if not any(
                    guest.is_due() or guest.is_being_changed or (is_last and guest.out_of_reach)
                    for guest in capped
                ):
                    break
                for calls in self._calls.values():
                    calls.write_caps()
                time.sleep(INTERVAL)
        for guest in (guest for guest in capped if capped_domains.is_marked(guest.uuid)):
            if guest.out_of_reach and not guest.is_due():
                log.emit("failed", LEFT_OUT_OF_REACH, log.WARNING, guest.name)
                continue
            why = (guest.failure or SILENT) if daemon.is_running() else "libvirtd is not running"
            message = f"it may keep a cap until vm-iopolicy.service runs again: {why}"
            log.emit("failed", message, log.ERROR, guest.name)

    def latest_use(self, place: Place) -> Counts:
        return self._guests[place[0]].used.get(place[1], {})

    def reading(self, place: Place) -> Reading | None:
        return self._guests[place[0]].readings.get(place[1])

    def trouble(self, place: Place) -> str | None:
        return self._guests[place[0]].trouble()

    def flows(self, used: dict[Place, Counts]) -> dict[Flow, Rate]:
        by_throttle = defaultdict(list)
        for uuid, disk in used:
            by_throttle[uuid, self._guests[uuid].layout.throttles.get(disk, disk)].append(disk)
        return {
            Flow(uuid, tuple(disks)): added([total_of(used[uuid, disk]) for disk in disks])
            for (uuid, _), disks in by_throttle.items()
        }

    def limit(self, flow: Flow) -> Rate:
        if not (iotune := self._guests[flow.owner].layout.limits.get(flow.names[0])):
            return UNLIMITED
        most = rates_in(iotune)
        return Rate(most.get("iops", math.inf), most.get("bandwidth", math.inf))

    def cap_in_force(self, place: Place) -> dict[str, int]:
        guest = self._guests[place[0]]
        cap = guest.in_force.get(guest.layout.throttles.get(place[1], ""))
        return cap.rates if cap else {}

    def set_caps(
        self, shares: dict[Flow, Cap], parts: dict[Flow, Cap], active: Collection[str]
    ) -> None:
        """Begin to write the lower of each share and each part of a shared limit, and no other cap.

        `active` has the datastores that have completed requests lately. Any other may be dead.
        """
        wanted: dict[str, dict[str, Cap]] = defaultdict(dict)
        for (uuid, throttle), cap in self._by_throttle(shares).items():
            if within := _within_limit(self._guests[uuid], throttle, cap):
                wanted[uuid][throttle] = within
        # A part above the disk's limit is still needed, because a burst counts for the tenant too.
        for (uuid, throttle), cap in self._by_throttle(parts).items():
            lowest = wanted[uuid].setdefault(throttle, {})
            lowest |= {key: min(rate, lowest.get(key, rate)) for key, rate in cap.items()}
        for ids, calls in self._calls.items():
            for guest in calls.guests:
                own = wanted.get(guest.uuid, {}).items()
                guest.wanted = Request(
                    {throttle: _steady(guest, throttle, cap) for throttle, cap in own},
                    bool(ids) and ids.issubset(active),
                    guest.debt.in_debt(*guest.layout, guest.readings if ids else {}),
                )
            calls.write_caps()

    def lift_caps(self) -> None:
        """Begin to give every disk its own limit and burst again."""
        for calls in self._calls.values():
            for guest in calls.guests:
                guest.wanted = Request({})
            calls.write_caps()

    def _by_throttle(self, caps: dict[Flow, Cap]) -> dict[Place, Cap]:
        """Add up the caps of the flows in each throttle, and leave room for its other disks."""
        flows = defaultdict(list)
        for flow in caps:
            throttles = self._guests[flow.owner].layout.throttles
            if flow.names[0] in throttles:
                flows[flow.owner, throttles[flow.names[0]]].append(flow)
        found = {}
        for (uuid, throttle), own in flows.items():
            guest, capped = self._guests[uuid], {name for flow in own for name in flow.names}
            others = [
                guest.used.get(disk, {})
                for disk, its_throttle in guest.layout.throttles.items()
                if its_throttle == throttle and disk not in capped
            ]
            found[uuid, throttle] = {
                key: sum(caps[flow].get(key, 0) for flow in own)
                + ROOM_FOR_OTHERS * sum(counted_towards(counts, key) for counts in others)
                for key in caps[own[0]]
            }
        return found


def _use_of(guest: QemuGuest, throttle: str) -> Counts:
    throttles = guest.layout.throttles
    own = [Reading(0, used) for disk, used in guest.used.items() if throttles.get(disk) == throttle]
    return io_counters.together(own).counts if own else {}


def _within_limit(guest: QemuGuest, throttle: str, share: Cap) -> Cap:
    """Return the cap for a share. It is empty if the limit already keeps the disk to its share."""
    if not (iotune := guest.layout.limits.get(throttle)):
        return share
    used = _use_of(guest, throttle)
    limit = {
        key: rate / qemu_factor(iotune, used, key)
        for key, rate in rates_in(iotune).items()
        if key in share
    }

    def filled(rates: Cap) -> float:
        return max((counted_towards(used, key) / max(1, n) for key, n in rates.items()), default=0)

    if limit and NEAR_LIMIT * filled(share) <= filled(limit):
        return {}
    return {key: min(rate, limit.get(key, rate)) for key, rate in share.items()}


def _steady(guest: QemuGuest, throttle: str, cap: Cap) -> ThrottleCap:
    """Return the cap in QEMU's terms, or the guest's present cap if that is nearly the same."""
    limit, read_part = guest.layout.limits.get(throttle, {}), 0.5
    if limit or any("_" in key for key in cap):
        used = _use_of(guest, throttle)
        if (iops := total_of(used).iops) and any("_" in key for key in (*cap, *rates_in(limit))):
            read_part = round(used.get("reads", 0) / iops, 1)
        cap = {key: rate * qemu_factor(limit, used, key) for key, rate in cap.items()}
    new = ThrottleCap({key: max(1, round(rate)) for key, rate in cap.items()}, read_part)
    old = guest.wanted.caps.get(throttle)
    if not old or (old.rates.keys(), old.read_part) != (cap.keys(), read_part):
        return new
    return old if all(abs(n - old.rates[k]) <= SLACK * n for k, n in new.rates.items()) else new
