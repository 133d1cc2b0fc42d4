"""One interface to a fake host of each kind, so that each test here runs on all of them.

Every host has one domain, db, with one disk on the calibrated disk sda.
"""

import io
import sys
from types import SimpleNamespace

import libvirt
import pytest

from tests.fakes import clock, kvm_host
from tests.fakes.xl import STOCK, Disk
from tests.unit.hypervisors.xen import conftest as dom0
from tests.unit.hypervisors.xen import test_libxl
from vm_iopolicy.hooks import run_hook
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.hypervisors.inventory import Inventory
from vm_iopolicy.policy import store
from vm_iopolicy.service.reconciler import Reconciler
from vm_iopolicy.state import domain_files

kvm, site, later = kvm_host.kvm, dom0.site, clock.later


class Host:
    def __init__(self, fake):
        self.fake, self.kernel, self.paths = fake, fake.host, fake.paths
        self.run, self.report, self.apply, self.file = fake.run, fake.report, fake.apply, fake.file

    def policy(self, text):
        self.file("domains.d/db.yaml", text)

    def delete_policy(self):
        (self.fake.etc / "domains.d/db.yaml").unlink()

    def boot(self, policy):
        """Start the guest with this policy in full effect."""
        self.policy(policy)
        self.apply()
        assert self.start() is None

    def states(self):
        return {key: state for key, (state, _) in self.fake.findings("db").items()}

    def incidents(self):
        """Whether each recorded incident has refused a start."""
        return [incident["refused"] for incident in domain_files.incidents(self.paths)]

    def serve(self):
        """Do what the service does for each domain in one sweep."""
        policies = store.load(self.paths)
        inventory = Inventory.connect()
        inventory.tidy(policies, self.paths)
        for domain in inventory.domains(policies.host):
            Reconciler(self.paths).reconcile(domain, policies)
        inventory.tidy(policies, self.paths)

    def weight(self):
        """The running guest's weight. A guest without a cgroup of its own counts as 100."""
        return self.kernel.weight(self.cgroup()) if self.cgroup() else 100

    def set_weight_by_hand(self, weight):
        self.kernel.kernel_write(f"{hierarchy.TOP}{self.cgroup()}/io.weight", f"default {weight}")

    def traces(self):
        """What we have changed in the kernel. It is libvirt that puts QEMU into its scope."""
        in_scope = " in /machine.slice/machine-qemu-db.scope"
        return [trace for trace in self.kernel.traces() if not trace.endswith(in_scope)]

    def snapshot(self):
        """The state of a host whose guest runs."""
        return self.definition(), self.traces(), self.weight()


class Libvirt(Host):
    def __init__(self, fake):
        super().__init__(fake)
        fake.define("db", "")
        self.delete_policy()

    def start(self):
        """Return the message with which the start was refused, or None."""
        return self.fake.start("db")

    def stop(self):
        self.fake.stop("db")

    def cgroup(self):
        return self.fake.scopes["db"]

    def definition(self):
        return self.fake.libvirt.lookupByName("db").XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)


class Xen(Host):
    """The guest's disk names our block script."""

    def __init__(self, fake):
        super().__init__(fake)
        self._config = fake.config(f"phy:{fake.volume},xvda,w")
        self.domain = SimpleNamespace(domid=0)

    def start(self):
        self._create(Disk(self.fake.volume))
        # The service adopts the new blkback threads. It must not do a script's work here.
        if not self.domain.error:
            self.fake.run_watcher()
            self.fake.stop_watcher()
        return self.domain.error

    def stop(self):
        self.domain.destroy()

    def cgroup(self):
        return self.domain.cgroup()

    def definition(self):
        return self._config.read_text()

    def _create(self, disk, **options):
        self.domain = self.fake.create(disk, domid=self.domain.domid + 1, **options)


class XenScript(Xen):
    """No service acts after the script, so the guest has only what the script has set up."""

    def start(self):
        self._create(Disk(self.fake.volume))
        return self.domain.error

    def cgroup(self):
        cgroup = f"/machine.slice/xen-{self.domain.domid}"
        return cgroup if cgroup in self.kernel.controllers else None


class XenVifScript(XenScript):
    def start(self):
        self._create(Disk(self.fake.volume, script=STOCK), nics=[{}])
        return self.domain.error


class Libxl(Xen):
    """The guest runs no script of ours, so only libvirt's libxl hook acts."""

    def start(self):
        self.fake.capsys.readouterr()
        if self._hook("prepare"):
            return self.fake.capsys.readouterr().err
        self._create(Disk(self.fake.volume, script=STOCK), uuid=test_libxl.UUID)
        assert self._hook("started") == 0
        return None

    def stop(self):
        super().stop()
        assert self._hook("release") == 0

    def _hook(self, phase):
        xml = test_libxl.DOMAIN.format(uuid=test_libxl.UUID, volume=self.fake.volume)
        self.fake.monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(xml.encode())))
        return run_hook(self.paths, "libxl", "db", phase)


def _make(request):
    return request.param(request.getfixturevalue("kvm" if request.param is Libvirt else "site"))


@pytest.fixture(params=[Libvirt, Xen], ids=["libvirt", "xen"])
def host(request):
    """A host of each hypervisor."""
    return _make(request)


@pytest.fixture(
    params=[Libvirt, Libxl, XenScript, XenVifScript], ids=["qemu", "libxl", "block", "vif"]
)
def hooked(request):
    """A host for each hook or script that can admit a guest."""
    return _make(request)
