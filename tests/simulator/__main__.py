"""Runs the long simulations: python3 -m tests.simulator [--steering] [SEED...]."""

import argparse
from statistics import fmean, median

from tests.simulator.datastore import Guest, Simulation
from tests.simulator.day import DAY, Day
from tests.simulator.fleet import fleet, measure

WEIGHTS = (400, 200, 100)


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


def three_guests(seed, device, depth, path, hosts):
    """Measure for 30 seconds, from 20 seconds after the start, or from 30 on two hosts."""

    def rates(steered):
        guests = [Guest(weight, depth) for weight in WEIGHTS]
        guests[-1].host = hosts - 1
        latency = 0.03 if hosts > 1 else None
        simulation = Simulation(guests, device, path, seed, steered, stated_latency=latency)
        return simulation.run(30 if hosts > 1 else 20).rates(30)

    got = rates(steered=True)
    error = max(abs(r / sum(got) - w / sum(WEIGHTS)) for r, w in zip(got, WEIGHTS, strict=True))
    print(
        f"seed {seed}: {hosts} host(s), {device}, {depth} in flight, {path}: {100 * error:.1f}",
        f"points off, at {100 * sum(got) / sum(rates(steered=False)):.0f}% of the throughput.",
        flush=True,
    )


def steering(seed):
    for hosts, paths in ((1, ("nfs", "nbd", "block")), (2, ("nfs", "block"))):
        for device in ("bucket", "ssd", "spindle"):
            for depth in (8, 16):
                for path in paths:
                    three_guests(seed, device, depth, path, hosts)
    result = measure(fleet(seed).run(60), 60)
    print(
        f"seed {seed}: 16 hosts, second minute: {result.throughput:.0f}% of the throughput.",
        f"The worst host was {result.worst_host:.1f}% off its share,",
        f"and the worst guest {result.worst_guest:.1f}%.",
        f"A host's rate varied by up to {result.swing:.1f}% from second to second,",
        f"and it wrote {result.writes:.1f} caps a second.",
        flush=True,
    )


parser = argparse.ArgumentParser()
parser.add_argument("--steering", action="store_true", help="steering instead of rate control")
parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3])
arguments = parser.parse_args()
for seed in arguments.seeds:
    (steering if arguments.steering else day_on_nvme)(seed)
