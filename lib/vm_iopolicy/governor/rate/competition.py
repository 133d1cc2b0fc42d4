"""Finds out who is using a disk, and whether a guest is getting less than its share of it."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from vm_iopolicy.governor.counter_rates import Use
from vm_iopolicy.host.cgroup.hierarchy import MACHINES

# This is odd because a median is taken, so that a single burst of requests has no effect.
SAMPLES = 3
# A guest is "behind" when it gets less than this fraction of its share.
FAIR_ENOUGH = 0.96
# A guest is busy when it uses at least this fraction of what the busiest guest uses.
BUSY_PART = 0.1


class Competition(NamedTuple):
    """Who competes for a disk.

    `others` and `behind` are requests a second. Multiplied by a latency, they give the number of
    waiting requests.
    """

    others: float = 0  # The requests of all users but the biggest.
    behind: float = 0  # The requests of the guests that get less than their share.
    # The fraction of the disk that may be left idle to help those guests. It is at most the sum of
    # their shares, and at most twice what they lack.
    idle_part: float = 0
    cgroups_behind: frozenset[str] = frozenset()


class CompetitionMeter:
    def __init__(self, weight_of: Callable[[str], int]) -> None:
        self._weight_of = weight_of
        self._samples: deque[dict[str, Use]] = deque([{}] * SAMPLES, maxlen=SAMPLES)

    def measure(self, uses: dict[str, Use]) -> Competition:
        """`uses` has the guests, and the host's top-level cgroups, that used the disk just now."""
        self._samples.append(uses)
        series = defaultdict(list)
        for sample in self._samples:
            for cgroup, use in sample.items():
                series[cgroup].append(use)
        rates = {
            cgroup: sorted(use.requests for use in seen)[-(SAMPLES + 1) // 2]
            for cgroup, seen in series.items()
            if len(seen) > SAMPLES // 2
        }
        if len(rates) < 2:
            return Competition()
        # iocost's prices change with the limit, so costs are compared only within a sample.
        parts = [_parts({c: s[c].cost for c in rates if c in s}) for s in self._samples]
        got = _parts({cgroup: sum(each.get(cgroup, 0) for each in parts) for cgroup in rates})
        behind = {
            cgroup: share
            for cgroup, share in self._due(got).items()
            if max(got[cgroup], parts[-1].get(cgroup, 0)) < FAIR_ENOUGH * share
        }
        lack = sum(share - got[cgroup] for cgroup, share in behind.items())
        return Competition(
            others=sum(rates.values()) - rates[max(got, key=got.__getitem__)],
            behind=sum(rates[cgroup] for cgroup in behind),
            idle_part=min(sum(behind.values()), 2 * lack),
            cgroups_behind=frozenset(behind),
        )

    def _due(self, got: dict[str, float]) -> dict[str, float]:
        """Return each guest's share. The busy guests also share what the others leave unused."""
        due = {c: share for c, share in self._shares(got).items() if c.startswith(MACHINES)}
        most = max((got[cgroup] for cgroup in due), default=0)
        busy = {cgroup: got[cgroup] for cgroup in due if got[cgroup] >= BUSY_PART * most}
        total = sum(busy.values())
        return due | {c: max(due[c], share * total) for c, share in self._shares(busy).items()}

    def _shares(self, users: Iterable[str]) -> dict[str, float]:
        """Return the share that the weights give each of these cgroups when only they are busy."""
        children: dict[str, set[str]] = defaultdict(set)
        for cgroup in users:
            child = cgroup
            while child:
                parent = child.rpartition("/")[0]
                children[parent].add(child)
                child = parent
        shares = {"": 1.0}
        for parent in sorted(children):
            weights = {child: self._weight_of(child) for child in children[parent]}
            unit = shares[parent] / sum(weights.values())
            shares |= {child: weight * unit for child, weight in weights.items()}
        return {cgroup: shares[cgroup] for cgroup in users}


def _parts(costs: dict[str, float]) -> dict[str, float]:
    total = sum(costs.values())
    return {cgroup: cost / total for cgroup, cost in costs.items()}
