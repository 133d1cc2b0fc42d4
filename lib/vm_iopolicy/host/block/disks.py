"""Follows a guest's file or device down to the physical disks, where I/O controllers work."""

from __future__ import annotations

import os
import stat

from vm_iopolicy.host import commands, hung_storage, kernel_files
from vm_iopolicy.host.block.mounts import Mount, hung_mount, mount_of
from vm_iopolicy.util.light_typing import Literal, NamedTuple

BLOCK = "/sys/class/block"
PARITY_LEVELS = ("raid4", "raid5", "raid6")


class Disk(NamedTuple):
    name: str  # The kernel's name, such as sda or dm-3.
    number: str  # The major and minor number, such as 8:0.
    sequence: str  # The kernel's diskseq. It changes when the name or number goes to another disk.
    numa_node: int | None

    @property
    def identity(self) -> str:
        """An id that survives a rename or a reboot. Reading it can send a request to the disk."""
        hung_storage.check(self.number)
        return _identity(self.name, self.sequence)


class Storage(NamedTuple):
    """What lies beneath a path."""

    kind: Literal["block", "file", "missing"]
    # The block device, or the one that holds the file. For a partition, its whole disk.
    device: Disk | None
    is_partition: bool
    is_loop: bool
    disks: tuple[Disk, ...]  # The physical disks. They are listed even if there is an obstacle.
    obstacle: str | None  # Why weights have no effect on this storage.


def locate(path: str) -> Storage:
    if mount := hung_mount(path):
        return _without_disk(path, mount.filesystem)
    try:
        found = os.stat(path)
    except OSError as error:
        return Storage("missing", None, False, False, (), f"{path}: {error.strerror}")
    if stat.S_ISBLK(found.st_mode):
        name = name_of(found.st_rdev)
        if name is None:
            return Storage("missing", None, False, False, (), f"{path}: no such device")
        return locate_device(name)
    return _locate_file(path, found.st_dev)


def locate_device(name: str) -> Storage:
    """Like `locate`, for the kernel's name of a block device."""
    try:
        is_partition = kernel_files.exists(f"{BLOCK}/{name}/partition")
        device = describe(_resolve(f"{BLOCK}/{name}").split("/")[-2] if is_partition else name)
    except FileNotFoundError:
        return Storage("missing", None, False, False, (), f"{name}: no such device")
    disks, obstacle = _beneath(device)
    return Storage("block", device, is_partition, device.name.startswith("loop"), disks, obstacle)


def is_encrypted_or_thin(name: str) -> bool:
    """Return whether this device, or one beneath it, is dm-crypt or the data of a thin pool."""
    if name.startswith("loop"):
        image = loop_image(name)
        device = locate(image).device if image else None
        return bool(device and is_encrypted_or_thin(device.name))
    if not name.startswith(("dm-", "md")):
        return False
    if attribute(name, "dm/uuid").startswith("CRYPT-") or attribute(name, "dm/name").endswith(
        "_tdata"
    ):
        return True
    return any(map(is_encrypted_or_thin, kernel_files.entries(f"{BLOCK}/{name}/slaves")))


def describe(name: str) -> Disk:
    """Return the whole block device with this name. Raise FileNotFoundError if it has gone."""
    number = kernel_files.read(f"{BLOCK}/{name}/dev")
    sequence = attribute(name, "diskseq")
    return Disk(name, number, sequence, _numa_node(name))


def cached_identity(disk: Disk) -> str:
    """Like `Disk.identity`, but without virtio's serial number, which only the device can tell."""
    return _identity(disk.name, disk.sequence, skip="serial")


def physical() -> list[Disk]:
    """Return every disk of this host on which an I/O controller can work."""
    found: list[Disk] = []
    for name in kernel_files.entries(BLOCK):
        if not _has_controller_queue(name):
            continue
        # Requests from a multipath device bypass the queues of its paths.
        if any(map(_has_controller_queue, kernel_files.entries(f"{BLOCK}/{name}/holders"))):
            continue
        found += locate_device(name).disks
    return found


def is_file(path: str) -> bool:
    """Like os.path.isfile, but return False instead of waiting for a server that has hung."""
    return not hung_mount(path) and os.path.isfile(path)


def loop_image(name: str) -> str | None:
    """Return the file behind a loop device as the kernel prints it, or None for other devices."""
    return attribute(name, "loop/backing_file") or None


def is_direct_loop(name: str | None) -> bool:
    return name is not None and attribute(name, "loop/dio") == "1"


def btrfs_members(mount: Mount) -> list[str]:
    """Return the names of a btrfs's devices. Any other filesystem has none."""
    folder = _btrfs_folder(mount) if mount.filesystem == "btrfs" else None
    return kernel_files.entries(f"{folder}/devices") if folder else []


def _locate_file(path: str, device_number: int) -> Storage:
    mount = mount_of(path)
    if mount and mount.filesystem == "btrfs":
        return _locate_btrfs(path, mount)
    name = name_of(device_number)
    filesystem = mount.filesystem if mount else "a filesystem without a disk"
    # A FUSE daemon does the I/O itself, even where it has a block device.
    if name is None or filesystem == "fuseblk":
        return _without_disk(path, filesystem)
    return locate_device(name)._replace(kind="file")


def _without_disk(path: str, filesystem: str) -> Storage:
    obstacle = f"{path} is on {filesystem}, whose I/O reaches no local disk as the guest's own"
    return Storage("file", None, False, False, (), obstacle)


def _locate_btrfs(path: str, mount: Mount) -> Storage:
    """btrfs gives its files a device number that belongs to no block device."""
    if not (folder := _btrfs_folder(mount)):
        return Storage("file", None, False, False, (), f"{path} is on a btrfs with unknown devices")
    disks, obstacle = _merge(kernel_files.entries(f"{folder}/devices"))
    for level in kernel_files.entries(f"{folder}/allocation/data"):
        obstacle = _parity_obstacle(f"the btrfs at {mount.point}", level) or obstacle
    name = os.path.basename(_resolve(mount.source))
    return locate_device(name)._replace(kind="file", disks=disks, obstacle=obstacle)


def _btrfs_folder(mount: Mount) -> str | None:
    name = os.path.basename(_resolve(mount.source))
    folders = (f"/sys/fs/btrfs/{uuid}" for uuid in kernel_files.entries("/sys/fs/btrfs"))
    return next((each for each in folders if name in kernel_files.entries(f"{each}/devices")), None)


def _beneath(device: Disk) -> tuple[tuple[Disk, ...], str | None]:
    name = device.name
    if name.startswith("loop"):
        return _beneath_loop(name)
    if name.startswith("zd"):
        return (), f"{name} is a ZFS volume, and ZFS does its I/O from its own threads"
    if _has_controller_queue(name):
        return (device,), None
    if members := kernel_files.entries(f"{BLOCK}/{name}/slaves"):
        disks, obstacle = _merge(members)
        return disks, _raid_obstacle(device, members) or obstacle
    if name.startswith("nvme"):
        return (), (
            f"{name} uses native NVMe multipath, which has no queue to control; "
            "boot with nvme_core.multipath=N, and use multipath-tools if it has several paths"
        )
    return (), f"{name} has no request queue to control"


def _beneath_loop(name: str) -> tuple[tuple[Disk, ...], str | None]:
    backing = loop_image(name)
    if not backing:
        return (), f"{name} has no backing file"
    storage = locate(os.path.dirname(backing) if backing.endswith(" (deleted)") else backing)
    return storage.disks, storage.obstacle


def _merge(names: list[str]) -> tuple[tuple[Disk, ...], str | None]:
    members = [locate_device(name) for name in names]
    disks = {disk.name: disk for member in members for disk in member.disks}
    obstacle = next((member.obstacle for member in members if member.obstacle), None)
    return tuple(disks[name] for name in sorted(disks)), obstacle


def _raid_obstacle(device: Disk, members: list[str]) -> str | None:
    if not any("_rimage_" in attribute(member, "dm/name") for member in members):
        return _parity_obstacle(device.name, attribute(device.name, "md/level"))
    # sysfs does not show the level of an LVM RAID volume.
    volume = attribute(device.name, "dm/name")
    try:
        table = commands.run("dmsetup", "table", "--", volume, timeout=10, package="dmsetup")
    except commands.CommandFailed as error:
        return f"the RAID level of {volume} is unknown: {error.message}"
    level = table.partition(" raid ")[2].split(" ")[0]
    return _parity_obstacle(volume, level.partition("_")[0])


def _parity_obstacle(what: str, level: str) -> str | None:
    if level not in PARITY_LEVELS:
        return None
    return f"{what} is {level.upper()}, which does its I/O from its own threads"


def _has_controller_queue(name: str) -> bool:
    """Controllers run only on blk-mq queues. Hidden NVMe paths have one, but no device number."""
    return (
        kernel_files.exists(f"{BLOCK}/{name}/mq")
        and not name.startswith("loop")
        and attribute(name, "hidden") != "1"
    )


def _identity(name: str, sequence: str, skip: str = "") -> str:
    for source in ("dm/uuid", "md/uuid", "wwid", "device/wwid", "serial", "device/serial"):
        if source != skip and (value := "_".join(attribute(name, source).split())):
            return f"{os.path.basename(source)}:{value}"
    if kernel_files.exists(f"{BLOCK}/{name}/device"):
        slot = _resolve(f"{BLOCK}/{name}/device").removeprefix("/sys/devices/")
        # virtio numbers follow the order of probing; the bus address above them does not.
        return f"slot:{slot.partition('/virtio')[0]}:{attribute(name, 'size')}"
    # Another disk may have this name after a reboot, so the identity lasts only for this boot.
    return f"boot:{kernel_files.boot_id()}:{name}:{sequence}"


def _numa_node(name: str) -> int | None:
    if members := kernel_files.entries(f"{BLOCK}/{name}/slaves"):
        nodes = set(map(_numa_node, members))
        return nodes.pop() if len(nodes) == 1 else None
    folder = _resolve(f"{BLOCK}/{name}")
    while folder.startswith("/sys/devices/"):
        node = kernel_files.read_optional(f"{folder}/numa_node")
        if node and node.isdigit():
            return int(node)
        folder = os.path.dirname(folder)
    return None


def name_of(number: int) -> str | None:
    link = f"/sys/dev/block/{os.major(number)}:{os.minor(number)}"
    return os.path.basename(_resolve(link)) if kernel_files.exists(link) else None


def attribute(name: str, file: str) -> str:
    return kernel_files.read_optional(f"{BLOCK}/{name}/{file}") or ""


def _resolve(name: str) -> str:
    return os.path.realpath(kernel_files.path(name)).removeprefix(kernel_files.ROOT)
