"""Describes a Xen guest's disks and NICs.

`of_config` builds the description from an xl config, and `dom0.observe` from a running guest.
"""

from __future__ import annotations

import os
import stat
from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.engine.guest import GuestDisk
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block.disks import loop_image
from vm_iopolicy.host.block.mounts import hung_mount
from vm_iopolicy.host.processes import Process
from vm_iopolicy.hypervisors.xen import BLOCK_SCRIPT

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.xen.xl.config import Config
    from vm_iopolicy.hypervisors.xen.xl.disk_spec import DiskSpec

# What serves a disk: blkback on a block device, blkback on a loop device, or QEMU (qdisk).
# They are the words of the policy's `backing` key, in which `tap` means qdisk, and not tapdisk.
PHY, LOOP, TAP = "phy", "loop", "tap"
ELSEWHERE = "another backend"  # A driver domain, or tapdisk.


class XenDisk(NamedTuple):
    name: str
    target: str  # Empty for an empty drive.
    backing: str
    format: str = "raw"
    removable: bool = False
    writable: bool = True
    direct: bool = False  # xl's direct-io-safe, which has an effect only with TAP.
    discard: bool = True
    script: str | None = None  # A third-party script that turns the target into a device.
    config: Config | None = None  # The config that names the disk. None for a running guest.
    # The remaining fields are set only for a running guest.
    devid: str = ""
    device: str | None = None  # The kernel's name for the device that blkback serves, once known.
    connected: bool = False
    threads: tuple[Process, ...] = ()
    ambiguous_threads: bool = False  # Whether its threads have the same names as another disk's.


class XenNic(NamedTuple):
    names: list[str]  # The names by which a policy can select it.
    devices: tuple[str, ...] = ()  # Its interfaces in dom0. An emulated NIC has two.
    remote: bool = False  # Whether its backend is in a driver domain.
    own_rate: bool = False  # Whether it has xl's rate=.
    devid: str = ""


class GuestDevices(NamedTuple):
    name: str
    is_hvm: bool
    disks: list[XenDisk]
    nics: list[XenNic]
    # The remaining fields are set only for a running guest.
    domid: int | None = None
    claim: str = ""
    qemu: Process | None = None
    # Whether the disks' backends are already chosen, so that a policy cannot change them now.
    has_fixed_backends: bool = False

    def awaits_threads(self) -> bool:
        """Return whether a disk lacks its threads. blkback starts them just after it connects."""
        return any(d.connected and d.backing in (PHY, LOOP) and not d.threads for d in self.disks)


def is_file(target: str) -> bool:
    """Return whether the target is a regular file.

    If it does not exist, guess from its path, because the config may be meant for another host.
    """
    try:
        return bool(hung_mount(target)) or stat.S_ISREG(os.stat(target).st_mode)
    except (OSError, ValueError):
        return target.startswith("/") and not target.startswith("/dev/")


def blkback_backing(target: str) -> str:
    """Return the backing that a raw target gets under blkback: LOOP or PHY."""
    if is_file(target):
        return LOOP
    is_loop = os.path.basename(os.path.realpath(target)).startswith("loop")
    return LOOP if is_loop and target.startswith("/dev/") else PHY


def third_party_script(script: str | None) -> str | None:
    """Return the script, unless it is Xen's standard block script or ours."""
    return script if script and os.path.basename(script) not in ("block", BLOCK_SCRIPT) else None


def nic_names(position: int | str, mac: str | None, bridge: str | None) -> list[str]:
    """Return the names by which a policy can select a NIC.

    With Open vSwitch, xl's bridge may be followed by .VLAN and :TRUNK, so the bare name is added.
    """
    base = (bridge or "").partition(":")[0].partition(".")[0]
    return list(dict.fromkeys(filter(None, (f"net{position}", mac, bridge, base))))


def of_config(config: Config) -> GuestDevices:
    nics = [
        XenNic(
            nic_names(nic.get("devid", position), nic.get("mac"), nic.get("bridge")),
            remote=_is_remote(nic.get("backend")),
            own_rate="rate" in nic,
        )
        for position, nic in enumerate(config.nics)
    ]
    disks = [_of_spec(spec, config) for spec in config.disks]
    return GuestDevices(config.name or "", config.is_hvm, disks, nics)


def as_guest_disk(disk: XenDisk, direct: bool) -> GuestDisk:
    path = _path_of(disk)
    found = GuestDisk(disk.name, path, "remote", disk.removable, direct, format=disk.format)
    if disk.backing != TAP or not disk.target:
        return found
    if path:
        return found._replace(continues_in=(path, disk.format))
    from vm_iopolicy.util import datastore_uris

    return found._replace(uri=datastore_uris.id_of(datastore_uris.from_qemu(disk.target)))


def _path_of(disk: XenDisk) -> str | None:
    """Return the file or device in dom0 that holds the disk, if that is known."""
    if disk.backing == ELSEWHERE:
        return None
    if disk.device:
        image = loop_image(disk.device)
        if image and not image.endswith(" (deleted)"):
            return image
        return kernel_files.path(f"/dev/{disk.device}")
    return disk.target if disk.target.startswith("/") else None


def _is_remote(backend: str | None) -> bool:
    return backend not in (None, "0", "Domain-0")


def _of_spec(spec: DiskSpec, config: Config) -> XenDisk:
    script = third_party_script(spec.script)
    by_qemu = spec.format != "raw" or (config.is_hvm and spec.cdrom and not spec.script)
    if _is_remote(spec.backend) or spec.backendtype not in (None, "phy", "qdisk"):
        backing = ELSEWHERE
    elif spec.backendtype == "qdisk" or (by_qemu and not spec.backendtype):
        backing = TAP
    else:
        backing = PHY if script else blkback_backing(spec.target)
    writable = spec.writable and not spec.cdrom
    discard = writable if spec.discard is None else spec.discard
    return XenDisk(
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
