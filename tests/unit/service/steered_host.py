"""A KVM host whose guests share storage of 1,000 IOPS, and whose counters and clock run."""

import time
import uuid
from collections import Counter, defaultdict
from concurrent import futures

import libvirt

from tests.fakes.kvm_host import DOMAIN
from tests.fakes.qemu_throttle import FakeThrottles
from vm_iopolicy.engine.qos import steered_datastores
from vm_iopolicy.engine.qos.fair_share import Party, level
from vm_iopolicy.host import hung_storage
from vm_iopolicy.hypervisors.libvirt import CAPS_NAMESPACE, daemon
from vm_iopolicy.hypervisors.libvirt.connection import Connection
from vm_iopolicy.hypervisors.libvirt.driver import Libvirt
from vm_iopolicy.policy import store
from vm_iopolicy.service.governor_thread import GovernorThread
from vm_iopolicy.service.reconciler import Reconciler
from vm_iopolicy.state import capped_domains

CAPACITY, DEPTH = 1000, 16
DISK = """<disk type='{kind}'><driver name='qemu' type='raw' cache='none'/>
<source {attribute}='{path}'/><target dev='{name}' bus='virtio'/>{inside}</disk>"""


class SteeredHost:
    """The storage serves the guests in turn, and each guest reads as much as it may."""

    def __init__(self, kvm, monkeypatch):
        self.kvm, self.now = kvm, time.monotonic()
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(daemon, "is_running", lambda: self.has_libvirtd)
        monkeypatch.setattr(hung_storage, "check_mount", self._check_mount)
        self.has_libvirtd, self.capacity = True, CAPACITY
        self.qemu = FakeThrottles(monkeypatch.setattr)
        self.qemu.on_event = self._on_event
        self.foreign_events, self.demands, self.got = [], {}, {}
        self.folder, self.array = kvm.host.nfs(), kvm.host.raid5()
        self._volumes, self._requests, self._array_counts = {}, defaultdict(int), Counter()
        entries = {"nfs": self.folder, "raid": self.array}
        listed = (f"{n}: {{match: [{at}], controller: throttle}}" for n, at in entries.items())
        kvm.file("host.yaml", f"datastores: {{{', '.join(listed)}}}")
        self._count_on_array(0, 0)
        self.restart_service()

    def restart_service(self):
        self.governor, self._cycles = GovernorThread(self.kvm.paths, lambda: None), 0

    def boot(self, name, policy, disks=("nfs",), iotune="", group=None):
        """Each of `disks` is "nfs" or "raid". A policy of None leaves the guest without one."""
        devices = ""
        for letter, storage in zip("abcd", disks, strict=False):
            path, kind, attribute = self.folder / f"{name}{letter}.img", "file", "file"
            if storage == "raid":
                device = self.kvm.host.mapped(name + letter, ["md0"], f"LVM-{name}{letter}")
                path, kind, attribute = self.kvm.host.node(device), "block", "dev"
                number = (self.kvm.host.root / f"sys/class/block/{device}/dev").read_text().strip()
                self._volumes[name, f"vd{letter}"] = number
            else:
                path.touch()
            inside = iotune and f"<iotune>{iotune}</iotune>"
            devices += DISK.format(
                kind=kind, attribute=attribute, path=path, name=f"vd{letter}", inside=inside
            )
            self.demands[name, f"vd{letter}"] = 1e9
        identity = uuid.uuid5(uuid.NAMESPACE_OID, name)
        self.kvm.libvirt.defineXML(DOMAIN.format(name=name, uuid=identity, disks=devices))
        if policy is not None:
            self.kvm.policy(name, (f"group: {group}\n" if group else "") + policy)
            self.kvm.apply(name)
        assert self.kvm.start(name, group) is None
        if policy is None:
            self.reconcile()

    def reconcile(self):
        """Do what the service does after an event."""
        policies = store.load(self.kvm.paths)
        for domain in Libvirt(Connection()).domains(policies.host):
            Reconciler(self.kvm.paths).reconcile(domain, policies)

    def domain(self, name):
        return self.kvm.libvirt.lookupByName(name)

    def throttle(self, name, disk="vda"):
        """Return the disk's rates in QEMU."""
        found = self.qemu.of(self.domain(name))[disk]
        return {field: value for field, value in found.items() if not field.endswith("_length")}

    def tune(self, name, **parameters):
        self.domain(name).setBlockIoTune("vda", parameters, libvirt.VIR_DOMAIN_AFFECT_LIVE)

    def has_traces(self):
        domains = self.kvm.libvirt.listAllDomains()
        in_xml = any(CAPS_NAMESPACE in domain.XMLDesc(0) for domain in domains)
        return in_xml or bool(capped_domains.uuids())

    def report(self, name=None, datastore="nfs"):
        found = steered_datastores.report()[f"datastore:{datastore}"]
        return found["participants"][self.domain(name).UUIDString()] if name else found

    def run(self, seconds):
        """Return the mean IOPS of each guest."""
        total = Counter()
        for _ in range(seconds):
            self.now += 1
            self._serve()
            for (name, _), iops in self.got.items():
                total[name] += iops / seconds
            self.governor.run_cycle(self._cycles % 2 == 0)
            self._cycles += 1
            if (steering := self.governor._steering) and steering._qemu:
                steering._qemu.wait(0.02 if self.qemu._frozen else 5)
                checks = [guest._check for guest in steering._qemu._guests.values()]
                futures.wait(filter(None, checks), 5)
        return total

    def _check_mount(self, point):
        if not self.capacity:
            raise hung_storage.Hung(f"{point} does not answer")

    def _serve(self):
        for is_array in (False, True):
            disks = [disk for disk in self.demands if (disk in self._volumes) == is_array]
            wanted = {disk: min(self.demands[disk], self._allowed(*disk)) for disk in disks}
            each = level(self.capacity, [Party(demand=iops) for iops in wanted.values()])
            got = {disk: round(min(iops, each)) for disk, iops in wanted.items()}
            latency = max(1 / CAPACITY, DEPTH / each if each else 0)
            for (name, disk), iops in got.items():
                is_greedy = self.demands[name, disk] > iops > 0
                self.qemu.complete(name, disk, iops, DEPTH / iops if is_greedy else latency)
                if is_array:
                    self._count_in_cgroup(name, disk, iops)
            count = self._count_on_array if is_array else self.kvm.host.complete_on_nfs
            count(sum(got.values()), round(1000 * latency))
            self.got |= got

    def _allowed(self, name, disk):
        if number := self._volumes.get((name, disk)):
            return self.kvm.host.limits.get((self.kvm.scopes[name], number), {}).get("riops", 1e9)
        disks = self.qemu.of(self.domain(name))
        own = disks[disk]
        sharing = [d for d in disks.values() if d.get("group_name", 0) == own.get("group_name")]
        return own.get("total_iops_sec", own.get("read_iops_sec", 1e9)) / max(1, len(sharing))

    def _count_in_cgroup(self, name, disk, iops):
        self._requests[name] += iops
        reads = self._requests[name]
        line = f"{self._volumes[name, disk]} rbytes={reads * 4096} wbytes=0 rios={reads} wios=0"
        self.kvm.host.write(f"sys/fs/cgroup{self.kvm.scopes[name]}/io.stat", line)

    def _count_on_array(self, requests, milliseconds):
        self._array_counts.update(reads=requests, time=requests * milliseconds)
        reads, waited = self._array_counts["reads"], self._array_counts["time"]
        self.kvm.host.set("md0", "stat", f"{reads} 0 {reads * 8} {waited} 0 0 0 0 0 0 0")

    def _on_event(self, domain, detail):
        if not self.governor.events.is_own(domain.UUIDString(), detail):
            self.foreign_events.append(domain.name())
