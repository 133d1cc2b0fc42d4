"""Reads the files, devices and logical volumes beneath guests' disks."""

from __future__ import annotations

import os
from collections.abc import Iterator

from vm_iopolicy.doctor.facts import StorageFacts, ThinPool, VolumeFacts
from vm_iopolicy.doctor.failed_reads import require_root
from vm_iopolicy.host import datastores, kernel_files
from vm_iopolicy.host.block import direct_io, disks, lvm_report, mounts

FIELDS = "vg_name,vg_uuid,vg_extent_size,lv_name,lv_uuid,segtype,pool_lv,chunk_size,zero"
LVM = "LVM-"
ID_LENGTH = 64  # The group's UUID and the volume's. A layer, such as -tpool, may follow.


def backing(path: str) -> StorageFacts:
    if mounts.hung_mount(path):
        return StorageFacts("file", is_local=False)
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return StorageFacts("missing")
    found = disks.locate(path)
    is_safe = direct_io.write_obstacle(path) is None
    is_direct = direct_io.read_obstacle(path) is None
    if not found.device:
        return StorageFacts(
            found.kind, is_local=False, direct_writes_are_safe=is_safe, has_direct_io=is_direct
        )
    name = found.device.name
    is_own = found.kind == "block" and not found.is_partition
    read_ahead = (
        kernel_files.read_optional(f"{disks.BLOCK}/{name}/queue/read_ahead_kb") if is_own else None
    )
    return StorageFacts(
        found.kind,
        read_ahead=int(read_ahead) if read_ahead else None,
        volumes=tuple(dict.fromkeys(_volumes_beneath(name))),
        devices=tuple(dict.fromkeys([name] * is_own + [disk.name for disk in found.disks])),
        direct_writes_are_safe=is_safe,
        has_direct_io=is_direct,
        reaches_its_disks=not found.obstacle,
        has_one_writer=any(each.has_one_writer for each in datastores.locate(path).datastores),
    )


def volumes() -> dict[str, VolumeFacts]:
    require_root("LVM's metadata")
    # Without --readonly it would take locks, and might rewrite its hints or repair metadata.
    rows = lvm_report.rows("lv", FIELDS, "--readonly", "--binary")
    pools = {
        (row["vg_uuid"], row["lv_name"]): ThinPool(
            f"{row['vg_name']}/{row['lv_name']}", int(row["chunk_size"]), row["zero"] == "1"
        )
        for row in rows
        if row["segtype"] == "thin-pool"
    }
    return {
        (row["vg_uuid"] + row["lv_uuid"]).replace("-", ""): VolumeFacts(
            row["vg_name"], int(row["vg_extent_size"]), pools.get((row["vg_uuid"], row["pool_lv"]))
        )
        for row in rows
    }


def title(device: str) -> str:
    name = kernel_files.read_optional(f"{disks.BLOCK}/{device}/dm/name")
    return f"/dev/mapper/{name}" if name else device


def _volumes_beneath(device: str) -> Iterator[str]:
    """Yield the ids at every level, because the host's LVM cannot see a two-tier volume's top."""
    uuid = kernel_files.read_optional(f"{disks.BLOCK}/{device}/dm/uuid") or ""
    if uuid.startswith(LVM):
        yield uuid.removeprefix(LVM)[:ID_LENGTH]
    for member in kernel_files.entries(f"{disks.BLOCK}/{device}/slaves"):
        yield from _volumes_beneath(member)
