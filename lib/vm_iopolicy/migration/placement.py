"""Chooses a destination for each guest of `migrate --all`, by memory, space and minimums."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from vm_iopolicy.hypervisors.migration_driver import OFF
from vm_iopolicy.migration.proposal import Proposal
from vm_iopolicy.util.units import round_size


class Placement(NamedTuple):
    proposals: list[Proposal]  # One for each guest. That of a refused guest has the reasons.
    shortages: list[str]  # What the hosts lack to take all of the other guests together.


def place(choices: Sequence[Sequence[Proposal]]) -> Placement:
    """Each choice has one guest's proposal for each host.

    Guests with few possible hosts come first, and among them the large ones. Each goes to the host
    whose scarcest resource it leaves the least full.
    """
    chosen: dict[str, list[Proposal]] = {}
    refused = [_with_all_reasons(each) for each in choices if all(p.reasons for p in each)]
    movable = [found for each in choices if (found := [p for p in each if not p.reasons])]
    for possible in sorted(movable, key=lambda each: (len(each), -_memory(each[0]), -each[0].used)):
        best = min(possible, key=lambda p: _fullness([*chosen.get(p.options.host, []), p]))
        chosen.setdefault(best.options.host, []).append(best)
    has_several = any(len(each) > 1 for each in choices)
    shortages = [
        f"on {host}, {demand.describe()}" if has_several else demand.describe()
        for host, guests in chosen.items()
        for demand in _demands(guests)
        if demand.needed > demand.free
    ]
    placed = {p.guest.name: p for p in [*refused, *(p for each in chosen.values() for p in each)]}
    return Placement([placed[each[0].guest.name] for each in choices], shortages)


def targets(proposal: Proposal) -> set[tuple[str, str]]:
    """Return the host and path of each image that the migration would write."""
    return {(proposal.options.host, image.target) for image in proposal.images if image.is_written}


class Demand(NamedTuple):
    kind: str
    place: str
    needed: int
    free: int

    def describe(self) -> str:
        if self.kind == "minimum":
            return (
                f"{self.needed} IOPS of minimums are needed, and {self.place} has {self.free} free"
            )
        needed, free = round_size(self.needed), round_size(self.free)
        if self.kind == "memory":
            return f"{needed} of memory is needed, and {free} is spare"
        return f"{needed} is needed, and {self.place} has {free} free"


def _demands(guests: Sequence[Proposal]) -> list[Demand]:
    """Return what these guests need together on their one destination."""
    needed: Counter[tuple[str, str]] = Counter()
    free: dict[tuple[str, str], int] = {}
    counted: set[str] = set()
    for proposal in guests:
        reply = proposal.reply
        for place, size in reply["needs"].items():
            needed["space", place] += size
            free["space", place] = reply["free"][place]
        # A base image is copied only for the first guest that needs it.
        for path, (place, size) in reply.get("bases", {}).items():
            needed["space", place] -= size if path in counted else 0
            counted.add(path)
        for place, (iops, room) in reply.get("minimums", {}).items():
            needed["minimum", place] += iops
            free["minimum", place] = room
        needed["memory", ""] += _memory(proposal)
        free["memory", ""] = reply["memory"]
    return [Demand(*key, count, free[key]) for key, count in needed.items() if count]


def _fullness(guests: Sequence[Proposal]) -> float:
    return max((each.needed / max(1, each.free) for each in _demands(guests)), default=0)


def _memory(proposal: Proposal) -> int:
    return 0 if proposal.guest.state == OFF else proposal.guest.memory


def _with_all_reasons(proposals: Sequence[Proposal]) -> Proposal:
    first = proposals[0]
    first.reasons += [reason for other in proposals[1:] for reason in other.reasons]
    first.also_refused_by = [other.options.host for other in proposals[1:]]
    return first
