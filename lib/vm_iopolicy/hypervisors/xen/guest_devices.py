"""A Xen guest's devices, as they run or as a config would start them."""

from __future__ import annotations

import os
import stat
from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.host.processes import Process
from vm_iopolicy.hypervisors.xen import BLOCK_SCRIPT

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.xen.xl.config import Config
    from vm_iopolicy.hypervisors.xen.xl.disk_spec import DiskSpec

PHY, LOOP, TAP = "phy", "loop", "tap"
ELSEWHERE = "another backend"  # A driver domain, or tapdisk.


class Disk(NamedTuple):
    name: str
    target: str  # Empty for an empty drive.
    backing: str
    format: str = "raw"
    removable: bool = False
    writable: bool = True
    direct: bool = False  # xl's direct-io-safe, which only TAP heeds.
    discard: bool = True
    script: str | None = None  # Someone else's, which turns the target into a device.
    config: Config | None = None  # The one that names it. A running guest has none.
    # Of a running guest:
    devid: str = ""
    device: str | None = None  # The kernel's name of what blkback serves, once it has that.
    connected: bool = False
    threads: tuple[Process, ...] = ()
    mistakable: bool = False  # Its threads have the names of another disk's.


class Nic(NamedTuple):
    names: list[str]  # What a policy may call it.
    devices: tuple[str, ...] = ()  # In dom0. An emulated NIC has a second one.
    remote: bool = False
    own_rate: bool = False  # Whether it has xl's rate=.
    devid: str = ""


class Machine(NamedTuple):
    name: str
    is_hvm: bool
    disks: list[Disk]
    nics: list[Nic]
    # Of a running guest:
    domid: int | None = None
    claim: str = ""
    qemu: Process | None = None
    is_final: bool = False  # Whether it is too late to choose its backends.

    def awaits_threads(self) -> bool:
        """blkback says that it is connected a moment before it starts them."""
        return any(d.connected and d.backing in (PHY, LOOP) and not d.threads for d in self.disks)


def is_file(target: str) -> bool:
    """By its path, where the target is not there: the config may be meant for another host."""
    try:
        return stat.S_ISREG(os.stat(target).st_mode)
    except (OSError, ValueError):
        return target.startswith("/") and not target.startswith("/dev/")


def blkback_on(target: str) -> str:
    """The backing that blkback makes of a raw target."""
    is_loop = os.path.basename(os.path.realpath(target)).startswith("loop")
    return LOOP if is_file(target) or (is_loop and target.startswith("/dev/")) else PHY


def foreign(script: str | None) -> str | None:
    return script if script and os.path.basename(script) not in ("block", BLOCK_SCRIPT) else None


def nic_names(position: int | str, mac: str | None, bridge: str | None) -> list[str]:
    """For Open vSwitch, xl's bridge may be followed by .VLAN and :TRUNK."""
    base = (bridge or "").partition(":")[0].partition(".")[0]
    return list(dict.fromkeys(filter(None, (f"net{position}", mac, bridge, base))))


def of_config(config: Config) -> Machine:
    nics = [
        Nic(
            nic_names(nic.get("devid", position), nic.get("mac"), nic.get("bridge")),
            remote=_is_remote(nic.get("backend")),
            own_rate="rate" in nic,
        )
        for position, nic in enumerate(config.nics)
    ]
    disks = [_of_spec(spec, config) for spec in config.disks]
    return Machine(config.name or "", config.is_hvm, disks, nics)


def _is_remote(backend: str | None) -> bool:
    return backend not in (None, "0", "Domain-0")


def _of_spec(spec: DiskSpec, config: Config) -> Disk:
    script = foreign(spec.script)
    by_qemu = spec.format != "raw" or (config.is_hvm and spec.cdrom and not spec.script)
    if _is_remote(spec.backend) or spec.backendtype not in (None, "phy", "qdisk"):
        backing = ELSEWHERE
    elif spec.backendtype == "qdisk" or (by_qemu and not spec.backendtype):
        backing = TAP
    else:
        backing = PHY if script else blkback_on(spec.target)
    writable = spec.writable and not spec.cdrom
    discard = writable if spec.discard is None else spec.discard
    return Disk(
        spec.vdev,
        spec.target,
        backing,
        spec.format,
        spec.cdrom,
        writable,
        spec.direct,
        discard,
        script,
        config,
    )
