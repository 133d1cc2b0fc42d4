"""Exports one volume to one initiator with LIO. Nothing is saved, so a reboot ends the export."""

from __future__ import annotations

import glob
import importlib.util
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.host.block import disks
from vm_iopolicy.storage import block_io, device_mapper
from vm_iopolicy.storage.iscsi_initiator import BURST, SECRETS, Link
from vm_iopolicy.util.errors import Error, Refused
from vm_iopolicy.util.units import SECTOR

CONFIGFS = "/sys/kernel/config/target"
DATABASE = "/etc/rtslib-fb-target"
# LIO's defaults cut each of the mirror's writes into 8 KiB pieces, and make the initiator wait for
# the target before it sends data.
BULK = {
    **dict.fromkeys(("MaxBurstLength", "FirstBurstLength", "MaxRecvDataSegmentLength"), str(BURST)),
    "MaxXmitDataSegmentLength": str(BURST),
    "InitialR2T": "No",
}
# Only the one initiator may log in, and a discovery does not list the target to any other.
ACCESS = {"authentication": "1", "generate_node_acls": "0", "demo_mode_discovery": "0"}
MODULES = ("configfs", "target_core_iblock", "iscsi_target_mod")


def check_installed() -> None:
    if not importlib.util.find_spec("rtslib_fb"):
        raise Refused("rtslib is not installed", "apt install python3-rtslib-fb")


def new_secrets() -> dict[str, str]:
    """Return random CHAP names and passwords.

    Each begins with a letter, because LIO takes a name that begins with 0x or 0b for a number.
    """
    return {key: f"s{secrets.token_hex(16)}" for key in SECRETS}


def is_exported(link: Link) -> bool:
    return kernel_files.read_optional(f"{_portal_group(link)}/enable") == "1"


def has_portal(portal: str) -> bool:
    return bool(glob.glob(kernel_files.path(f"{CONFIGFS}/iscsi/*/tpgt_*/np/{glob.escape(portal)}")))


def export(name: str, volume: str, link: Link, initiator: str, fua: bool) -> None:
    """Export the volume, unless it is already exported.

    LIO ignores FUA if the disk does not support it. With `fua` false, the initiator sends flushes
    instead.
    """
    if is_exported(link):
        return
    _remove_target(name, link)
    if name not in device_mapper.devices():
        # LIO claims its device exclusively. Behind a mapping, the inner group can share the volume.
        with block_io.opened(volume) as device:
            table = f"0 {device.size // SECTOR} linear {device_mapper.number_of(volume)} 0"
        device_mapper.run("create", "--", name, feed=table)
    commands.run("modprobe", "--all", *MODULES, package="kmod")
    with _rtslib() as lio:
        lio.utils.mount_configfs()
        # The serial number is constant, so that a rebuilt export is the same disk. If
        # targetcli saves this configuration, its path no longer exists after a reboot.
        store = lio.BlockStorageObject(name, dev=f"/dev/mapper/{name}", wwn=name[-32:])
        store.set_attribute("emulate_fua_write", str(int(fua)))
        # A mirror takes discards only if both legs do. After one refusal, QEMU sends no more.
        if int(disks.attribute(device_mapper.kernel_name(volume), "queue/discard_max_bytes") or 0):
            store.set_attribute("emulate_tpu", "1")
        group = lio.TPG(lio.Target(lio.FabricModule("iscsi"), link.target, "create"), 1, "create")
        for attribute, value in ACCESS.items():
            group.set_attribute(attribute, value)
        for parameter, value in BULK.items():
            group.set_parameter(parameter, value)
        access = lio.NodeACL(group, initiator, "create")
        access.chap_userid = link.secrets["username"]
        access.chap_password = link.secrets["password"]
        access.chap_mutual_userid = link.secrets["username_in"]
        access.chap_mutual_password = link.secrets["password_in"]
        lio.MappedLUN(access, link.lun, lio.LUN(group, link.lun, store))
        lio.NetworkPortal(group, link.portal.rpartition(":")[0], link.port, "create")
        group.enable = True


def fence(link: Link) -> None:
    """Disable the target. On return the session has ended, and none of its writes can arrive."""
    if is_exported(link):
        kernel_files.write(f"{_portal_group(link)}/enable", "0")


def withdraw(name: str, link: Link | None) -> None:
    """Remove the target and the mapping that `export` has created."""
    if link:
        _remove_target(name, link)
    if name in device_mapper.devices():
        device_mapper.remove([name])


def _remove_target(name: str, link: Link) -> None:
    if kernel_files.exists(f"{CONFIGFS}/iscsi/{link.target}"):
        with _rtslib() as lio:
            lio.Target(lio.FabricModule("iscsi"), link.target, "lookup").delete()
    if any(
        kernel_files.exists(f"{CONFIGFS}/core/{h}/{name}")
        for h in kernel_files.entries(f"{CONFIGFS}/core")
    ):
        with _rtslib() as lio:
            lio.BlockStorageObject(name).delete()


def _portal_group(link: Link) -> str:
    return f"{CONFIGFS}/iscsi/{link.target}/tpgt_1"


@contextmanager
def _rtslib() -> Iterator[Any]:
    check_installed()
    lio: Any = importlib.import_module("rtslib_fb")
    # rtslib fails without this folder, which only targetcli's package makes.
    os.makedirs(kernel_files.path(DATABASE), 0o700, exist_ok=True)
    try:
        yield lio
    except lio.RTSLibError as error:
        raise Error(f"LIO: {error}") from None
