"""Creates, grows and removes two-tier volumes.

Each domain has one outer LV in the host's volume group. The outer LV holds an inner volume group,
whose LVs are the domain's disks. Everything about them is stored in LVM's own metadata, so they
keep working without this package.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from vm_iopolicy.host import kernel_files
from vm_iopolicy.storage import block_io, device_mapper, lvm, thin_pools
from vm_iopolicy.storage.lvm import HOST, Volume
from vm_iopolicy.util.errors import Error, Refused, RolledBack
from vm_iopolicy.util.units import MIB, round_size, round_up

PREFIX = "vm-"
# The longest group name, in device-mapper's form. It leaves room for the name of a volume.
LONGEST = 64
# The outer LV's tags, with the format's version. Only an owned volume is activated at boot.
TAG = "vm-iopolicy."
OWNED, MOVING, OLD = (f"{TAG}1.{state}" for state in ("owned", "moving", "old"))
# A volume that a migration is still filling has this tag, with the migration's id after it.
INCOMING = f"{TAG}incoming."
# Unused space after the last extent. Without it, a signature at the end of a guest's disk would
# also be at the end of the outer LV.
TAIL = 4 * MIB
EXTENT = 4 * MIB
THIN_CHUNK = 4 * MIB
# A request to zero cannot be interrupted, and other guests wait behind it.
ZEROED_AT_ONCE = 16 * MIB
# What LVM refuses after an underscore in a volume's name.
RESERVED = "[ctv]data|[cirt]meta|w?corig|cpool|cvol|iorig|[mr]image|mlog|pmspare|vorigin"
SCANNING = (
    "this host's LVM looks inside logical volumes, where it would find guests' own volume groups"
)
STOP_SCANNING = "set devices/scan_lvs = 0 in /etc/lvm/lvm.conf"


class VolumePlacement(NamedTuple):
    """Where and how to create a domain's outer LV, if it has none yet."""

    group: str | None = None
    extent: int | None = None
    pool: str | None = None


def group_name(domain: str) -> str:
    """Return the name of the inner group and outer LV. Characters that LVM refuses become +XX."""
    encoded = re.sub(
        rb"[^A-Za-z0-9.-]", lambda m: b"+%02x" % m[0][0], domain.encode(errors="surrogateescape")
    ).decode()
    encoded = re.sub(rf"\+5f(?!{RESERVED})", "_", encoded)
    if not domain or len(device_mapper.name_of(PREFIX + encoded, "")) > LONGEST:
        raise Refused(f"{domain!r} is too long or too short a name for a volume group")
    return PREFIX + encoded


def domain_of(outer: Volume) -> str:
    encoded = outer.name.removeprefix(PREFIX)
    encoded = encoded.rpartition(".old-")[0] if OLD in outer.tags else encoded
    data = re.sub(rb"\+([0-9a-f]{2})", lambda m: bytes.fromhex(m[1].decode()), encoded.encode())
    return data.decode(errors="surrogateescape")


def state_of(outer: Volume) -> str | None:
    """Return "owned", "moving" or "old" from the LV's tag, or None if it is not an outer LV."""
    ours = [tag for tag in outer.tags if re.fullmatch(rf"{re.escape(TAG)}\d+\.[a-z]+", tag)]
    if ours and ours[0] not in (OWNED, MOVING, OLD):
        return "from a later release"
    return ours[0].rpartition(".")[2] if ours else None


def find(domain: str, volumes: list[Volume]) -> Volume | None:
    name = group_name(domain)
    found = [volume for volume in volumes if volume.name == name and state_of(volume)]
    if len(found) > 1:
        raise Refused(
            f"{domain} has several volumes: {', '.join(volume.full_name for volume in found)}"
        )
    return found[0] if found else None


def holds(domain: str, path: str) -> bool:
    """Whether the path names one of the domain's two-tier disks, as it would on any host."""
    name = group_name(domain)
    mapped = path.removeprefix(f"/dev/mapper/{device_mapper.name_of(name, '')}")
    return path.startswith(f"/dev/{name}/") or (mapped != path and not mapped.startswith("-"))


def owned(domain: str) -> Volume:
    """Return the domain's outer LV, activated. Refuse if there is none, or if it is being moved."""
    outer = find(domain, HOST.volumes())
    if not outer:
        raise Refused(f"{domain} has no two-tier volume", "vm-iopolicy volume list shows them")
    return _usable(outer)


def old_copies(domain: str) -> list[Volume]:
    found = [
        volume for volume in HOST.volumes() if OLD in volume.tags and domain_of(volume) == domain
    ]
    if not found:
        raise Refused(f"{domain} has no old copy", "vm-iopolicy volume list shows them")
    return found


def listing() -> Iterator[dict[str, Any]]:
    """Yield the records that `volume list --json` prints."""
    for outer in filter(state_of, HOST.volumes()):
        disks, error = [], None
        try:
            disks = inner(outer).volumes() if OWNED in outer.tags else []
        except Error as failure:
            error = failure.message
        yield {
            "domain": domain_of(outer),
            "outer": outer.full_name,
            "size": outer.size,
            "pool": outer.pool or None,
            "state": state_of(outer),
            "error": error,
            "disks": [
                {"name": disk.name, "path": disk.path, "size": disk.size, "open": disk.is_open}
                for disk in disks
            ],
        }


def inner(outer: Volume) -> lvm.InnerLvm:
    return lvm.InnerLvm(outer.path)


def outer_size(used: int) -> int:
    return lvm.HEAD + used + TAIL


def retag(full_name: str, state: str, *options: str) -> None:
    """Give the outer LV this state's tag in place of any other."""
    others = (f"--deltag={tag}" for tag in (OWNED, MOVING, OLD) if tag != state)
    HOST.run("lvchange", *others, f"--addtag={state}", *options, full_name)


def snapshots(volume: Volume, present: list[Volume]) -> list[Volume]:
    """Return the volume's snapshots, which lvremove would delete with it."""
    return [
        other for other in present if (other.group, other.origin) == (volume.group, volume.name)
    ]


def check_no_snapshots(to_delete: list[Volume]) -> None:
    present = HOST.volumes()
    for volume in to_delete:
        if found := snapshots(volume, present):
            raise Refused(
                f"{volume.full_name} has the snapshot {found[0].name}", "remove that first"
            )


def check_pool(domain: str, where: VolumePlacement, size: int) -> None:
    """Refuse to write this many bytes if the thin pool lacks room. A full pool stops its guests."""
    present = HOST.volumes()
    outer = find(domain, present)
    full_name = f"{outer.group}/{outer.pool}" if outer else f"{where.group}/{where.pool}"
    if full_name in (volume.full_name for volume in present):
        _check_space(full_name, thin_pools.free(full_name), outer_size(size))


def pool_warning(domain: str) -> str | None:
    """Return a warning if the domain's disks are in a thin pool that does not zero new blocks."""
    present = HOST.volumes()
    outer = find(domain, present)
    pool = thin_pools.find(f"{outer.group}/{outer.pool}", present) if outer else None
    return thin_pools.zeroing_problem(pool) if pool else None


def is_incoming(volume: Volume) -> bool:
    return any(tag.startswith(INCOMING) for tag in volume.tags)


def create(
    domain: str,
    name: str,
    size: int,
    where: VolumePlacement,
    read_ahead: int | None,
    room: int = 0,
    zeroed: bool = True,
) -> Volume:
    """Create a disk. A new thin pool holds `room` bytes, if that is more than the disk needs.

    Without `zeroed`, the caller must overwrite the whole disk before a guest gets it.
    """
    _check_name(domain, name)
    if HOST.scans_volumes():
        raise Refused(SCANNING, STOP_SCANNING)
    volumes = HOST.volumes()
    outer = find(domain, volumes)
    is_new = outer is None
    if outer:
        _check_placement(_usable(outer), where)
        if name in inner(outer).layout(outer.name).names:
            raise Refused(f"{domain} already has a volume {name}")
        _make_room(outer, size)
    else:
        outer = _create_outer(domain, size, where, volumes, room)
    ahead = [] if read_ahead is None else [f"--readahead={read_ahead // 512 or 'none'}"]
    try:
        if is_new:
            inner(outer).label(outer.path)
            extent = f"--physicalextentsize={where.extent or EXTENT}b"
            inner(outer).run("vgcreate", "--setautoactivation=n", extent, outer.name, outer.path)
        size = round_up(size, inner(outer).groups()[outer.name].extent)
        if zeroed:
            _zero_unused(outer)
        inner(outer).create(outer.name, name, "--type=linear", f"--size={size}b", *ahead)
        inner(outer).flush()
    except BaseException as error:
        if is_new:
            _remove_outer(outer)
        if not isinstance(error, Error):
            raise
        raise RolledBack(f"{error.message}; rolled back", error.hint) from None
    return disk(outer, name)


def disk(outer: Volume, name: str) -> Volume:
    for volume in inner(outer).volumes():
        if volume.name == name:
            return volume
    raise Refused(f"{domain_of(outer)} has no volume {name}", "vm-iopolicy volume list shows them")


def grow(outer: Volume, volume: Volume, size: int) -> Volume:
    if size < volume.size:
        raise Refused(f"{volume.path} has {round_size(volume.size)}, and volumes never shrink")
    size = round_up(size, inner(outer).groups()[outer.name].extent)
    if size > volume.size:
        _make_room(outer, size - volume.size)
        _zero_unused(outer)
        inner(outer).run("lvextend", f"--size={size}b", volume.full_name)
        inner(outer).flush()
    return volume._replace(size=size)


def remove(outer: Volume, volume: Volume) -> None:
    if volume.is_open:
        raise Refused(f"{volume.path} is in use")
    discard(outer, volume)


def discard(outer: Volume, volume: Volume) -> None:
    """Delete a disk. The outer LV is deleted with its last disk."""
    # Read the metadata, because `lvs` also lists nothing when it cannot read the group.
    is_last = inner(outer).layout(outer.name).names == [volume.name]
    if is_last:
        check_no_snapshots([outer])
    inner(outer).run("lvremove", "--yes", volume.full_name)
    if is_last:
        _remove_outer(outer)


def _usable(outer: Volume) -> Volume:
    if MOVING in outer.tags:
        raise Refused(
            f"a migration of {domain_of(outer)} is unresolved",
            "vm-iopolicy status shows what to run",
        )
    if OWNED not in outer.tags:
        raise Refused(f"{outer.full_name} is {state_of(outer)}")
    if not outer.is_active:
        HOST.run("lvchange", "--activate=y", outer.full_name)
    return outer


def _check_name(domain: str, name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.+-]{0,29}", name) or name.startswith(
        ("pvmove", "snapshot")
    ):
        raise Refused(
            f"{name!r} cannot name a volume of {domain}",
            "use up to 30 letters, digits, _, . and -, and start with neither pvmove nor snapshot",
        )


def _check_placement(outer: Volume, where: VolumePlacement) -> None:
    if not (group := inner(outer).groups().get(outer.name)):
        raise Refused(
            f"{outer.full_name} holds no volume group that can be read",
            f"if making it was interrupted, run: lvremove {outer.full_name}",
        )
    has = VolumePlacement(outer.group, group.extent, outer.pool)
    for option, wanted, found in zip(("--vg", "--extent-size", "--thin"), where, has, strict=True):
        if wanted not in (None, found):
            raise Refused(
                f"all disks of {domain_of(outer)} are in {outer.full_name}, which was not "
                f"made with this {option}",
                f"leave {option} out",
            )


def _create_outer(
    domain: str, size: int, where: VolumePlacement, volumes: list[Volume], room: int
) -> Volume:
    name, groups = group_name(domain), HOST.groups()
    if not where.group:
        raise Refused(f"{domain} has no two-tier volume yet", "say where to make it, with --vg")
    if where.group not in groups:
        raise Refused(f"there is no volume group {where.group}", "vgs lists them")
    if name in groups or kernel_files.exists(f"/dev/{name}"):
        raise Refused(f"this host already has a volume group or a device called {name}")
    group = groups[where.group]
    beside = {volume.name: volume for volume in volumes if volume.group == group.name}
    if name in beside:
        raise Refused(f"{group.name}/{name} exists, and is not a two-tier volume")
    size = group.rounded(outer_size(round_up(size, where.extent or EXTENT)))
    pool_size = round_up(max(size, outer_size(room)), THIN_CHUNK)
    if where.pool not in beside:
        _check_space(group.name, group.free, pool_size if where.pool else size)
    if not where.pool:
        HOST.create(group.name, name, f"--addtag={OWNED}", f"--size={size}b")
    else:
        if where.pool not in beside:
            pool = (f"--chunksize={THIN_CHUNK}b", f"--size={pool_size}b")
            HOST.run("lvcreate", "--type=thin-pool", *pool, f"--name={where.pool}", group.name)
        HOST.create_thin(group.name, name, where.pool, size, f"--addtag={OWNED}")
    return owned(domain)


def _make_room(outer: Volume, more: int) -> None:
    """Grow the outer LV, if necessary, so that the inner group has `more` free bytes."""
    layout = inner(outer).layout(outer.name)
    group = HOST.groups()[outer.group]
    size = group.rounded(outer_size(layout.used + round_up(more, layout.extent)))
    if size > outer.size:
        if not outer.pool:
            _check_space(group.name, group.free, size - outer.size)
        HOST.run("lvextend", f"--size={size}b", outer.full_name)
    # Always resize the PV, because an earlier run may have been interrupted after lvextend.
    inner(outer).run("pvresize", outer.path)


def _zero_unused(outer: Volume) -> None:
    """Erase what deleted volumes have left in the extents that a disk is about to get.

    Writing zeros would fill a thin pool, so that is left to the pool. See `pool_warning`.
    """
    if outer.pool:
        return
    layout = inner(outer).layout(outer.name)
    if obstacles := layout.obstacles():
        raise Refused(obstacles[0], "vm-iopolicy cannot tell which of its extents to zero")
    with block_io.opened(outer.path, writable=True) as device:
        for unused in layout.unused():
            for chunk in block_io.chunks(*unused, ZEROED_AT_ONCE):
                device.zero(*chunk)
        device.flush()


def _check_space(name: str, free: float, size: int) -> None:
    if size > free:
        raise Refused(f"{round_size(size)} is needed, and {name} has {round_size(free)} free")


def _remove_outer(outer: Volume) -> None:
    device_mapper.remove(device_mapper.of_group(outer.name))
    HOST.run("lvremove", "--yes", outer.full_name)
