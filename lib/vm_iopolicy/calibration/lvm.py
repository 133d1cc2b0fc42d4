"""Lists LVM's volumes, and creates and removes the logical volumes used as scratch space."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from typing import NamedTuple

from vm_iopolicy.host import commands
from vm_iopolicy.host.block import lvm_report
from vm_iopolicy.util.errors import NeedsAdministrator

TAG = "vm-iopolicy-scratch"


class PhysicalVolume(NamedTuple):
    path: str
    group: str
    free: int
    extent: int
    writable: bool


class LogicalVolume(NamedTuple):
    group: str
    name: str
    active: bool
    is_our_scratch: bool


def physical_volumes() -> list[PhysicalVolume]:
    return [
        PhysicalVolume(
            path=row["pv_name"],
            group=row["vg_name"],
            free=int(row["pv_free"]),
            extent=int(row["vg_extent_size"]),
            # Allocatable, in a group that is writable, not exported, complete and not shared.
            writable=row["pv_attr"][0] == "a" and _letters(row["vg_attr"], 0, 2, 3, 5) == "w---",
        )
        for row in _report("pv", "pv_name,vg_name,pv_free,vg_extent_size,pv_attr,vg_attr")
        if row["vg_name"]
    ]


def logical_volumes() -> list[LogicalVolume]:
    return [
        LogicalVolume(
            group=row["vg_name"],
            name=row["lv_name"],
            active=row["lv_attr"][4] == "a",
            # On shared storage, another host may be calibrating right now.
            is_our_scratch=row["lv_name"].startswith(f"{TAG}-")
            and TAG in row["lv_tags"].split(",")
            and row["lv_host"] == os.uname().nodename,
        )
        for row in _report("lv", "vg_name,lv_name,lv_attr,lv_tags,lv_host")
    ]


def create_scratch(on: PhysicalVolume, size: int) -> str:
    """Create a volume that uses only the physical volume `on`, and return its path."""
    name = f"{TAG}-{os.urandom(4).hex()}"
    commands.run(
        *("lvm", "lvcreate", "--type", "linear", "--name", name, "--addtag", TAG),
        *("--extents", str(size // on.extent), "--setautoactivation", "n"),
        # udev would assemble whatever a deleted volume left in these extents.
        *("--zero", "y", "--wipesignatures", "y", "--yes"),
        *(on.group, on.path),
    )
    return f"/dev/{on.group}/{name}"


def remove_scratch() -> list[str]:
    """Remove every scratch volume that this host made. The caller holds the calibration lock."""
    names = [
        f"{volume.group}/{volume.name}" for volume in logical_volumes() if volume.is_our_scratch
    ]
    if names:
        # udev reads a volume that has been written, which takes long on a busy disk.
        with suppress(commands.CommandFailed):
            commands.run("udevadm", "settle", timeout=130)
    for name in names:
        try:
            commands.run("lvm", "lvremove", "--yes", name, timeout=600)
        except commands.CommandFailed as error:
            raise NeedsAdministrator(
                f"the scratch volume {name} could not be removed: {error.message}",
                f"run: lvremove {name}",
            ) from None
    return names


def _report(kind: str, fields: str) -> list[dict[str, str]]:
    return lvm_report.rows(kind, fields) if shutil.which("lvm") else []


def _letters(attributes: str, *positions: int) -> str:
    return "".join(attributes[position] for position in positions)
