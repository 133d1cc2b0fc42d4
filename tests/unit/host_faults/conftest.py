"""One way to drive a libvirt host and a Xen host, for faults that must be survived on both."""

import pytest

from tests.fakes import kvm_host
from tests.fakes.xl import Disk
from tests.unit.hypervisors.xen import conftest as dom0
from vm_iopolicy.host.block import cost_models
from vm_iopolicy.host.cgroup import adjustments, hierarchy

kvm, site = kvm_host.kvm, dom0.site


class Machine:
    """sda and sdb are calibrated. Whatever is not defined here is the bench's own."""

    def __init__(self, bench):
        self.bench = bench

    def __getattr__(self, name):
        return getattr(self.bench, name)

    def policy(self, name, text):
        self.bench.file(f"domains.d/{name}.yaml", text)

    def check(self):
        """The exit status and the output of the monitoring check."""
        return self.bench.run("status", "--check")[:2]


class Libvirt(Machine):
    def start(self, name, on="sda"):
        """Whether the guest has started, with the policy that it has now."""
        with self.monkeypatch.context() as patch:
            patch.setattr(self.bench, "policy", lambda *_: None)
            self.bench.define(name, "", on=(on,))
        return self.bench.start(name) is None

    def weight(self, name):
        return int(adjustments.lines(f"{hierarchy.TOP}{self.scopes[name]}/io.weight")["default"])


class Xen(Machine):
    def __init__(self, bench):
        super().__init__(bench)
        self.sdb = bench.host.drive("sdb")
        cost_models.save(bench.paths, self.sdb, kvm_host.MODEL)
        self.domains = {}

    def start(self, name, on="sda"):
        domid = len(self.domains) + 1
        disk = Disk(self.bench.add_volume(f"dm-{domid}", on))
        self.domains[name] = self.bench.create(disk, name=name, domid=domid)
        self.bench.run_watcher()
        return bool(self.domains[name].threads)

    def stop(self, name):
        self.domains[name].destroy()

    def weight(self, name):
        return self.domains[name].weight()


@pytest.fixture(params=["libvirt", "xen"])
def machine(request):
    if request.param == "xen":
        return Xen(request.getfixturevalue("site"))
    return Libvirt(request.getfixturevalue("kvm"))
