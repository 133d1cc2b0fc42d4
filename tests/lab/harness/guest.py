"""A nested guest, driven through virsh and through its agent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING
from xml.sax.saxutils import escape

from tests.lab.harness import domain
from tests.lab.harness.agent import Agent
from tests.lab.harness.domain import Disk
from tests.lab.harness.machine import Result

if TYPE_CHECKING:
    from tests.lab.harness.host import Host


class Guest(Agent):
    """A new object changes nothing on the host. `Host.guest` makes the disks and defines it."""

    host: Host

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
        super().__init__(host, name, workload, disks[0].target if disks else "vda")
        self.uuid = str(domain.identity(name))
        self._pid_name = escape(name, {"'": "&apos;", '"': "&quot;"})
        self.disks = list(disks)
        self.nics = nics
        if any(disk.target.startswith("sd") for disk in disks) and "'scsi'" not in devices:
            devices += "<controller type='scsi' model='virtio-scsi'/>"
        devices += "".join(disk.xml for disk in disks)
        devices += "".join(domain.interface_xml(self.mac(index)) for index in range(nics))
        self.xml = domain.domain_xml(name, memory, self._orders, devices, extra)

    def mac(self, index: int = 0) -> str:
        return domain.mac(self.name, index)

    def virsh(self, command: str, *arguments: str | int, **options) -> Result:
        return self.host.run(["virsh", command, "--domain", self.name, *arguments], **options)

    def define(self) -> Guest:
        self.host.run(["virsh", "define", "/dev/stdin"], stdin=self.xml)
        return self

    def start(self, wait: bool = True) -> Guest:
        self.virsh("start")
        self._busy = dict(self._busy_at_boot)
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

    def detach_disk(self, disk: Disk, *flags: str) -> None:
        self.work("idle", disk.target)
        self.virsh("detach-disk", disk.target, "--live", *flags)
        # virsh returns after five seconds, whether or not the guest has released the disk.
        self.host.wait_until(lambda: disk.target not in self.targets(), f"{disk.target} to go")
        self.disks.remove(disk)

    def targets(self) -> list[str]:
        """Return the names of the disks that libvirt lists for the guest."""
        rows = self.virsh("domblklist").stdout.strip().splitlines()[2:]
        return [row.split()[0] for row in rows]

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

    def _console(self) -> str:
        return domain.console_socket(self.name)
