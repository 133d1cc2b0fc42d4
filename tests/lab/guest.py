"""A nested guest, driven through virsh and through its agent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from xml.sax.saxutils import escape

from tests.lab import domain
from tests.lab.domain import Disk
from tests.lab.errors import LabError, NoProgressError
from tests.lab.machine import Result

if TYPE_CHECKING:
    from tests.lab.host import Host

# Each workload, with the number of requests that it keeps in flight.
WORKLOADS = {
    "idle": 0,
    "randread": 16,
    "randwrite": 16,
    "read": 2,
    "write": 2,
    "send": 1,
    "receive": 1,
}


@dataclass(frozen=True)
class Counters:
    requests: int = 0
    bytes: int = 0
    errors: int = 0


@dataclass(frozen=True)
class Progress:
    """A guest's own report. `boot` is a random number that changes when it boots again."""

    boot: int
    uptime: float
    devices: dict[str, Counters]

    @property
    def requests(self) -> int:
        return sum(counters.requests for counters in self.devices.values())

    @property
    def errors(self) -> int:
        return sum(counters.errors for counters in self.devices.values())


class Guest:
    """Making one changes nothing on the host; `Host.guest` also makes its disks and defines it."""

    def __init__(
        self,
        host: Host,
        name: str,
        workload: str | Mapping[str, str] = "idle",
        *,
        disks: Sequence[Disk] = (),
        nics: int = 0,
        memory: int = 160,
        extra: str = "",
        devices: str = "",
        confined: bool = False,
    ) -> None:
        # Compiling a guest's own AppArmor profile takes most of an emulated start.
        extra += "" if confined else "<seclabel type='none'/>"
        self.host = host
        self.name = name
        self.uuid = str(domain.identity(name))
        self._pid_name = escape(name, {"'": "&apos;", '"': "&quot;"})
        self.disks = list(disks)
        self.nics = nics
        if isinstance(workload, str):
            workload = {self._usual_device(workload): workload}
        self._busy_at_boot = {device: kind for device, kind in workload.items() if kind != "idle"}
        self._busy = dict(self._busy_at_boot)
        if any(disk.target.startswith("sd") for disk in disks) and "'scsi'" not in devices:
            devices += "<controller type='scsi' model='virtio-scsi'/>"
        devices += "".join(disk.xml for disk in disks)
        devices += "".join(domain.interface_xml(self.mac(index)) for index in range(nics))
        orders = [f"{device}:{kind}:{WORKLOADS[kind]}" for device, kind in workload.items()]
        self.xml = domain.domain_xml(name, memory, orders, devices, extra)

    def mac(self, index: int = 0) -> str:
        return domain.mac(self.name, index)

    def virsh(self, command: str, *arguments: str | int, **options) -> Result:
        return self.host.run(["virsh", command, "--domain", self.name, *arguments], **options)

    def define(self) -> Guest:
        self.host.run(["virsh", "define", "/dev/stdin"], stdin=self.xml)
        return self

    def start(self, wait: bool = True) -> Guest:
        self.virsh("start")
        if wait:
            self.wait_for_progress()
        return self

    def destroy(self) -> None:
        self.virsh("destroy")
        self._busy = dict(self._busy_at_boot)

    def state(self) -> str:
        return self.virsh("domstate").stdout.strip()

    def dumpxml(self, inactive: bool = False) -> str:
        return self.virsh("dumpxml", *(["--inactive"] if inactive else [])).stdout

    def pid(self) -> int:
        return int(self.host.read(f"/run/libvirt/qemu/{self._pid_name}.pid"))

    def cgroup(self) -> str:
        """The directory of the guest's systemd scope."""
        return self.host.run(["lab-probe", "scope", self._pid_name]).stdout.strip()

    def attach_disk(self, disk: Disk, *flags: str) -> None:
        self.virsh("attach-device", "/dev/stdin", "--live", *flags, stdin=disk.xml)
        self.disks.append(disk)

    def attach_nic(self, *flags: str) -> str:
        """Plug in a NIC and return its name in the guest."""
        # AppArmor denies vhost-net to a guest that was started without a NIC.
        xml = domain.interface_xml(self.mac(self.nics), "<driver name='qemu'/>")
        self.virsh("attach-device", "/dev/stdin", "--live", *flags, stdin=xml)
        self.nics += 1
        return f"eth{self.nics - 1}"

    def migrate(self, destination: Host, *flags: str, check: bool = True) -> Result:
        """Migrate live. After a success, this object follows the guest to its new host."""
        volumes = [disk.source for disk in self.disks if disk.source.startswith("/dev/lab/")]
        if volumes:
            destination.run(["lvchange", "--activate", "y", *volumes])
        uri = f"qemu+ssh://{destination.name}/system"
        result = self.virsh("migrate", "--live", *flags, uri, check=check)
        if not result.returncode:
            self.host = destination
        return result

    def work(self, workload: str, device: str | None = None, depth: int | None = None) -> None:
        """Replace the workload of one device: by default the first disk, or eth0 for traffic."""
        device = device or self._usual_device(workload)
        self._ask(f"work {device} {workload} {depth or WORKLOADS[workload]}", 120)
        self._busy[device] = workload
        if workload == "idle":
            del self._busy[device]

    def progress(self, timeout: float = 120) -> Progress:
        """Ask the guest itself. An answer is its heartbeat: a paused or hung guest gives none."""
        return self._ask("status", timeout)

    def wait_for_progress(self, timeout: float = 240) -> Progress:
        """Wait until the guest answers, and completes new requests on each of its busy devices."""
        first = self.progress(timeout)
        if not self._busy:
            return first

        def advanced() -> Progress | None:
            now = self.progress(timeout)
            moved = {
                device
                for device, counters in now.devices.items()
                if counters.requests > first.devices.get(device, Counters()).requests
            }
            return now if moved >= self._busy.keys() else None

        return self.host.wait_until(advanced, f"{self.name} to work on {self._busy}", timeout)

    def _usual_device(self, workload: str) -> str:
        if workload not in WORKLOADS:
            raise LabError(f"no workload {workload!r}; there are: {', '.join(WORKLOADS)}")
        if workload in ("send", "receive"):
            return "eth0"
        return self.disks[0].target if self.disks else "vda"

    def _ask(self, request: str, timeout: float) -> Progress:
        command = ["lab-probe", "ask", domain.console_socket(self.name), str(timeout), request]
        result = self.host.run(command, check=False, timeout=timeout + 60)
        if result.returncode:
            raise NoProgressError(f"guest {self.name} does not answer: {result.stderr}")
        boot, uptime, *words = result.stdout.split()
        fields = (word.split(":") for word in words)
        devices = {name: Counters(*map(int, numbers)) for name, *numbers in fields}
        return Progress(int(boot), int(uptime) / 1000, devices)
