"""Storage QoS with real guests, each case beside the unmanaged host and `virsh blkiotune`."""

import json
import math
from collections import defaultdict

from tests.lab.benchmarks.summary import summarise
from tests.lab.harness import debs, volumes_probe
from tests.lab.harness.observe import cli, configure
from tests.lab.harness.volumes_probe import Job, rates
from tests.lab.harness.xen_host import XenHost

UNMANAGED, BLKIOTUNE, OURS = "unmanaged", "virsh blkiotune", "vm-iopolicy"
WEIGHTS = (400, 200, 100)
NOISY_DEPTH = 32
LATENCY = "disks: {/dev/vdb: {latency: 40ms}}"
CROWDS = (1, 2, 5, 10)


class Bench:
    def __init__(self, host):
        self.host = host
        self.is_xen = isinstance(host, XenHost)
        self.with_blkiotune = not self.is_xen
        self.results = {}  # The last run's.
        self.figures = defaultdict(list)
        self._guests = {}
        self._busy = {}

    def guests(self, *names):
        """Return idle guests. Each is started when it is first needed, and then keeps running."""
        for guest in list(self._busy):
            self.work(guest, "idle")
        for name in names:
            if name not in self._guests:
                self._guests[name] = self.host.guest(name)
                cli(self.host, "apply", name)
                self._guests[name].start()
        return [self._guests[name] for name in names]

    def work(self, guest, workload, depth=None):
        if self._busy.get(guest, ("idle", None)) != (workload, depth):
            guest.work(workload, depth=depth)
            self._busy[guest] = workload, depth

    def modes(self, weights, policies=(), **files):
        """Set up and yield each mode. `policies` replace the files that `weights` would give."""
        files |= {guest.name: f"io: {{weight: {weight}}}" for guest, weight in weights.items()}
        yield UNMANAGED
        if self.with_blkiotune:
            tuned = {guest: weight for guest, weight in weights.items() if weight != 100}
            self._blkiotune(tuned)
            yield BLKIOTUNE
            self._blkiotune(dict.fromkeys(tuned, 100))
        configure(self.host, **files | dict(policies))
        yield OURS
        for guest in list(self._busy):
            self.work(guest, "idle")
        self.host.remove_all_policies()

    def measure(self, mode, users, seconds=20):
        return rates(self.host, users, *((seconds, 15) if mode == OURS else (8, 2)))

    def report(self, case, mode, found, **figures):
        row = {"iops": [round(each, 2) for each in found.iops], **figures}
        modes = self.results.setdefault(case, {})
        modes[mode] = row
        kept = 100 * found.total / sum(modes.get(UNMANAGED, row)["iops"])
        for name, value in (figures | {"kept": kept, "iops": found.total}).items():
            self.figures[case, "lab-disk", mode, name].append(value)
        words = "".join(f", {name} {value:.1f}" for name, value in figures.items())
        print(f"{case}, {mode}: {found}; {kept:.1f}% of unmanaged{words}", flush=True)

    def _blkiotune(self, weights):
        if weights:
            script = "; ".join(
                f"blkiotune {g.name} --weight {w} --live" for g, w in weights.items()
            )
            self.host.run(["virsh", script])


def bands(bench):
    """Repeat dm-band's first two experiments, and measure one guest alone."""
    guests = bench.guests("g1", "g2", "g3")
    settings = "disks: {/dev/vdb: {controller: dm-band}}"
    cases = {"dm-band 1": WEIGHTS, "dm-band 2": (400, 0, 100), "a lone guest": (0, 0, 100)}
    for mode in bench.modes(dict(zip(guests, WEIGHTS, strict=True)), settings=settings):
        for case, weights in cases.items():
            for guest, weight in zip(guests, weights, strict=True):
                bench.work(guest, "randmixed" if weight else "idle")
            found = bench.measure(mode, guests)
            bench.report(case, mode, found, error=found.error(weights))


def jobs(bench):
    """Repeat dm-band's last two experiments, with two users' groups and with two guests."""
    host, guests = bench.host, bench.guests("g1", "g2")
    groups = {"group_first": "io: {weight: 400}", "group_second": "io: {weight: 200}"}
    settings = "disks: {/dev/vdb: {controller: dm-band}}"
    users = [Job(host, "first", "daemon"), Job(host, "second", "nobody")]
    configure(host, settings="disks: {/dev/vdb: {controller: off}}", **groups)
    try:
        for job in users:
            job.start()
        for guest in guests:
            bench.work(guest, "randmixed")
        counted = [*(job.path for job in users), *guests]
        for mode in bench.modes(dict.fromkeys(guests, 100), settings=settings):
            for case, second in (("dm-band 3", 200), ("dm-band 4", 0)):
                users[1].signal("CONT" if second else "STOP")
                found = bench.measure(mode, counted)
                bench.report(case, mode, found, error=found.error((400, second, 100, 100)))
            for job in users if mode == OURS else ():
                job.stop()
    finally:
        for job in users:
            job.stop()


def latency(bench):
    quiet, *noisy = bench.guests("quiet", "g1", "g2")
    for guest in noisy:
        bench.work(guest, "randmixed", NOISY_DEPTH)
    for mode in bench.modes({quiet: 400}, {quiet.name: "{}"}, settings=LATENCY):
        found, p99 = _with_quiet(bench, mode, quiet, noisy, 30)
        bench.report("latency", mode, found, p99_ms=p99)


def minimum(bench):
    guests = bench.guests("g1", "g2", "g3")
    for guest in guests:
        bench.work(guest, "randmixed")
    promised = {guests[2].name: "io: {weight: 100, minimum: {iops: 50}}"}
    for mode in bench.modes(dict(zip(guests, WEIGHTS, strict=True)), promised):
        found = bench.measure(mode, guests)
        bench.report("a minimum of 50", mode, found, promised_iops=found.iops[2])


def slowdown(bench):
    host, guests = bench.host, bench.guests("g1", "g2", "g3")
    for guest in guests:
        bench.work(guest, "randmixed")
    for mode in bench.modes(dict(zip(guests, WEIGHTS, strict=True))):
        rates(host, guests, 8 if mode == OURS else 1)
        with host.throttled(host.hardware.disk_iops // 2):
            seen = volumes_probe.series(host, guests, 75 if mode == OURS else 10)
        if mode != OURS:
            found = volumes_probe.between(seen[2], seen[-1])
            bench.report("half speed", mode, found, error=found.error(WEIGHTS))
            continue
        windows = [volumes_probe.between(*seen[at : at + 6 : 5]) for at in range(len(seen) - 5)]
        errors = [window.error(WEIGHTS) for window in windows]
        back = next((at + 5 for at, error in enumerate(errors) if error <= 3), math.inf)
        found = volumes_probe.between(seen[30], seen[-1])
        bench.report(
            "half speed",
            mode,
            found,
            error=found.error(WEIGHTS),
            back_after_s=back,
            worst_5_s=max(errors[30:]),
        )
        found = rates(host, guests, 15, settle=30)
        bench.report("30 s after full speed", mode, found, error=found.error(WEIGHTS))


def tenants(bench):
    host = bench.host
    member = "group: acme\nio: {{weight: {}}}".format
    policies = {"t1": member(300), "t2": member(100)}
    configure(host, group_acme="{}", **policies)
    guests = bench.guests("t1", "t2", "g1")
    host.remove_all_policies()
    for guest in guests:
        bench.work(guest, "randmixed")
    weights = dict(zip(guests, (300, 100, 100), strict=True))
    for mode in bench.modes(weights, policies, group_acme="io: {weight: 100}"):
        found = bench.measure(mode, guests)
        bench.report("a tenant of two", mode, found, error=found.error((3, 1, 4)))
        if mode == OURS:
            configure(host, group_acme="io: {weight: 100, limit: {iops: 40}}")
            found = rates(host, guests, 30, settle=15)
        bench.report("a tenant's limit of 40", mode, found, tenant_iops=sum(found.iops[:2]))


def density(bench):
    names = [f"g{number + 1}" for number in range(max(CROWDS))]
    quiet, *crowd = bench.guests("quiet", *names)
    weights = {guest: WEIGHTS[at % 3] for at, guest in enumerate(crowd)}
    for mode in bench.modes({quiet: 1000, **weights}, settings=LATENCY):
        for count in CROWDS:
            for at, guest in enumerate(crowd):
                bench.work(guest, "randmixed" if at < count else "idle")
            found, p99 = _with_quiet(bench, mode, quiet, crowd[:count], 20)
            busy = found._replace(iops=found.iops[1:])
            error = busy.error([weights[guest] for guest in crowd[:count]])
            bench.report(f"{count} busy", mode, found, error=error, p99_ms=p99)


def _with_quiet(bench, mode, quiet, others, seconds):
    bench.work(quiet, "randread", 1)
    rates(bench.host, [quiet], 8 if mode == OURS else 2)
    quiet.work("randread", depth=1)
    found = rates(bench.host, [quiet, *others], seconds if mode == OURS else 10)
    (counters,) = quiet.progress().devices.values()
    return found, counters.p99_ms


SECTIONS = {
    each.__name__: each for each in (bands, jobs, latency, minimum, slowdown, tenants, density)
}


def bench(host, sections, runs):
    volumes_probe.calibrate(host)
    run = Bench(host)
    for _ in range(runs):
        for name in sections:
            SECTIONS[name](run)
        run.with_blkiotune = False
    stem = debs.BUILD / f"qos-{'xen' if run.is_xen else 'libvirt'}"
    summarise(run.figures, stem.with_suffix(".txt"))
    stem.with_suffix(".json").write_text(json.dumps(run.results, indent=1))
    if "density" in sections:
        from tests.lab.benchmarks import density_chart

        density_chart.draw({n: run.results[f"{n} busy"] for n in CROWDS}, stem.with_suffix(".svg"))
        print(f"the chart is in {stem}.svg")
