"""Finds the datastores beneath a path or URI. A datastore is whatever guests compete for.

Nothing here sends a request to a disk, and a network filesystem that does not answer is recognised
from the mount table alone.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disks, mounts, remote_devices
from vm_iopolicy.host.block.disks import BLOCK, Disk, attribute
from vm_iopolicy.host.block.mounts import Mount
from vm_iopolicy.util import datastore_uris
from vm_iopolicy.util.light_typing import NamedTuple

# The kinds of local datastore. Network storage has the scheme of its URI as its kind, such as nfs
# or rbd, and any other filesystem without a disk has its type.
DISK, MD, CRYPT, VDO, THIN_POOL, ZPOOL = "disk", "md", "dm-crypt", "vdo", "thin-pool", "zpool"
# The first release of each kernel series that charges dm-crypt's writes to the guest.
CRYPT_CHARGES_WRITES = {(6, 1): 170, (6, 12): 85}


class Datastore(NamedTuple):
    """Compare datastores by `id`. The other fields describe what was found beneath one path."""

    id: str  # It survives a reboot, and for network storage it is the same on every host.
    name: str  # For people: sda, md0, tank, nfs://filer or rbd:vms.
    kind: str
    # The kernel's counters for these devices and NFS servers show the datastore's latency. Both are
    # empty if the kernel has none, as for QEMU's own network clients.
    devices: tuple[Disk, ...] = ()
    nfs_servers: tuple[str, ...] = ()
    disks: tuple[Disk, ...] = ()  # The physical disks, on which iocost would run.
    obstacle: str | None = None  # Why iocost cannot share it.
    caveat: str | None = None  # Why iocost shares it only in part.
    aliases: tuple[str, ...] = ()  # The ids that its server's other names and addresses would give.
    # Whether one kernel thread writes for all guests. iocost cannot weigh those writes.
    has_one_writer: bool = False


class Location(NamedTuple):
    """Where the I/O to a path or URI goes. It has no datastores if the path does not exist."""

    datastores: tuple[Datastore, ...] = ()
    # The block device on which io.max can cap this I/O. If None, only QEMU's throttle can.
    device: Disk | None = None
    # Whether the path is that device, such as an LV, and not a partition of it or a file on it.
    is_whole_device: bool = False


def locate(source: str) -> Location:
    """`source` is the path of a file, folder or block device, or a URI."""
    if datastore_uris.is_uri(source):
        return Location(_of_uri(source))
    storage = disks.locate(source)
    if storage.kind == "block" and storage.device:
        is_whole = not storage.is_partition
        return Location(of_device(storage.device.name, not is_whole), storage.device, is_whole)
    mount = mounts.mount_of(source) if storage.kind == "file" else None
    if not mount or storage.device:
        members = disks.btrfs_members(mount) if mount else []
        if len(members) > 1:
            return Location((_of_btrfs(members, storage),))
        found = of_device(storage.device.name) if storage.device else ()
        return Location(found, storage.device)
    return Location((_of_filesystem(mount),))


def merged(found: Iterable[Datastore]) -> tuple[Datastore, ...]:
    """Return one datastore for each id, with everything that was found for that id."""
    by_id: dict[str, Datastore] = {}
    for each in found:
        first = by_id.get(each.id, each)
        by_id[each.id] = first._replace(
            devices=tuple(dict.fromkeys(first.devices + each.devices)),
            nfs_servers=tuple(dict.fromkeys(first.nfs_servers + each.nfs_servers)),
            disks=tuple(dict.fromkeys(first.disks + each.disks)),
            obstacle=first.obstacle or each.obstacle,
            caveat=first.caveat or each.caveat,
            aliases=tuple(dict.fromkeys(first.aliases + each.aliases)),
            has_one_writer=first.has_one_writer or each.has_one_writer,
        )
    return tuple(by_id.values())


def nfs_server(mount: Mount) -> str | None:
    """Return the id of an NFS mount's server. Its address is used, since it may have many names."""
    if mount.filesystem not in ("nfs", "nfs4"):
        return None
    host = mount.option("addr") or datastore_uris.host_of(mount.source)
    return datastore_uris.of_server("nfs", host)


def _of_uri(uri: str) -> tuple[Datastore, ...]:
    if not (found := datastore_uris.id_of(uri)):
        return ()
    for mount in mounts.table() if found.startswith("nfs:") else ():
        if (server := nfs_server(mount)) and found in (server, _named_server("nfs", mount)):
            return (_of_filesystem(mount),)
    obstacle = f"QEMU reaches {found} over the network, and not through a disk of this host"
    return (Datastore(found, found, datastore_uris.scheme_of(found), obstacle=obstacle),)


def _of_filesystem(mount: Mount) -> Datastore:
    """Return the datastore of a filesystem whose I/O reaches no block device as the guest's own."""
    if mount.filesystem == "zfs":
        return _zpool(mount.source)
    kind = datastore_uris.scheme_of(mount.filesystem.removeprefix("fuse."))
    obstacle = f"{mount.point} is {mount.filesystem}, whose I/O reaches no local disk as a guest's"
    if server := nfs_server(mount):
        names = sorted({_named_server(kind, m) for m in mounts.table() if nfs_server(m) == server})
        return Datastore(server, names[0], kind, (), (server,), (), obstacle, aliases=tuple(names))
    if kind in ("cifs", "smb3"):
        name = _named_server("cifs", mount)
        found = datastore_uris.of_server("cifs", mount.option("addr") or name.partition("//")[2])
        return Datastore(found, name, "cifs", obstacle=obstacle, aliases=(name,))
    if kind == "gluster":
        found = f"gluster:{mount.source.rpartition(':')[2].strip('/').partition('/')[0]}"
    elif kind in ("ceph", "ceph-fuse"):
        # The source is either MONITORS:/PATH or USER@FSID.FILESYSTEM=/PATH.
        in_source = mount.source.partition("=")[0].partition(".")[2] if "=" in mount.source else ""
        kind, found = "cephfs", f"cephfs:{mount.option('mds_namespace') or in_source or 'cephfs'}"
    elif kind == "sshfs":
        kind, found = "ssh", _named_server("ssh", mount)
    else:
        # The source of an unknown filesystem could hold a password.
        found = f"{kind}:{mount.point}"
    return Datastore(found, found, kind, obstacle=obstacle)


def _named_server(scheme: str, mount: Mount) -> str:
    address = mount.source.removeprefix("//")
    host = datastore_uris.host_of(address.rpartition("@")[2] if scheme == "ssh" else address)
    return datastore_uris.of_server(scheme, host)


def _of_btrfs(members: list[str], storage: disks.Storage) -> Datastore:
    """A btrfs on several devices spreads every file over them, as an md array does."""
    devices = tuple(filter(None, (disks.locate_device(name).device for name in members)))
    found = f"btrfs:{min(map(disks.cached_identity, devices), default=members[0])}"
    return Datastore(
        found, "+".join(members), "btrfs", devices, (), storage.disks, storage.obstacle
    )


def of_device(name: str, is_shared: bool = True) -> tuple[Datastore, ...]:
    """`is_shared` says that the device holds volumes or files, and is not one guest's disk."""
    storage = disks.locate_device(name)
    if not (device := storage.device):
        return ()
    name = device.name
    if storage.is_loop:
        image = disks.loop_image(name) or ""
        path = os.path.dirname(image) if image.endswith(" (deleted)") else image
        return locate(path).datastores if path else ()
    if name.startswith("zd"):
        return (_zpool(_zvol_name(name)),)
    identity, title = disks.cached_identity(device), attribute(name, "dm/name") or name
    own = Datastore(
        f"{DISK}:{identity}", title, DISK, (device,), (), storage.disks, storage.obstacle
    )
    members = kernel_files.entries(f"{BLOCK}/{name}/slaves")
    if servers := remote_devices.servers(name):
        first, scheme = servers[0], datastore_uris.scheme_of(servers[0])
        return (own._replace(id=first, name=first, kind=scheme, aliases=tuple(servers)),)
    if not members or storage.disks == (device,):
        return (own._replace(name=name),)
    beneath = merged(found for member in members for found in of_device(member))
    kind, obstacle, caveat = _layer(name, members, is_shared)
    obstacle = (
        storage.obstacle or obstacle or next(filter(None, (d.obstacle for d in beneath)), None)
    )
    caveat = caveat or next(filter(None, (each.caveat for each in beneath)), None)
    has_one_writer = kind in (CRYPT, THIN_POOL) or any(each.has_one_writer for each in beneath)
    # A layer on an array or a server competes with everything else on that array or server.
    if kind == MD or (kind and all(each.kind == DISK for each in beneath)):
        beneath = (own._replace(id=f"{kind}:{identity}", kind=kind),)
    return tuple(
        each._replace(obstacle=obstacle, caveat=caveat, has_one_writer=has_one_writer)
        for each in beneath
    )


def _layer(
    name: str, members: list[str], is_shared: bool
) -> tuple[str | None, str | None, str | None]:
    """Return a stacked device's kind of datastore, its obstacle and its caveat. An LV has none."""
    title, uuid = attribute(name, "dm/name") or name, attribute(name, "dm/uuid")
    member_names = [attribute(member, "dm/name") for member in members]
    waits = "and iocost makes that thread wait for the guest with the lowest weight"
    level = attribute(name, "md/level")
    if level or any("_rimage_" in member for member in member_names):
        # Guests that each have an array of LVs compete for the disks beneath those LVs.
        if not is_shared and all(attribute(m, "dm/uuid").startswith("LVM-") for m in members):
            return None, None, None
        has_bitmap = attribute(name, "md/bitmap/location") not in ("", "none")
        if has_bitmap and level in ("raid1", "raid10"):
            return MD, None, f"{name} has a bitmap, so one thread may do all its writes, {waits}"
        return MD, None, None
    if uuid.endswith("-vpool") or uuid.startswith("VDO-"):
        return VDO, f"{title} is a VDO device, which does its I/O from its own threads", None
    if any(member.endswith("_tdata") for member in member_names):
        return THIN_POOL, None, f"one thread writes all new blocks of {title}, {waits}"
    if not uuid.startswith("CRYPT-") or uuid.startswith(("CRYPT-INTEGRITY", "CRYPT-SUBDEV")):
        return None, None, None
    series, patch = kernel_files.release()
    caveat = f"one thread does all writes to {title}, {waits}" if is_shared else None
    if series <= max(CRYPT_CHARGES_WRITES) and patch < CRYPT_CHARGES_WRITES.get(series, patch + 1):
        caveat = f"this kernel does not charge writes through {title} to the guest"
    return (CRYPT if is_shared else None), None, caveat


def _zpool(dataset: str) -> Datastore:
    """A pool has no `devices`, because its volumes' counters miss all I/O to its files."""
    pool = dataset.partition("/")[0]
    obstacle = f"{pool} is a ZFS pool, and ZFS does its I/O from its own threads"
    return Datastore(f"{ZPOOL}:{pool}", pool, ZPOOL, obstacle=obstacle)


def _zvol_name(name: str) -> str:
    """Return POOL/VOLUME, which only udev's links show. Without one, return the device's name."""
    record = kernel_files.read_optional(f"/run/udev/data/b{attribute(name, 'dev')}") or ""
    links = (line for line in record.split("\n") if line.startswith("S:zvol/"))
    return next(links, name).removeprefix("S:zvol/")
