"""Steers one datastore: turns counters into an observation, and the decision into caps."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from vm_iopolicy.engine.qos.steered_datastores import (
    DatastoreReport,
    Participant,
    ParticipantReport,
    SteeredDatastore,
)
from vm_iopolicy.governor.steering.controller import SHORT_PAUSE, Controller
from vm_iopolicy.governor.steering.controller_types import (
    Consumer,
    Decision,
    Observation,
    Rate,
    Report,
    Tenant,
)
from vm_iopolicy.host import datastore_counters, log
from vm_iopolicy.host.block import io_counters
from vm_iopolicy.host.block.io_counters import Counts, Reading
from vm_iopolicy.service import error_text
from vm_iopolicy.service.steering.rate_sums import added, total_of
from vm_iopolicy.service.steering.throttle_types import Flow, Place, Throttles

# A datastore with more participants than this is observed only every QUIET_INTERVAL seconds, while
# the kernel's counters show that it is not congested.
FEW_PARTICIPANTS, QUIET_INTERVAL = 20, 5.0
# With fewer requests than this in the storage on average, nobody waits for anybody.
QUIET_DEPTH = 1.0


class DiskGroup(NamedTuple):
    """The disks of one participant that compete with one weight."""

    participant: Participant
    weight: int
    places: dict[Place, Throttles]


class Datastore:
    def __init__(self) -> None:
        self.caps: dict[Flow, Rate] = {}
        self.is_silent = False  # Whether the kernel has seen it complete nothing in this cycle.
        self.is_active = False  # Whether anything is known to have completed lately.
        self._active_at = 0.0
        self._controller = Controller()
        self._decision = Decision({}, Report())
        self._groups: dict[str, DiskGroup] = {}
        # By the participant's key and the disk's name.
        self._places: dict[tuple[str, str], tuple[Place, Throttles]] = {}
        self._consumers: dict[str, Consumer] = {}
        self._troubles: dict[str, str] = {}  # By the participant's key.
        self._used: dict[Place, tuple[Reading | None, Counts]] = {}
        # The time and the kernel's counters at the last look, and at the last observation.
        self._looked: tuple[float, datastore_counters.Reading] = time.monotonic(), {}
        self._observed = self._looked
        self._is_quiet = False
        self._failure: str | None = None

    def update(self, entry: SteeredDatastore, io_max: Throttles, qemu: Throttles | None) -> None:
        """Take the participants and the settings from the ledger's entry."""
        self.entry, self._groups, self._places = entry, {}, {}
        taken = set()
        for participant in entry.participants:
            key = participant["key"]
            for disk in participant["disks"]:
                cgroup, device, own_weight = disk["cgroup"], disk["device"], disk["weight"]
                place = (cgroup, device) if cgroup and device else (key, disk["name"])
                if not (throttles := io_max if device else qemu):
                    continue
                self._places[key, disk["name"]] = place, throttles
                if place not in taken:
                    taken.add(place)
                    name = f"{key} {disk.get('competes_as', disk['name'])}" if own_weight else key
                    group = DiskGroup(participant, own_weight or participant["weight"], {})
                    self._groups.setdefault(name, group).places[place] = throttles
        self._used = {place: used for place, used in self._used.items() if place in taken}
        self.caps = {flow: cap for flow, cap in self.caps.items() if taken.issuperset(flow.places)}

    def look(self, counters: datastore_counters.Reading) -> None:
        """Find out from the kernel's counters alone whether the datastore is silent or quiet."""
        (then, before), self._looked = self._looked, (time.monotonic(), counters)
        done = self._done(before, counters)
        self.is_silent = bool(done and not done.requests)
        self._is_quiet = False
        if done and not self.caps and not self._decision.report.is_congested:
            seconds = done.time / 1000
            threshold = self._decision.report.threshold or 0
            self._is_quiet = seconds <= max(
                QUIET_DEPTH * (self._looked[0] - then), threshold * done.requests
            )

    def is_due(self) -> bool:
        # A throttle must not be turned off in the belief that the datastore is still active.
        if self.is_silent and self.is_active:
            return True
        if not self._is_quiet or len(self.entry.participants) <= FEW_PARTICIPANTS:
            return True
        return self._looked[0] - self._observed[0] >= QUIET_INTERVAL

    def steer(self, parts: dict[str, dict[str, float]]) -> None:
        """Decide the caps. `parts` has each cgroup's present part of a shared limit.

        An error ends this datastore's caps, and leaves those of the others alone.
        """
        try:
            self._steer(parts)
            self._failure = None
        except Exception as error:
            if (message := error_text.describe(error)) != self._failure:
                log.emit("failed", f"cannot steer {self.entry.name}: {message}", log.ERROR)
            self._failure, self.caps, self.is_active = message, {}, False
            self._controller, self._decision = Controller(), Decision({}, Report())

    def _steer(self, parts: dict[str, dict[str, float]]) -> None:
        (then, before), self._observed = self._observed, self._looked
        now, counters = self._looked
        done = self._done(before, counters)
        self._consumers, self._troubles, flows = {}, {}, {}
        for name, group in self._groups.items():
            if trouble := next(filter(None, (t.trouble(p) for p, t in group.places.items())), None):
                self._troubles[group.participant["key"]] = trouble
            else:
                self._consumers[name], flows[name] = self._observe(name, group, parts)
        stated = self.entry.settings
        self._decision = self._controller.step(
            Observation(
                now - then,
                self._consumers,
                done.time / 1000 / done.requests if done and done.requests else None,
                stated["latency"] / 1e6 if stated["latency"] else None,
                done.requests / (now - then) if done and now > then else 0,
            )
        )
        is_used = any(consumer.used.iops for consumer in self._consumers.values())
        self.is_active = bool(done.requests) if done else is_used
        if self.is_active:
            self._active_at = now
        elif self._decision.caps and now - self._active_at < SHORT_PAUSE:
            return
        self.caps = {}
        for name, cap in self._decision.caps.items() if self.is_active else ():
            # Capping the busiest flow at its part holds the total, and leaves the others room.
            used = self._consumers[name].used
            busiest = Rate(*map(max, zip(*flows[name].values(), strict=True)))
            scaled = (c * b / u if u else c for c, b, u in zip(cap, busiest, used, strict=True))
            self.caps |= dict.fromkeys(flows[name], Rate(*scaled))

    def report(self, trouble: str | None = None) -> DatastoreReport:
        seen, trouble = self._decision.report, trouble or self._failure
        if self._troubles and not self._consumers:
            trouble = trouble or next(iter(self._troubles.values()))
        unmet = {
            self._groups[name].participant["key"]: round(self._consumers[name].used.iops)
            for name in seen.unmet_minimums & self._consumers.keys() & self._groups.keys()
        }
        return {
            "trouble": trouble,
            "latency": _microseconds(seen.latency),
            "threshold": _microseconds(seen.threshold),
            "congested": seen.is_congested,
            "misses_target": seen.misses_latency_target,
            "capacity": round(seen.capacity.iops) if seen.capacity else None,
            "participants": {
                each["key"]: self._report_of(each, unmet.get(each["key"]))
                for each in self.entry.participants
            },
        }

    def _report_of(self, participant: Participant, unmet: int | None) -> ParticipantReport:
        key, caps, counts = participant["key"], {}, {}
        for disk in participant["disks"]:
            if found := self._places.get((key, disk["name"])):
                place, throttles = found
                counts[place] = self._used.get(place, (None, {}))[1]
                if cap := throttles.cap_in_force(place):
                    caps[disk["name"]] = cap
        used = added(list(map(total_of, counts.values())))
        return {
            "trouble": self._troubles.get(key),
            "unmet": unmet,
            "iops": round(used.iops),
            "bandwidth": round(used.bps),
            "latency": _microseconds(io_counters.latency(list(counts.values()))),
            "caps": caps,
        }

    def _observe(
        self, name: str, group: DiskGroup, parts: dict[str, dict[str, float]]
    ) -> tuple[Consumer, dict[Flow, Rate]]:
        used: dict[Throttles, dict[Place, Counts]] = {}
        for place, throttles in group.places.items():
            used.setdefault(throttles, {})[place] = self._rates(place, throttles.reading(place))
        flows: dict[Flow, Rate] = {}
        limits: list[Rate] = []
        for throttles, counts in used.items():
            flows |= (own := throttles.flows(counts))
            limits += map(throttles.limit, own)
        participant, limit = group.participant, added(limits)
        if part := parts.get(participant["cgroup"] or ""):
            limit = Rate(
                min(limit.iops, part.get("iops", math.inf)),
                min(limit.bps, part.get("bandwidth", math.inf)),
            )
        tenant = participant["group"]
        # A minimum is the guest's. It goes to the disks that have the guest's weight, if any do.
        minimum: float = self.entry.minimums.get(participant["name"], 0)
        if minimum and name != participant["key"]:
            groups = sum(each.participant is participant for each in self._groups.values())
            minimum = 0 if participant["key"] in self._groups else minimum / groups
        consumer = Consumer(
            added(list(flows.values())),
            group.weight,
            io_counters.latency([each for counts in used.values() for each in counts.values()]),
            latency_includes_cap=not all(flow.direction for flow in flows),
            tenant=Tenant(tenant["name"], tenant["weight"]) if tenant else None,
            minimum=Rate(minimum),
            limit=limit,
        )
        return consumer, flows

    def _rates(self, place: Place, reading: Reading | None) -> Counts:
        """Return the use since the last observation. Without a new reading, it stays the same."""
        before, rates = self._used.get(place, (None, {}))
        if reading is not before:
            rates = io_counters.rates(before, reading) or {}
            self._used[place] = reading, rates
        return rates

    def _done(
        self, before: datastore_counters.Reading, after: datastore_counters.Reading
    ) -> datastore_counters.Counters | None:
        """Return what the kernel saw it complete, or None if only the guests' counters can tell."""
        stated = self.entry.settings
        done = datastore_counters.between(before, after, stated["devices"] + stated["nfs_servers"])
        return None if done and not done.requests and stated.get("has_unseen_disks") else done


def _microseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6)
