"""Finds the server behind a block device that the kernel reaches over a network."""

from __future__ import annotations

import os

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block.disks import BLOCK, attribute
from vm_iopolicy.util import datastore_uris

# The start of the name of each iSCSI target by which a migration's destination exports its volume.
MIGRATION_TARGET = "iqn.2026-12.invalid.vm-iopolicy"


def is_migration_export(name: str) -> bool:
    session = _iscsi_session(name)
    file = f"/sys/class/iscsi_session/session{session}/targetname"
    return bool(session and (kernel_files.read_optional(file) or "").startswith(MIGRATION_TARGET))


def servers(name: str) -> list[str]:
    """Return the server's id for each path to the device, sorted. A local device has none."""
    if attribute(name, "dm/uuid").startswith("mpath-"):
        paths = kernel_files.entries(f"{BLOCK}/{name}/slaves")
        return sorted({server for path in paths for server in servers(path)})
    if name.startswith("rbd"):
        pool = kernel_files.read_optional(f"/sys/bus/rbd/devices/{name.removeprefix('rbd')}/pool")
        return [f"rbd:{pool}"] if pool else []
    if name.startswith("nbd"):
        return _nbd(name)
    if name.startswith("nvme"):
        return _nvme(name)
    return _iscsi(name) if name.startswith("sd") else []


def _iscsi(name: str) -> list[str]:
    # `address` changes when the target redirects the session, and is gone with the link.
    session = _iscsi_session(name)
    file = f"/sys/class/iscsi_connection/connection{session}:0/persistent_address"
    address = session and kernel_files.read_optional(file)
    return [datastore_uris.of_server("iscsi", address)] if address else []


def _iscsi_session(name: str) -> str | None:
    for part in os.path.realpath(kernel_files.path(f"{BLOCK}/{name}")).split("/"):
        if part.startswith("session") and (number := part.removeprefix("session")).isdigit():
            return number
    return None


def _nvme(name: str) -> list[str]:
    """`device` is the controller, or for a multipath head the subsystem with its controllers."""
    parent = f"{BLOCK}/{name}/device"
    controllers = [
        f"{parent}/{each}" for each in kernel_files.entries(parent) if each.startswith("nvme")
    ]
    found = set()
    for folder in (parent, *controllers):
        if kernel_files.read_optional(f"{folder}/transport") in ("tcp", "rdma"):
            address = (kernel_files.read_optional(f"{folder}/address") or "").partition(",")[0]
            found.add(datastore_uris.of_server("nvme", address.removeprefix("traddr=")))
    return sorted(found)


def _nbd(name: str) -> list[str]:
    """The kernel knows only a socket, so ask the client's arguments and nbd-client's table."""
    client = kernel_files.read_optional(f"/proc/{attribute(name, 'pid') or 0}/cmdline") or ""
    program, *arguments = client.split("\0")
    for argument in (attribute(name, "backend"), *(arguments if "nbd" in program else ())):
        if datastore_uris.is_uri(argument) and (found := datastore_uris.id_of(argument)):
            return [found]
    if program.endswith("nbd-client") and f"/dev/{name}" in arguments[1:]:
        if not arguments[0].startswith(("-", "/")):
            return [datastore_uris.of_server("nbd", arguments[0])]
    for line in (kernel_files.read_optional("/etc/nbdtab") or "").split("\n"):
        device, host, *_ = (*line.split(), "", "")
        if device.removeprefix("/dev/") == name and host:
            return [f"nbd:unix:{host}" if host[0] == "/" else datastore_uris.of_server("nbd", host)]
    return []
