"""Shares, speed, latency and recovery on the modelled disks, beside the unmanaged host.

All of the host's modelled disks work at the same time, each with three jobs.
"""

import json
import math
import time
from collections import defaultdict
from contextlib import contextmanager

from tests.lab.benchmarks.summary import summarise
from tests.lab.harness import debs
from tests.lab.harness.disk_loads import GROUPS, WEIGHTS, Interval, Loads, path_of
from tests.lab.harness.observe import cli, configure

UNMANAGED, KERNEL, OURS = "unmanaged", "kernel", "vm-iopolicy"
SHARED = ("random", "mixed", "stream")
# The largest share error in points, and the least throughput in percent of the unmanaged disk's.
TARGETS = defaultdict(lambda: (2, 90), spindle=(3, 85))
# A disk has recovered at the start of the first window in which it meets its targets. In seconds.
WINDOW, LONGEST_RECOVERY = 10, 50
WIDEN = """
systemctl stop vm-iopolicy
grep enable=1 /sys/fs/cgroup/io.cost.qos | while read -r disk _; do
    echo "$disk min=1 max=10000" >/sys/fs/cgroup/io.cost.qos
done
"""


class Bench:
    def __init__(self, host):
        self.host, self.loads = host, Loads(host)
        self.mode = UNMANAGED
        self.models = {}
        self.unmanaged = {}  # This run's, by case and disk.
        self.figures = defaultdict(list)

    def calibrate(self):
        for disk in self.loads.disks:
            (found,) = json.loads(cli(self.host, "calibrate", disk, "--json").stdout)["disks"]
            self.models[disk] = found["model"]
            trial = found["trial"]
            figures = {"error": trial["share_error"], "cost": trial["throughput_cost"]}
            self.report("calibrate", disk, model_iops=found["model"]["rrandiops"], **figures)

    @contextmanager
    def managed_by(self, mode):
        """`KERNEL` is iocost's own control of its rate, between 1% and 10,000% of the model."""
        self.mode = mode
        if mode != UNMANAGED:
            pairs = zip(GROUPS, WEIGHTS, strict=True)
            configure(self.host, **{f"group_{g}": f"io: {{weight: {w}}}" for g, w in pairs})
            self.host.wait_until(self._has_weights, "the service to apply the weights")
        if mode == KERNEL:
            self.host.run(WIDEN)
        yield
        if mode == KERNEL:
            self.host.run("systemctl start vm-iopolicy")
        self.host.remove_all_policies()

    @contextmanager
    def running(self, **jobs):
        """Each job is a group's name, with the arguments of `Loads.command`."""
        self.loads.start(**jobs)
        yield
        self.loads.stop()

    def competing(self, workload):
        return self.running(**dict.fromkeys(GROUPS, (workload, 16)))

    def kept(self, case, disk, interval):
        """Return the throughput as a percentage of the unmanaged disk's."""
        if self.mode == UNMANAGED:
            self.unmanaged[case, disk] = interval.total(disk)
        return 100 * interval.total(disk) / self.unmanaged[case, disk]

    def report(self, case, disk, **figures):
        for name, value in figures.items():
            self.figures[case, disk, self.mode, name].append(value)
        words = ", ".join(f"{name} {value:.1f}" for name, value in figures.items())
        print(f"{time.strftime('%T')} {case}, {disk}, {self.mode}: {words}", flush=True)

    def _has_weights(self):
        qos = self.host.read("/sys/fs/cgroup/io.cost.qos")
        return qos.count("enable=1") >= len(self.loads.disks)


def shares(bench):
    for workload in SHARED:
        with bench.competing(workload):
            # The cloud volume has earned burst credit before the first workload.
            time.sleep(8 if workload == SHARED[0] else 0)
            found = bench.loads.measure(*((20, 10) if bench.mode == UNMANAGED else (30, 16)))
        for disk in bench.loads.disks:
            figures = {"error": found.error(disk), "kept": bench.kept(workload, disk, found)}
            bench.report(workload, disk, **figures, blocks=found.total(disk), idle=found.idle)


def latency(bench):
    settle = 3 if bench.mode == UNMANAGED else 25
    with bench.running(heavy=("random", 1, settle), medium=("random", 16), light=("random", 16)):
        found = bench.loads.measure(25, settle)
    for disk, p99 in bench.loads.p99("heavy").items():
        kept, speed = bench.kept("quiet", disk, found), found.speeds(disk)[0]
        bench.report("a quiet job", disk, p99_ms=p99, kept=kept, quiet_iops=speed)


def recovery(bench):
    if bench.mode == UNMANAGED:
        return
    with bench.competing("random"):
        time.sleep(8)
        for disturb in (_slow_spell, _discard_storm, _model_too_high, _model_too_low):
            if bench.mode == OURS or disturb in (_slow_spell, _discard_storm):
                case = disturb(bench)
                for disk, seconds in _seconds_to_recover(bench).items():
                    bench.report(f"after {case}", disk, seconds=seconds)


def alone(bench):
    """This section follows `recovery`, so its model is still 100 times too low.

    The bursts last for a minute, so that they include one of the service's sweeps.
    """
    with bench.running(light=("random", 16)):
        steady = bench.loads.measure(20, settle=6)
        bench.loads.slow_down(4)
        time.sleep(6)
        bench.loads.slow_down(1)
        start = bench.loads.counts()
        bench.loads.come_and_go("light", spells=10, busy=4, idle=2)
        bursty = Interval(start, bench.loads.counts())
    for case, found in (("alone, steady", steady), ("alone, bursty after a slow spell", bursty)):
        for disk in bench.loads.disks:
            bench.report(case, disk, kept=bench.kept(case, disk, found), blocks=found.total(disk))


def _slow_spell(bench):
    bench.loads.slow_down(4)
    time.sleep(10)
    bench.loads.slow_down(1)
    return "a slow spell"


def _discard_storm(bench):
    bench.loads.storm(seconds=8)
    return "a storm of discards and flushes"


def _model_too_high(bench):
    _set_models(bench, 100)
    return "a model 100 times too high"


def _model_too_low(bench):
    _set_models(bench, 1 / 100)
    return "a model 100 times too low"


def _set_models(bench, factor):
    disks = {
        path_of(disk): {"model": {key: max(1, round(factor * n)) for key, n in model.items()}}
        for disk, model in bench.models.items()
    }
    configure(bench.host, settings=json.dumps({"disks": disks}))


def _seconds_to_recover(bench):
    series, found = [bench.loads.counts()], {}
    while len(found) < len(bench.loads.disks) and series[-1].at < series[0].at + LONGEST_RECOVERY:
        time.sleep(1)
        series.append(end := bench.loads.counts())
        if starts := [each for each in series if each.at <= end.at - WINDOW]:
            window = Interval(starts[-1], end)
            for disk in bench.loads.disks:
                error, kept = TARGETS[disk]
                if window.error(disk) <= error and bench.kept("random", disk, window) >= kept:
                    found.setdefault(disk, window.start.at - series[0].at)
    return {disk: found.get(disk, math.inf) for disk in bench.loads.disks}


SECTIONS = (shares, latency, recovery, alone)


def bench(host, runs, with_kernel):
    run = Bench(host)
    run.calibrate()
    for mode in [UNMANAGED, OURS] * runs + [KERNEL] * with_kernel:
        if mode == KERNEL:
            _set_models(run, 1)
        with run.managed_by(mode):
            for section in SECTIONS:
                section(run)
    summarise(run.figures, debs.BUILD / "devices.txt")
