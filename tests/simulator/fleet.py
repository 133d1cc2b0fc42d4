"""Sixteen hosts and 500 guests on one NFS server, with a stated latency."""

import random
from statistics import fmean, pstdev
from typing import NamedTuple

from tests.simulator.datastore import Guest, Simulation, TokenBucket

IOPS_EACH = 20  # The server's speed for each guest.


class Result(NamedTuple):
    """The first four figures are percentages."""

    throughput: float
    worst_host: float  # How far its rate is from its share, of that share.
    worst_guest: float
    swing: float  # The standard deviation of the total in each second, for the worst host.
    writes: float  # Of caps, for each host and second.
    latency_swing: float  # The standard deviation of the latency in each second, in seconds.


def fleet(seed, hosts=16, guests=500):
    """Half of the guests want all that they can get. The others ask for little."""
    chance, capacity = random.Random(seed), guests * IOPS_EACH
    everyone = [
        Guest(
            chance.choice((100, 100, 200, 400)),
            chance.choice((8, 16, 32)),
            pace=chance.uniform(1, 5) if number % 2 else None,
            host=chance.randrange(hosts),
        )
        for number in range(guests)
    ]
    return Simulation(
        everyone, lambda clock: TokenBucket(clock, capacity), seed=seed, stated_latency=0.03
    )


def measure(simulation, seconds):
    writes = simulation.writes
    rates = dict(zip(simulation.guests, simulation.rates(seconds), strict=True))
    busy = [guest for guest in rates if not guest.pace]
    level = sum(rates[guest] for guest in busy) / sum(guest.weight for guest in busy)
    hosts = [[g for g in busy if g.host == host] for host in {guest.host for guest in busy}]

    def error(guests):
        return abs(sum(rates[g] for g in guests) / sum(g.weight for g in guests) / level - 1)

    def swing(guests):
        totals = [sum(each) for each in zip(*(g.history[-seconds:] for g in guests), strict=True)]
        return pstdev(totals) / fmean(totals)

    return Result(
        100 * sum(rates.values()) / (IOPS_EACH * len(rates)),
        100 * max(map(error, hosts)),
        100 * max(error([guest]) for guest in busy),
        100 * max(map(swing, hosts)),
        (simulation.writes - writes) / seconds / len(hosts),
        pstdev(simulation.latencies[-seconds:]),
    )
