"""Guests of weight 400 and 200 on one host and 100 on another, until the 200 migrates."""

import random
from typing import NamedTuple

from tests.simulator.datastore import Guest, like_the_lab

WEIGHTS = (400, 200, 100)


class Result(NamedTuple):
    """The errors are in percentage points."""

    error: float
    migrated_error: float
    iops: float  # Of all guests, before or after the migration, whichever is lower.


def error(rates):
    pairs = zip(rates, WEIGHTS, strict=True)
    return 100 * max(abs(rate / sum(rates) - weight / sum(WEIGHTS)) for rate, weight in pairs)


def guests(depth):
    return [Guest(400, depth), Guest(200, depth), Guest(100, depth, host=1)]


def in_the_lab(seed, device="bucket", depth=16, steered=True):
    """The second host is also the server. The first has more guests, and may begin much later."""
    simulation = like_the_lab(
        guests(depth), "nfs", seed, device, steered=steered, stated_latency=0.1
    )
    chance = random.Random(f"starts {seed}")
    simulation.network = {0: 0.03, 1: 0.02}
    simulation.starts = {0: chance.uniform(0, 15), 1: chance.uniform(0, 4)}
    return simulation


def measure(simulation):
    """Measure for 30 seconds, from 60 seconds after the start and after the migration."""
    before = simulation.run(60).rates(30)
    simulation.guests[1].host = 1
    after = simulation.run(60).rates(30)
    return Result(error(before), error(after), min(sum(before), sum(after)))
