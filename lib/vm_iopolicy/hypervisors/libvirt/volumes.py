"""Finds the file, device or server of a volume in a libvirt storage pool.

A hook must not call libvirt, so this reads the running pool's state file and the kernel's devices.
"""

from __future__ import annotations

import os
from xml.etree.ElementTree import Element

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import mounts
from vm_iopolicy.hypervisors.libvirt.xml import tree
from vm_iopolicy.hypervisors.libvirt.xml.definition import pci_address
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, text

SESSIONS = "/sys/class/iscsi_session"
SCSI_HOSTS = "/sys/class/scsi_host"
FC_HOSTS = "/sys/class/fc_host"


def path_of(source: Element | None) -> str | None:
    """`source` is a disk's <source>. Return None if this kernel does not see the volume."""
    names = {} if source is None else source.attrib
    pool, volume = _running_pool(names.get("pool")), names.get("volume")
    # In direct mode QEMU logs in to the iSCSI target by itself.
    if pool is None or not volume or names.get("mode") == "direct":
        return None
    kind = pool.get("type")
    if kind == "iscsi":
        path = _scsi_disk(_iscsi_host(attribute(child(pool, "source"), "device", "path")), volume)
    elif kind == "scsi":
        path = _scsi_disk(_adapter_host(child(pool, "source", "adapter")), volume)
    elif kind == "mpath":
        path = kernel_files.path(f"/dev/{volume}")
    else:
        folder = text(child(pool, "target", "path"))
        path = os.path.join(folder, volume) if folder else None
    return path if path and (mounts.hung_mount(path) or os.path.exists(path)) else None


def uri_of(source: Element) -> str | None:
    """Return the server or pool of a volume that QEMU reaches over the network by itself."""
    pool = _running_pool(source.get("pool"))
    if pool is None or (pool_source := child(pool, "source")) is None:
        return None
    return server_of(pool.get("type", "").removesuffix("-direct"), pool_source)


def server_of(protocol: str, source: Element) -> str | None:
    """Return the datastore's id for the <source> of a network disk or of a pool."""
    from vm_iopolicy.util import datastore_uris

    name = source.get("name") or text(child(source, "name"))
    host, socket = (attribute(source, "host", key) for key in ("name", "socket"))
    return datastore_uris.of_parts(protocol, host, name, socket)


def _running_pool(name: str | None) -> Element | None:
    state = kernel_files.read_optional(f"/run/libvirt/storage/{name}.xml")
    return next(tree.parse(state, f"pool {name}").iter("pool"), None) if state else None


def _scsi_disk(host: str | None, volume: str) -> str | None:
    """`host` is a name such as host3, and `volume` is unit:BUS:TARGET:LUN."""
    if not host:
        return None
    address = f"{host.removeprefix('host')}:{volume.removeprefix('unit:')}"
    names = kernel_files.entries(f"/sys/bus/scsi/devices/{address}/block")
    return kernel_files.path(f"/dev/{names[0]}") if names else None


def _iscsi_host(target: str | None) -> str | None:
    """Return the SCSI host of the target's oldest session, which is the one that libvirt uses."""
    for session in sorted(kernel_files.entries(SESSIONS), key=lambda name: (len(name), name)):
        if target and kernel_files.read_optional(f"{SESSIONS}/{session}/targetname") == target:
            return _real_path(f"{SESSIONS}/{session}/device").split("/")[-2]
    return None


def _adapter_host(adapter: Element | None) -> str | None:
    """An adapter is named by its number, by its Fibre Channel port or by its PCI address."""
    if adapter is None:
        return None
    if name := adapter.get("name"):
        return name.removeprefix("scsi_").removeprefix("fc_")
    if port := adapter.get("wwpn"):
        wanted = "0x" + port.lower().removeprefix("0x")
        return next(iter(_hosts_with(FC_HOSTS, "port_name", wanted)), None)
    parent, address = child(adapter, "parentaddr"), child(adapter, "parentaddr", "address")
    if parent is None or address is None:
        return None
    hosts = _hosts_with(SCSI_HOSTS, "unique_id", parent.get("unique_id", ""))
    slot = f"/{pci_address(address)}/"
    return next((host for host in hosts if slot in _real_path(f"{SCSI_HOSTS}/{host}")), None)


def _hosts_with(folder: str, name: str, value: str) -> list[str]:
    hosts = kernel_files.entries(folder)
    return [
        host for host in hosts if kernel_files.read_optional(f"{folder}/{host}/{name}") == value
    ]


def _real_path(name: str) -> str:
    return os.path.realpath(kernel_files.path(name))
