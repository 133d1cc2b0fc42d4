"""Measures what steering 200 guests on one congested NFS server costs the service.

The governor's thread, the controller, the ledger and the report are real, and run in real time. The
guests are domains of libvirt's test driver inside this process, with imitated throttles and block
statistics. So the figures leave out the work of libvirtd and QEMU, the socket to libvirtd, and the
service's sweep of each minute. They include the time of the imitated calls.

Run as a program, this prints the CPU percent, the RSS in MiB and the caps written per second.
"""

import atexit
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import libvirt

from tests.bench.installation import DISK, DOMAIN, PORT
from tests.fakes.qemu_throttle import FakeThrottles
from vm_iopolicy.engine import ledger
from vm_iopolicy.engine.guest import Guest
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.engine.qos.fair_share import Party, level
from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.libvirt import daemon
from vm_iopolicy.service import loop
from vm_iopolicy.util.knob import Target
from vm_iopolicy.util.paths import Paths

GUESTS, WEIGHTS = 200, (100, 200, 400)
# Half of the guests read as much as they may, and in each second one guest changes sides.
CAPACITY, DEPTH, LIGHT_LOAD, NOISE = 20_000, 16, 10, 0.05
WARM_UP, SECONDS, STEPS_PER_SECOND = 20, 60, 10
SERVER = "192.0.2.10"


class Storage:
    """Serves the guests in turn, and counts their requests for QEMU and for the NFS client."""

    def __init__(self, root, qemu, domains):
        self._root, self._qemu, self._domains = root, qemu, domains
        self._chance = random.Random(1)
        self._greedy = set(self._chance.sample(sorted(domains), len(domains) // 2))
        self._requests = self._milliseconds = 0
        self._capacity = CAPACITY

    def change_load(self):
        self._greedy ^= {self._chance.choice(sorted(self._domains))}
        self._capacity = CAPACITY * self._chance.uniform(1 - NOISE, 1 + NOISE)

    def serve(self, seconds):
        wanted = {
            name: min(
                self._qemu.of(domain)["vda"].get("total_iops_sec", CAPACITY),
                CAPACITY if name in self._greedy else LIGHT_LOAD,
            )
            for name, domain in self._domains.items()
        }
        each = level(self._capacity, [Party(demand=iops) for iops in wanted.values()])
        latency = max(DEPTH / each, 0.001)
        for name, iops in wanted.items():
            reads = int(min(iops, each) * seconds + self._chance.random())
            took = DEPTH / min(iops, each) if name in self._greedy else latency
            self._qemu.complete(name, "vda", reads, took)
            self._requests += reads
            self._milliseconds += round(1000 * reads * latency)
        n, waited = self._requests, self._milliseconds
        heading = "device filer:/vms mounted on /mnt/vms with fstype nfs4\n\tper-op statistics"
        counts = f"\t READ: {n} {n} 0 0 {n * 4096} 0 {waited} {waited} 0"
        _write(self._root / "proc/self/mountstats", f"{heading}\n{counts}\n")


def imitate_guests(root):
    kernel_files.ROOT = str(root)
    _write(root / "proc/sys/kernel/random/boot_id", "bench")
    _write(root / "proc/self/mountinfo", f"30 1 0:99 / /mnt/vms rw - nfs4 filer:/vms addr={SERVER}")
    handle, qemu = libvirt.open("test:///default"), FakeThrottles(setattr)
    # The binding cannot close a connection once Python has begun to unload it.
    atexit.register(handle.close)
    libvirt.open, daemon.is_running = lambda _: handle, lambda: True
    domains = {f"guest-{n:03}": _start(handle, n) for n in range(GUESTS)}
    return domains, qemu, Storage(root, qemu, domains)


def measure(folder):
    paths = Paths(str(folder / "etc"), str(folder / "state"))
    domains, qemu, storage = imitate_guests(folder / "root")
    with ledger.locked(paths) as locked:
        for n, domain in enumerate(domains.values()):
            guest = Guest(domain.name(), domain.UUIDString(), [])
            locked.apply(guest, [_steering(guest, WEIGHTS[n % len(WEIGHTS)])])
    governor = loop.GovernorThread(paths, lambda: None)
    qemu.on_event = lambda domain, detail: governor.events.is_own(domain.UUIDString(), detail)
    governor.start()

    def totals():
        """The storage is imitated in this thread, whose time is left out."""
        writes = sum(count for (method, _), count in list(qemu.calls.items()) if method == "set")
        return time.monotonic(), time.process_time() - time.thread_time(), writes

    _run(storage, WARM_UP)
    before = totals()
    _run(storage, SECONDS)
    seconds, busy, writes = (now - then for now, then in zip(totals(), before, strict=True))
    if sum(bool(qemu.of(domain)["vda"]) for domain in domains.values()) < GUESTS // 10:
        sys.exit("the service capped too few guests")
    resident = int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024
    governor.stop()
    return 100 * busy / seconds, resident, writes / seconds


def _run(storage, seconds):
    last = time.monotonic()
    for _ in range(seconds):
        storage.change_load()
        for _ in range(STEPS_PER_SECOND):
            time.sleep(1 / STEPS_PER_SECOND)
            then, last = last, time.monotonic()
            storage.serve(last - then)


def _start(handle, number):
    disk = DISK.format(image=f"/mnt/vms/{number}.img", name="vda")
    ports = "".join(PORT.format(index=index) for index in range(1, 15))
    xml = DOMAIN.format(name=f"guest-{number:03}", disks=disk, ports=ports)
    return handle.createXML(xml.replace("'kvm'", "'test'").replace("9e41<", f"{number:04}<"))


def _steering(guest, weight):
    disk = {"name": "vda", "weight": None, "device": None, "cgroup": None}
    participant = {"name": guest.name, "key": guest.uuid, "weight": weight, "disks": [disk]}
    server = f"nfs://{SERVER}"
    value = {
        "datastore": {"devices": [], "nfs_servers": [server], "latency": None, "capacity": {}},
        "participants": [participant | {"cgroup": None, "group": None}],
    }
    return Target(qos_targets.Steering(server, qos_targets.DATASTORE + server), value)


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".new").write_text(text)
    os.replace(path.with_suffix(".new"), path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(*measure(Path(temporary)))
