"""Three guests that keep running while their disks move from one kind of datastore to the next.

Everything here is measured by QEMU or the kernel, never by vm-iopolicy.
"""

import ast
import json
import time
from collections.abc import Sequence

from tests.lab.harness import datastores, volumes_probe
from tests.lab.harness.datastores import BUCKET, KINDS, MODELLED, Device
from tests.lab.harness.domain import Disk
from tests.lab.harness.guest import Guest
from tests.lab.harness.migration import on_each
from tests.lab.harness.observe import configure, monitor
from tests.lab.harness.storage import Storage
from tests.lab.harness.volumes_probe import Rates
from tests.lab.harness.xen_config import XenDisk
from tests.lab.harness.xen_host import XenHost

WEIGHTS = {"gold": 400, "silver": 200, "bronze": 100}
# The seconds between two samples. Asking QEMU more often would take much of the emulated CPU.
STEP = 2
# A busy guest keeps between half of this many requests in flight and all. The spindle is slower
# with a short queue, so there one guest must be able to fill the device's queue of 16.
DEPTHS = {BUCKET: 16, MODELLED: 32}
# The CPUs of a host that runs all three guests, which can take three quarters of one. With no
# second CPU, most of the time until they have their shares is the service's wait for the first.
CPUS = 2

# It prints the same samples as volumes_probe, from QEMU's count of each guest's own requests. The
# idle time is that of the last CPU, on which the guests run.
SAMPLE_QEMU = f"""
import libvirt, os, sys, time

seconds, *names = sys.argv[1:]
connection = libvirt.openReadOnly("qemu:///system")
domains = [connection.lookupByName(name) for name in names]
series, began = [], time.monotonic()
for second in range(0, int(seconds) + 1, {STEP}):
    time.sleep(max(0, began + second - time.monotonic()))
    counts = [sum(each.blockStats("vda")[0:3:2]) for each in domains]
    idle = sum(map(int, open("/proc/stat").readlines()[os.cpu_count()].split()[4:6]))
    series.append((time.monotonic(), idle, counts))
print(series)
"""
IO_MAX = "grep --recursive --no-messages --include=io.max . /sys/fs/cgroup || true"


def host_settings(match: Sequence[str], **stated: object) -> str:
    """Return a host.yaml that states the datastore's latency or capacity."""
    entry = {"match": list(match), **stated}
    return json.dumps({"datastores": {"store": entry}})


def _keep_guests_on_last_cpu(host: Storage) -> None:
    """Busy KVM guests that may move between emulated CPUs have reset themselves."""
    if last := host.hardware.cpus - 1:
        host.run(["systemctl", "set-property", "--runtime", "machine.slice", f"AllowedCPUs={last}"])


class Rig:
    """`homes` has the host of each guest. `server` serves the datastores on the network."""

    depth = 0  # A busy guest's queue depth. With zero, DEPTHS gives it for each device.

    def __init__(self, homes: Sequence[Storage], server: Storage | None = None) -> None:
        self.hosts = list(dict.fromkeys(homes))
        self.server = server
        self.is_xen = isinstance(homes[0], XenHost)
        self.in_use: tuple[str, str] | None = None
        on_each(self.hosts, lambda host: host.reset())
        self._remove_datastore()
        if not self.is_xen:
            on_each(self.hosts, _keep_guests_on_last_cpu)
        self.guests = [
            host.guest(name, disks=[]) for host, name in zip(homes, WEIGHTS, strict=True)
        ]
        on_each(self.hosts, lambda host: host.start_guests(self.guests_on(host)))

    @classmethod
    def on_two_hosts(cls, first: Storage, second: Storage) -> "Rig":
        """The second host is also the server, because a third emulator would slow all three."""
        return cls([first, first, second], server=second)

    def guests_on(self, host: Storage) -> list:
        return [guest for guest in self.guests if guest.host is host]

    def use(self, kind: str, device: str = BUCKET) -> None:
        """Leave the guests idle and unmanaged, each with one disk on this kind of datastore."""
        self.unmanage()
        if self.in_use != (kind, device):
            self._unplug()
            self.kind = KINDS[kind]
            self.device = Device(self.server if self.kind.is_remote else self.hosts[0], device)
            self.device.speed_up()
            self.datastore = self.kind.build(self.device, self.hosts)
            for guest, source in zip(self.guests, self.datastore.sources, strict=True):
                if self.is_xen:
                    guest.attach_disk(XenDisk("xvda2", source))
                else:
                    guest.attach_disk(Disk("vda", source, format=self.datastore.format), "--config")
            self.in_use = kind, device
        self.device.slow_down(self.kind.requests_each, self.kind.seeks_each)

    def close(self) -> None:
        self.unmanage()
        self._unplug()
        on_each(self.hosts, lambda host: host.reset())

    def work(self, *workloads: str) -> None:
        """Give each guest a workload. "busy" is the one that suits the datastore."""
        for guest, workload in zip(self.guests, workloads, strict=True):
            if workload == "busy":
                guest.work(self.kind.workload, depth=self.depth or DEPTHS[self.device.name])
            else:
                guest.work(workload)

    def manage(self, stated: dict | None = None, wait: bool = True, **files: str) -> None:
        """Drop the same files on every host. `files` add to, or replace, the three weights."""
        weights = {name: f"io: {{weight: {weight}}}" for name, weight in WEIGHTS.items()}
        settings = {"settings": host_settings(self.datastore.match, **stated)} if stated else {}
        on_each(self.hosts, lambda host: configure(host, wait, **settings | weights | files))

    def unmanage(self) -> None:
        for guest in self.guests:
            guest.work("idle")
        self.remove_policies()

    def remove_policies(self) -> None:
        on_each(self.hosts, lambda host: host.remove_all_policies())

    def series(self, host: Storage, seconds: int) -> list:
        """Sample the host's guests every `STEP` seconds, for `volumes_probe.between`."""
        guests = self.guests_on(host)
        if self.is_xen:
            return volumes_probe.series(host, guests, seconds)[::STEP]
        command = ["python3", "-Ic", SAMPLE_QEMU, seconds, *(guest.name for guest in guests)]
        return ast.literal_eval(host.run(command, timeout=seconds + 120).stdout)

    def rates(self, seconds: int, settle: int = 0) -> Rates:
        """Return the guests' rates, and the idle time of the busiest host."""

        def measure(host: Storage) -> Rates:
            time.sleep(settle)
            first, *_, last = self.series(host, seconds)
            return volumes_probe.between(first, last)

        found = on_each(self.hosts, measure)
        iops = {
            guest: rate
            for host, rates in zip(self.hosts, found, strict=True)
            for guest, rate in zip(self.guests_on(host), rates.iops, strict=True)
        }
        return Rates([iops[guest] for guest in self.guests], min(each.idle for each in found))

    def caps(self) -> list[str]:
        """Describe every io.max on the hosts, and every throttle in a guest's QEMU."""
        found = [line for host in self.hosts for line in host.run(IO_MAX).stdout.splitlines()]
        for guest in () if self.is_xen else self.guests:
            found += self.throttles(guest)
        return found

    def throttles(self, guest: Guest) -> list[str]:
        return [
            f"{guest.name}: {key}={value}"
            for drive in monitor(guest, "query-block")
            for key, value in drive["inserted"].items()
            if key.startswith(("iops", "bps")) and value
        ]

    def errors(self) -> int:
        """Return how many requests have failed in the guests."""
        return sum(guest.progress().errors for guest in self.guests)

    def _unplug(self) -> None:
        self.in_use = None
        for guest in self.guests:
            for disk in list(guest.disks):
                guest.detach_disk(disk, *(() if self.is_xen else ["--config"]))
        self._remove_datastore()

    def _remove_datastore(self) -> None:
        servers = [self.server] if self.server else []
        datastores.remove([*(host for host in self.hosts if host not in servers), *servers])
