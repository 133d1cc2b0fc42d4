"""A host with one calibrated disk and two guests in a group, whose counters and clock run."""

import os
from collections import Counter, defaultdict
from types import SimpleNamespace

from tests.fakes.dom0_kernel import FakeKernel
from vm_iopolicy.engine import ledger
from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.engine.qos import governor_status, qos_targets
from vm_iopolicy.engine.settings import disk_controllers, shared_limits
from vm_iopolicy.governor import counter_rates
from vm_iopolicy.governor.rate import controlled_disk
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disk_knobs
from vm_iopolicy.host.cgroup import adjustments, hierarchy, io_weight
from vm_iopolicy.service.governor_thread import GovernorThread
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.paths import Paths

GROUP = "/machine.slice/machine-acme.slice"
A, B = f"{GROUP}/xen-a", f"{GROUP}/xen-b"
MODEL = {"rbps": 10**8, "rseqiops": 9000, "rrandiops": 1000}
MODEL |= {f"w{key[1:]}": value for key, value in MODEL.items()}
QOS, COSTS = disk_knobs.CostControl.file, disk_knobs.CostModel.file


class GovernedHost(FakeKernel):
    def __init__(self, folder, monkeypatch):
        super().__init__(folder / "root", monkeypatch)
        monkeypatch.setattr(os, "stat", self.real_stat)
        for module in (counter_rates, controlled_disk):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.now, self.vrate, self.in_flight = 1000, 100, 0
        self.paths = Paths(str(folder / "etc"), str(folder / "state"))
        self.sda = self.drive("sda")
        self.governor = GovernorThread(self.paths, lambda: self.journal.append("jobs"))
        self._requests, self._waited = defaultdict(Counter), 0
        self.write(governor_status.SERVICE[1:], 1)
        for cgroup in (GROUP, A, B):
            self._add_cgroup(cgroup)
        for cgroup in ("/machine.slice", GROUP, A, B):
            self._add_io_files(cgroup)

    def apply(self, cgroup, *targets):
        with ledger.locked(self.paths) as current:
            return current.apply(Guest(cgroup, cgroup, [], None, cgroup, None, ""), targets)

    def release(self, cgroup):
        with ledger.locked(self.paths) as current:
            current.release(cgroup)

    def rate_controlled(self, **settings):
        return disk_controllers.iocost(self.sda, MODEL, qos_targets.RateSettings(**settings))

    def with_minimum(self, cgroup, iops):
        reservation = {"name": cgroup, "cgroup": cgroup, "iops": iops, "of": 900}
        return [*self.rate_controlled(), Target(qos_targets.Reservation.of(self.sda), reservation)]

    def limited(self, member, weight=100, cgroup=GROUP, iops=400):
        on = [self.sda.number]
        value = {"limit": {"iops": iops}, "member": member}
        return [
            Target(io_weight.of(member), io_weight.value_of(weight, [])),
            Target(qos_targets.SharedLimit("acme", cgroup), value | {"devices": on, "disks": on}),
            shared_limits.limit_target(
                cgroup, self.sda, shared_limits.io_max_fields({"iops": iops})
            ),
        ]

    def cycles(self, count, reads=(), writes=(), latency=0.001):
        """`reads` and `writes` are random requests a second, by cgroup."""
        for _ in range(count):
            self.now += 2
            for way, rates in (("r", reads), ("w", writes)):
                for cgroup, rate in dict(rates).items():
                    parts = cgroup.split("/")
                    for depth in range(len(parts)):
                        counts = self._requests["/".join(parts[: depth + 1])]
                        counts.update({way: 2 * rate, "usage": 2e6 * rate / self.iops_allowed()})
                    self._waited += round(2000 * rate * latency)
            self._publish_counters()
            self.governor.run_cycle()

    def iops_allowed(self):
        model = disk_knobs.CostModel.parse(self.line(COSTS) or "") or MODEL
        return model["rrandiops"] * self.vrate / 100

    def line(self, file):
        return adjustments.lines(file).get(self.sda.number)

    def cap(self, cgroup):
        return self.limits.get((cgroup, self.sda.number), {})

    def raised_weight(self, cgroup):
        return self.line(f"{hierarchy.TOP}{cgroup}/io.weight")

    def remove(self, cgroup):
        self._remove_folder(hierarchy.TOP + cgroup)

    def unplug(self):
        os.unlink(kernel_files.path(f"/sys/dev/block/{self.sda.number}"))

    def vanish_at_next_write(self, gone):
        """Remove this cgroup, or with "disk" the disk, at the next write."""

        def vanish(name, text):
            self.before_write = lambda name, text: None
            self.unplug() if gone == "disk" else self.remove(gone)

        self.before_write = vanish

    def _publish_counters(self):
        for cgroup in self._requests.keys() & self.controllers.keys():
            r, w = (self._requests[cgroup][way] for way in "rw")
            line = f"rbytes={r * 4096} wbytes={w * 4096} rios={r} wios={w} dbytes=0 dios=0"
            usage = f"cost.vrate={self.vrate} cost.usage={self._requests[cgroup]['usage']:.0f}"
            self.write(f"sys/fs/cgroup{cgroup}/io.stat", f"{self.sda.number} {line} {usage}")
        r, w = (self._requests[""][way] for way in "rw")
        done = f"{r} 0 {r * 8} {self._waited} {w} 0 {w * 8} 0"
        stat = f"{done} {self.in_flight} 0 {self._waited} 0 0 0 0 0 0"
        self.set("sda", "stat", stat)
