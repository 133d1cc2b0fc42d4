"""Reads a running guest's devices from xenstore and the kernel.

It reads only the xenstore nodes that dom0 writes, because a guest can write anything to its own.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disks, mounts
from vm_iopolicy.host.net import open_vswitch
from vm_iopolicy.hypervisors.xen import guest_devices
from vm_iopolicy.hypervisors.xen.dom0 import io_threads
from vm_iopolicy.hypervisors.xen.dom0.identity import Identity
from vm_iopolicy.hypervisors.xen.dom0.xenstore import Store
from vm_iopolicy.hypervisors.xen.guest_devices import (
    ELSEWHERE,
    LOOP,
    PHY,
    TAP,
    GuestDevices,
    XenDisk,
    XenNic,
)

# The values of a backend's `state` node.
WAITING = ("1", "2")
CONNECTED, CLOSING, CLOSED = "4", "5", "6"
FAILED = ("error", "busy")  # Values of its `hotplug-status` node.
DOM0 = "/local/domain/0/"


def observe(store: Store, who: Identity, leaving: str = "") -> GuestDevices:
    """Return the guest's devices, except the one at the node `leaving`, which is being removed."""
    domid = who.domid
    present = [node for node in nodes(store, domid) if node != leaving and _is_present(store, node)]
    found = [_disk(store, node) for node in present if _kind(node) != "vif"]
    nics = [_nic(store, domid, node) for node in present if _kind(node) == "vif"]
    if any(_kind(node) == "vbd" and store.read(f"{node}/state") not in WAITING for node in present):
        found = _with_threads(domid, found, rescan=False)
    qemu = io_threads.qemu_of(domid, store.read(f"/local/domain/{domid}/image/device-model-pid"))
    is_hvm = store.read(f"/libxl/{domid}/type") == "hvm"
    guest = GuestDevices(
        who.name, is_hvm, found, nics, domid, who.claim, qemu, has_fixed_backends=True
    )
    if guest.awaits_threads():
        # The quick search skips the pids that it has seen before, so it can miss a new thread.
        found = _with_threads(domid, found, rescan=True)
    # A disk whose hotplug script failed is left out, unless blkback has connected it or has threads
    # for it. The guest can then use the disk, so it needs its limits.
    failed = {node.rpartition("/")[2] for node in present if _has_failed(store, node)}
    kept = [d for d in found if d.devid not in failed or d.connected or d.threads]
    return guest._replace(disks=kept)


def has_online_device(store: Store, domid: int) -> bool:
    """Return whether any of the domain's backends has `online` set to 1.

    When xl destroys a domain, it sets them all to 0 before it runs the first hotplug script. A
    script can therefore tell the end of a domain from the removal of one device.
    """
    return any(store.read(f"{node}/online") == "1" for node in nodes(store, domid))


def has_connected_device(store: Store, domid: int) -> bool:
    return any(store.read(f"{node}/state") == CONNECTED for node in nodes(store, domid))


def is_starting(store: Store, domid: int) -> bool:
    """Return whether a script has yet to give blkback one of the domain's disks."""
    return any(
        store.read(f"{node}/state") in WAITING and not store.read(f"{node}/physical-device")
        for node in nodes(store, domid)
        if node.startswith("backend/vbd/") and not _has_failed(store, node)
    )


def nodes(store: Store, domid: int) -> Iterator[str]:
    """Yield the backend node of each device. A node in a driver domain has an absolute path."""
    for kind in ("vbd", "qdisk", "vbd3", "vif"):
        folder = f"backend/{kind}/{domid}"
        yield from (f"{folder}/{devid}" for devid in sorted(store.entries(folder), key=_number))
    for kind in ("vbd", "vif"):
        folder = f"/libxl/{domid}/device/{kind}"
        for devid in store.entries(folder):
            node = store.read(f"{folder}/{devid}/backend") or DOM0
            if not node.startswith(DOM0):
                yield node


def _number(devid: str) -> tuple[int, str]:
    return len(devid), devid


def _kind(node: str) -> str:
    return node.split("/")[-3]


def _is_present(store: Store, node: str) -> bool:
    """A guest can refuse to close an unplugged disk, which then still needs its limits."""
    state = store.read(f"{node}/state")
    if state is None or (state == CLOSED and store.read(f"{node}/online") != "1"):
        return False
    in_use = state == CONNECTED or (state == CLOSING and store.read(f"{node}/physical-device"))
    return bool(in_use) or not _has_failed(store, node)


def _has_failed(store: Store, node: str) -> bool:
    return store.read(f"{node}/hotplug-status") in FAILED


def _disk(store: Store, node: str) -> XenDisk:
    def read(key: str) -> str:
        return store.read(f"{node}/{key}") or ""

    target, image_format, device, script = (
        read("params"),
        "raw",
        None,
        guest_devices.third_party_script(read("script")),
    )
    if node.startswith("/") or _kind(node) == "vbd3":
        backing = ELSEWHERE
    elif _kind(node) == "qdisk":
        # QEMU serves this disk, which a policy calls `backing: tap`. `params` is FORMAT:PATH.
        image_format, _, target = target.partition(":")
        backing, image_format = TAP, "raw" if image_format == "aio" else image_format or "empty"
    elif device := _device(read("physical-device")) or (
        None if script else _block_device_name(target)
    ):
        backing = LOOP if device.startswith("loop") else PHY
    else:
        backing = PHY if script else guest_devices.blkback_backing(target)
    return XenDisk(
        read("dev"),
        target,
        backing,
        image_format,
        removable=read("device-type") == "cdrom",
        writable=read("mode") != "r",
        direct=read("direct-io-safe") == "1",
        discard=read("discard-enable") != "0",
        script=script,
        devid=node.rpartition("/")[2],
        device=device,
        connected=read("state") == CONNECTED,
    )


def _device(number: str) -> str | None:
    try:
        major, minor = (int(part, 16) for part in number.split(":"))
    except ValueError:
        return None
    return disks.name_of(os.makedev(major, minor))


def _block_device_name(target: str) -> str | None:
    """Return the target's kernel name if it is a block device, which blkback then uses directly."""
    if mounts.hung_mount(target):
        return None
    try:
        found = os.stat(target)
    except OSError:
        return None
    return disks.name_of(found.st_rdev) if stat.S_ISBLK(found.st_mode) else None


def _with_threads(domid: int, found: list[XenDisk], rescan: bool) -> list[XenDisk]:
    """Return the disks with their threads.

    Thread names are truncated. If two disks get the same name, the first disk gets all the threads.
    """
    rings = io_threads.rings(rescan)
    given = set()
    result = []
    for disk in found:
        prefix = io_threads.prefix_of(domid, disk.name)
        if disk.backing not in (PHY, LOOP):
            result.append(disk)
        elif prefix in given:
            result.append(disk._replace(connected=False, ambiguous_threads=True))
        else:
            given.add(prefix)
            result.append(disk._replace(threads=tuple(rings.get(prefix, ()))))
    return result


def _nic(store: Store, domid: int, node: str) -> XenNic:
    devid = node.rpartition("/")[2]
    bridge = store.read(f"{node}/bridge")
    names = guest_devices.nic_names(devid, store.read(f"{node}/mac"), bridge)
    if node.startswith("/"):
        return XenNic(names, remote=True)
    # Find the interface through sysfs, because one of the host's own may have the same name.
    devices = kernel_files.entries(f"/sys/bus/xen-backend/devices/vif-{domid}-{devid}/net")
    name = store.read(f"{node}/vifname") or f"vif{domid}.{devid}"
    switches = bridge and kernel_files.exists("/sys/class/net/ovs-system")
    joins_switch = switches and not kernel_files.exists(f"/sys/class/net/{bridge}/bridge")
    # The vif script may be about to rename it, or to give it to a switch that clears its settings.
    unfinished = devices != [name] or (joins_switch and not open_vswitch.has_port(name))
    if unfinished and store.read(f"{node}/hotplug-status") != "connected":
        return XenNic(names, devid=devid)
    if devices and kernel_files.exists(f"/sys/class/net/{name}-emu/tun_flags"):
        devices.append(f"{name}-emu")
    return XenNic(names, tuple(devices), own_rate=bool(store.read(f"{node}/rate")), devid=devid)
