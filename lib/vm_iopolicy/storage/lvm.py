"""Runs LVM's commands, on the host's volume groups and on the group inside a two-tier volume.

No command has a timeout. If lvm were killed between a suspend and a resume, a guest would stay
frozen.
"""

from __future__ import annotations

import os
import tempfile
from typing import NamedTuple

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.host.block import lvm_report
from vm_iopolicy.storage import device_mapper
from vm_iopolicy.storage.lvm_metadata import Layout
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.units import MIB, round_up

# The space before the first extent. It is one chunk of a thin pool, so extents stay aligned.
HEAD = 4 * MIB
# The host's own LVM lacks this system ID, so it leaves an inner group alone even if it sees one.
INNER = (
    'global/system_id_source="lvmlocal" local/system_id="vm-iopolicy" global/use_lvmpolld=0 '
    'devices/scan_lvs=1 devices/filter=["a|.*|"] devices/global_filter=["a|.*|"] '
    'devices/hints="none" devices/issue_discards=0 devices/allow_mixed_block_sizes=0 '
    "devices/md_component_detection=0 devices/multipath_component_detection=0"
)
MOVING = "backup/backup=0 backup/archive=0"


class Volume(NamedTuple):
    """A logical volume, as `lvs` reports it."""

    group: str
    name: str
    uuid: str
    size: int
    tags: list[str]
    attributes: str
    origin: str
    pool: str

    @property
    def full_name(self) -> str:
        """The name in the form VG/LV."""
        return f"{self.group}/{self.name}"

    @property
    def path(self) -> str:
        return f"/dev/{self.full_name}"

    @property
    def is_active(self) -> bool:
        return self.attributes[4] != "-"

    @property
    def is_open(self) -> bool:
        return self.attributes[5] == "o"

    @property
    def is_redundant(self) -> bool:
        return self.attributes[0] in "rRmM"

    @property
    def is_plain(self) -> bool:
        """Whether it is linear or striped, and has no snapshot. The kernel then keeps no state."""
        return self.attributes[0] == "-" and self.attributes[6:7] in ("-", "")

    @property
    def zeroes_new_blocks(self) -> bool:
        """For a thin pool, whether a new block is cleared of what a deleted volume has left."""
        return self.attributes[7] == "z"

    @property
    def paths(self) -> tuple[str, str]:
        """The two paths that the volume has on any host."""
        return self.path, f"/dev/mapper/{device_mapper.name_of(self.group, self.name)}"

    def is_named_by(self, path: str) -> bool:
        """Whether `path` leads to this volume, or would if the volume were active."""
        return os.path.realpath(path) in map(os.path.realpath, self.paths)


class VolumeGroup(NamedTuple):
    name: str
    free: int
    extent: int
    devices: list[str]

    def rounded(self, size: int) -> int:
        return round_up(size, self.extent)


class Lvm:
    """Runs LVM with the host's own configuration."""

    options: tuple[str, ...] = ()

    def argv(self, command: str, *arguments: str) -> list[str]:
        return ["lvm", command, *self.options, *arguments]

    def run(self, command: str, *arguments: str) -> str:
        return commands.run(*self.argv(command, *arguments), timeout=None, package="lvm2")

    def report(self, kind: str, fields: str, *arguments: str) -> list[dict[str, str]]:
        return lvm_report.rows(kind, fields, *self.options, *arguments, timeout=None)

    def volumes(self) -> list[Volume]:
        rows = self.report("lv", "vg_name,lv_name,lv_uuid,lv_size,lv_tags,lv_attr,origin,pool_lv")
        return [
            Volume(
                row["vg_name"],
                row["lv_name"],
                row["lv_uuid"],
                int(row["lv_size"]),
                row["lv_tags"].split(","),
                row["lv_attr"],
                row["origin"],
                row["pool_lv"],
            )
            for row in rows
        ]

    def groups(self) -> dict[str, VolumeGroup]:
        found: dict[str, VolumeGroup] = {}
        for row in self.report("pv", "vg_name,vg_free,vg_extent_size,pv_name"):
            if name := row["vg_name"]:
                group = VolumeGroup(name, int(row["vg_free"]), int(row["vg_extent_size"]), [])
                found.setdefault(name, group).devices.append(row["pv_name"])
        return found

    def create(self, group: str, name: str, *options: str) -> None:
        # udev would assemble any signature that a deleted volume has left in the extents.
        self.run(
            "lvcreate", "--yes", "--zero=y", "--wipesignatures=y", f"--name={name}", *options, group
        )

    def create_thin(self, group: str, name: str, pool: str, size: int, *options: str) -> None:
        thin = (f"--virtualsize={size}b", f"--thinpool={pool}")
        self.run("lvcreate", "--yes", f"--name={name}", *thin, *options, group)

    def scans_volumes(self) -> bool:
        setting = self.run("config", "--typeconfig=full", "devices/scan_lvs")
        return setting.strip() != "scan_lvs=0"


class InnerLvm(Lvm):
    """Runs LVM on the given devices only, so that it never scans a guest's disk."""

    def __init__(self, *devices: str, moving: bool = False) -> None:
        self.devices = devices
        config = f"{INNER} {MOVING}" if moving else INNER
        self.options = ("--devices", ",".join(devices), "--config", config)

    def label(self, device: str, uuid: str | None = None) -> None:
        """Make the device a physical volume. This destroys its content."""
        identity = ("--uuid", uuid, "--norestorefile") if uuid else ()
        self.run("pvcreate", "-ff", "--yes", f"--dataalignment={HEAD}b", *identity, device)

    def activate(self, group: str) -> None:
        # LVM's polling would complete an interrupted pvmove, whose copy nobody has compared.
        self.run("vgchange", "--activate=y", "--poll=n", "--monitor=n", group)

    def layout(self, group: str) -> Layout:
        with tempfile.TemporaryDirectory(prefix="vm-iopolicy-") as folder:
            path = os.path.join(folder, "metadata")
            self.run("vgcfgbackup", f"--file={path}", group)
            with open(path, encoding="utf-8", errors="surrogateescape") as file:
                return Layout.parse(file.read())

    def restore(self, layout: Layout) -> None:
        """Write the metadata, and wait until it is on the disks. LVM itself does not flush."""
        with tempfile.TemporaryDirectory(prefix="vm-iopolicy-") as folder:
            path = os.path.join(folder, "metadata")
            with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
                file.write(layout.text())
            self.run("vgcfgrestore", "--yes", f"--file={path}", layout.name)
        self.flush()

    def flush(self) -> None:
        for device in self.devices:
            try:
                files.flush(kernel_files.path(device))
            except OSError as error:
                raise Error(f"cannot flush the copy on {device}: {error.strerror}") from None


HOST = Lvm()


def new_uuid() -> str:
    digits = os.urandom(16).hex()
    return "-".join([digits[:6], *(digits[at : at + 4] for at in range(6, 26, 4)), digits[26:]])
