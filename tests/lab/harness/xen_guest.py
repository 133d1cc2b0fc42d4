"""A Xen guest, driven through xl and through its agent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tests.lab.harness import domain, xen_config
from tests.lab.harness.agent import Agent, Counters
from tests.lab.harness.errors import LabError
from tests.lab.harness.machine import Result
from tests.lab.harness.xen_config import XenDisk
from tests.lab.harness.xen_image import GUEST_INITRD, GUEST_KERNEL, PACKED_GUEST_KERNEL

if TYPE_CHECKING:
    from tests.lab.harness.xen_host import XenHost

AUTO = "/etc/xen/auto"
SAVED = "/var/lib/xen/lab-saved"


class XenGuest(Agent):
    """A new object changes nothing on the host. `XenHost.guest` makes the disks and config."""

    host: XenHost

    def __init__(
        self,
        host: XenHost,
        name: str,
        workload: str | Mapping[str, str] = "idle",
        *,
        disks: Sequence[XenDisk] = (),
        nics: int | Sequence[str] = 0,
        vcpus: int = 1,
        flows: int = 1,
        memory: int = 160,
        type: str = "pv",
        pygrub: bool = False,
        extra: str = "",
    ) -> None:
        super().__init__(host, name, workload, disks[0].vdev if disks else "xvda2", flows)
        self.disks = list(disks)
        self.config_path = f"/etc/xen/{name}.cfg"
        self.kernel_arguments = f"{xen_config.KERNEL_ARGUMENTS} -- {' '.join(self._orders)}"
        keys = [""] * nics if isinstance(nics, int) else nics
        self.nics = len(keys)
        vifs = [self._vif(index, more) for index, more in enumerate(keys)]
        specs = [disk.spec for disk in disks]
        boot = "bootloader  = 'pygrub'" if pygrub else self._direct_boot(type)
        self.config = xen_config.config_text(name, boot, vcpus, memory, specs, vifs)
        if type == "pvh" and host.hardware.pvh:
            # On a CPU that it shares with dom0, it can triple-fault.
            self.config += f"cpus        = '{host.hardware.cpus}'\n"
        self.config += f"{extra}\n" if extra else ""

    def mac(self, index: int = 0) -> str:
        return domain.mac(self.name, index).replace("52:54:00", "00:16:3e", 1)

    def xl(self, command: str, *arguments: str | int, **options) -> Result:
        return self.host.run(["xl", command, self.name, *arguments], **options)

    def define(self) -> XenGuest:
        self.host.write(self.config_path, self.config)
        return self

    def autostart(self) -> None:
        """Have xendomains create the guest at boot, unless it restores it."""
        self.host.run(["ln", "--symbolic", self.config_path, AUTO])

    def create(self, wait: bool = True, check: bool = True) -> Result:
        result = self.host.run(["xl", "create", self.config_path], check=check)
        if not result.returncode:
            self._busy = dict(self._busy_at_boot)
            if wait:
                self.wait_for_progress()
        return result

    def start(self, wait: bool = True) -> XenGuest:
        self.create(wait)
        return self

    def destroy(self) -> None:
        self.xl("destroy")

    def domid(self) -> int:
        return int(self.xl("domid").stdout)

    def exists(self) -> bool:
        return not self.xl("domid", check=False).returncode

    def ring_threads(self) -> dict[str, int]:
        """The process ids of blkback's threads for this guest, by names such as 7.xvda2-0."""
        prefix = f"{self.domid()}."
        listing = self.host.run(["ps", "--ppid", "2", "--no-headers", "-o", "pid,comm:32"]).stdout
        rows = (line.split() for line in listing.splitlines())
        return {name: int(pid) for pid, name, *_ in rows if name.startswith(prefix)}

    def reboot(self) -> None:
        """Reboot from inside, and wait for progress in the new domain."""
        old = self._ask("reboot", 120).boot
        self._busy = dict(self._busy_at_boot)
        self.host.wait_until(lambda: self.progress(240).boot != old, f"{self.name} to reboot", 240)
        self.wait_for_progress()

    def rebind(self, vdev: str | None = None) -> None:
        """Have the guest close a disk and connect it again, for which blkback makes new threads."""
        vdev = vdev or self._first_disk
        before = self.progress().devices.get(vdev, Counters())
        if self._ask(f"reconnect {vdev}", 120).devices[vdev].errors > before.errors:
            raise LabError(f"guest {self.name} could not connect {vdev} again")

    def attach_disk(self, disk: XenDisk, check: bool = True) -> Result:
        result = self.xl("block-attach", disk.spec, check=check)
        if not result.returncode:
            self.disks.append(disk)
        return result

    def detach_disk(self, disk: XenDisk) -> None:
        self.work("idle", disk.vdev)
        self.xl("block-detach", disk.vdev)
        self.disks.remove(disk)

    def save(self) -> None:
        self.host.run(["mkdir", "-p", SAVED])
        self.xl("save", f"{SAVED}/{self.name}")

    def restore(self, wait: bool = True, check: bool = True) -> Result:
        result = self.host.run(["xl", "restore", f"{SAVED}/{self.name}"], check=check)
        if wait and not result.returncode:
            self.wait_for_progress()
        return result

    def migrate(self, destination: XenHost, *flags: str, check: bool = True) -> Result:
        """Migrate live. After a success, this object follows the guest to its new host."""
        command = ["xl", "migrate", *flags, self.name, destination.name]
        result = self.host.run(command, check=check)
        if not result.returncode:
            self.host = destination
        return result

    def workload(self, device: str) -> str:
        return self._busy.get(device, "idle")

    def _console(self) -> str:
        return self.name

    def _vif(self, index: int, keys: str) -> str:
        bridge = "" if "bridge=" in keys else "bridge=br0"
        return ",".join(filter(None, [f"mac={self.mac(index)}", bridge, keys]))

    def _direct_boot(self, kind: str) -> str:
        lines = [] if kind == "pv" else [f"type        = '{kind}'"]
        lines += ["vga         = 'none'", "vnc         = '0'"] if kind == "hvm" else []
        lines += [
            f"kernel      = '{PACKED_GUEST_KERNEL if kind == 'hvm' else GUEST_KERNEL}'",
            f"ramdisk     = '{GUEST_INITRD}'",
            f"extra       = '{self.kernel_arguments}'",
        ]
        return "\n".join(lines)
