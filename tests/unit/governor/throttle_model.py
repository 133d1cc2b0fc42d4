"""A group's io.max and its members' own, in a closed loop with a Divider."""

import math
import random
from collections import Counter
from typing import NamedTuple

from vm_iopolicy.governor.divider import Divider, Member

FLOWS = [(d, f) for d in "ab" for f in ("riops", "wiops")]
ROUND = 2


class Stream(NamedTuple):
    """Requests in a fixed mix: a cap on one of its flows slows them all."""

    member: str
    demand: float = math.inf
    mix: tuple = (1,)  # In the order of FLOWS.


class Group:
    def __init__(self, limit, weights, floors=(), seed=0, noise=0.03):
        self.limit, self.weights, self.floors = limit, weights, dict(floors)
        self.divider, self.caps = Divider(limit), {}
        self.chance, self.noise = random.Random(seed), noise

    def run(self, seconds, *streams):
        """Return the rates that each member got in each cycle."""
        history = []
        for _ in range(seconds // ROUND):
            used = self._serve(streams)
            history.append({n: sum(used[n, flow] for flow in FLOWS) for n in self.weights})
            self.caps = self.divider.divide(
                {
                    name: Member(
                        weight,
                        self.floors.get(name, 0),
                        {flow: self._count(used[name, flow]) for flow in FLOWS},
                    )
                    for name, weight in self.weights.items()
                }
            )
        return history

    def _count(self, rate):
        blurred = rate * ROUND * self.chance.uniform(1 - self.noise, 1 + self.noise)
        return math.floor(blurred + self.chance.random()) / ROUND

    def _serve(self, streams):
        """Raise all rates equally, and stop each at the first bound that it meets."""
        room, draws = {}, []
        for n, stream in enumerate(streams):
            draw = {n: sum(stream.mix) / max(stream.mix)}
            room[n] = stream.demand
            for flow, part in zip(FLOWS, stream.mix, strict=False):
                if part:
                    draw[flow] = draw[stream.member, flow] = part / max(stream.mix)
                    cap = self.caps.get(stream.member, {}).get(flow, self.limit)
                    room[flow], room[stream.member, flow] = self.limit, max(2, round(cap))
            draws.append(draw)
        used = Counter()
        while draws:
            pull = Counter()
            for draw in draws:
                pull.update(draw)
            rise = min((room[key] - used[key]) / each for key, each in pull.items())
            used.update({key: rise * each for key, each in pull.items()})
            draws = [d for d in draws if all(used[key] < room[key] * (1 - 1e-9) for key in d)]
        return used


def mean(history, *names):
    """Return the mean rate of these members together, or of all members."""
    return sum(each[name] for each in history for name in names or each) / len(history)
