"""Builds the manifest of a Xen guest, on the source of a migration."""

from __future__ import annotations

import os
from typing import Any

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import images
from vm_iopolicy.hypervisors.migration_driver import Drive, Manifest
from vm_iopolicy.hypervisors.xen import guest_devices, tags
from vm_iopolicy.hypervisors.xen.guest_devices import ELSEWHERE, PHY, GuestDevices, XenDisk
from vm_iopolicy.hypervisors.xen.xl import toolstack
from vm_iopolicy.hypervisors.xen.xl.config import Config

HYPERVISOR = "xen"
DEFAULT_BRIDGE = "xenbr0"
SAVED = "/var/lib/xen/save"


def describe_guest(
    name: str,
    uuid: str | None,
    state: str,
    live: GuestDevices | None,
    configs: list[Config],
    links: list[str],
) -> Manifest:
    built = toolstack.configuration(live.domid) if live and live.domid else {}
    drives: dict[tuple[str, str], Drive] = {}
    for machine in [*filter(None, [live]), *map(guest_devices.of_config, configs)]:
        for disk in machine.disks:
            drives.setdefault((disk.name, disk.target), _drive(disk, machine))
    bridges = [
        nic.get("bridge", DEFAULT_BRIDGE) for nic in built.get("nics", []) if _is_bridged(nic)
    ]
    bridges += [nic.get("bridge") for config in configs for nic in config.nics]
    boot = [built.get("b_info", {}).get(key) for key in ("kernel", "ramdisk")]
    boot += [config.string(key) for config in configs for key in ("kernel", "ramdisk")]
    loaded = built.get("b_info", {}).get("bootloader") or any(
        c.string("bootloader") for c in configs
    )
    host = toolstack.info()
    return Manifest(
        HYPERVISOR,
        name,
        uuid,
        state,
        built.get("b_info", {}).get("target_memkb", 0) << 10,
        list(drives.values()),
        ["has a saved image; restore it"]
        if name in kernel_files.entries(SAVED) and not live
        else [],
        {
            "configs": {config.origin: config.text for config in configs},
            "tags": tags.of_guest(configs, uuid),
            "modes": {config.origin: os.stat(config.origin).st_mode & 0o644 for config in configs},
            "links": {link: os.path.realpath(link) for link in links},
            "type": built.get("c_info", {}).get("type"),
            "passthrough": bool(built.get("pcidevs") or built.get("usbdevs")),
            "own_cpu": bool(built.get("b_info", {}).get("cpuid")),
            "bridges": sorted({bridge for bridge in bridges if bridge}),
            "boot": [] if loaded else sorted({path for path in boot if path}),
            "host": {
                key: host.get(key, "") for key in ("xen_major", "xen_minor", "hw_caps", "virt_caps")
            },
        },
    )


def _is_bridged(nic: dict[str, Any]) -> bool:
    return not os.path.basename(nic.get("script", "")).startswith(("vif-route", "vif-nat"))


def _drive(disk: XenDisk, machine: GuestDevices) -> Drive:
    unsafe = None
    if disk.backing != PHY:
        unsafe = f"is served by {disk.backing}, not phy; set backing: phy, and restart it"
    elif machine.is_hvm and machine.domid and not disk.connected:
        unsafe = "is emulated, through dom0's page cache; install PV drivers in the guest"
    is_foreign = disk.script or disk.backing == ELSEWHERE or not disk.target.startswith("/")
    return Drive(
        disk.name,
        "" if is_foreign else disk.target,
        {"vhd": "vpc"}.get(disk.format, disk.format),
        disk.removable,
        disk.writable,
        unsafe=unsafe,
        is_live=bool(machine.domid),
        backing=[] if is_foreign else images.beneath(disk.target, disk.format),
    )
