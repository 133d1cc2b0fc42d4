"""Runs the long simulations: python3 -m tests.simulator [--steering] [SEED...]."""

import argparse
from itertools import product
from statistics import fmean, median

from tests.simulator import two_hosts
from tests.simulator.datastore import Guest, Simulation
from tests.simulator.day import DAY, Day
from tests.simulator.fleet import fleet, measure


def day_on_nvme(seed):
    day = Day(seed)
    minutes = [day.minute() for _ in range(DAY // 60)]
    kept = [minute.kept for minute in minutes]
    print(
        f"seed {seed}: the median minute kept {median(kept):.1f}% and the worst {min(kept):.1f}%;",
        f"{sum(each < 95 for each in kept)} minutes were under 95%.",
        f"The disk was {100 * fmean(m.unmanaged for m in minutes):.0f}% busy,",
        f"and limited for {100 * fmean(m.limited for m in minutes):.0f}% of the time.",
        flush=True,
    )


def one_host(seed, device, depth, path):
    """Measure for 30 seconds, from 20 seconds after the start."""

    def rates(steered):
        guests = [Guest(weight, depth) for weight in two_hosts.WEIGHTS]
        return Simulation(guests, device, path, seed, steered).run(20).rates(30)

    got = rates(steered=True)
    print(
        f"seed {seed}: one host, {device}, {depth} in flight, {path}: {two_hosts.error(got):.1f}",
        f"points off, at {100 * sum(got) / sum(rates(steered=False)):.0f}% of the throughput.",
        flush=True,
    )


def migration(title, steered, unmanaged):
    result = two_hosts.measure(steered)
    print(
        f"{title}: {result.error:.1f} points off, and {result.migrated_error:.1f} after the",
        f"migration, at {100 * result.iops / sum(unmanaged.run(5).rates(30)):.0f}% of the",
        "throughput.",
        flush=True,
    )


def sixteen_hosts(seed):
    simulation = fleet(seed).run(60)
    for minute in ("second", "third"):
        result, latencies = measure(simulation, 60), simulation.latencies[-60:]
        print(
            f"seed {seed}: 16 hosts, {minute} minute: {result.throughput:.0f}% of the throughput.",
            f"The worst host was {result.worst_host:.1f}% off its share,",
            f"and the worst guest {result.worst_guest:.1f}%.",
            f"A host's rate varied by up to {result.swing:.1f}% from second to second,",
            f"and it wrote {result.writes:.1f} caps a second.",
            f"The latency was {1000 * min(latencies):.0f} to {1000 * max(latencies):.0f} ms,",
            f"with a standard deviation of {1000 * result.latency_swing:.0f} ms.",
            flush=True,
        )


def steering(seed):
    for device, depth in product(("bucket", "ssd", "spindle"), (8, 16)):
        for path in ("nfs", "nbd", "block"):
            one_host(seed, device, depth, path)
        for path in ("nfs", "block"):
            pair = [
                Simulation(two_hosts.guests(depth), device, path, seed, each, stated_latency=0.03)
                for each in (True, False)
            ]
            migration(f"seed {seed}: two hosts, {device}, {depth} in flight, {path}", *pair)
    for device, depth in product(("bucket", "spindle"), (8, 16)):
        pair = [two_hosts.in_the_lab(seed, device, depth, each) for each in (True, False)]
        migration(f"seed {seed}: two hosts as in the lab, {device}, {depth} in flight", *pair)
    sixteen_hosts(seed)


parser = argparse.ArgumentParser()
parser.add_argument("--steering", action="store_true", help="steering instead of rate control")
parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3])
arguments = parser.parse_args()
for seed in arguments.seeds:
    (steering if arguments.steering else day_on_nvme)(seed)
