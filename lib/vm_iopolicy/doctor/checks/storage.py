"""Advises on the files, logical volumes and thin pools that hold guests' data."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from vm_iopolicy.doctor.checks.base import (
    ADVICE,
    NEXT_START,
    NOTE,
    WARNING,
    Checks,
    NothingToCheck,
    Results,
    check_each_guest,
    unknown_guests,
)
from vm_iopolicy.doctor.facts import (
    DiskFacts,
    Facts,
    GuestConfig,
    GuestFacts,
    StorageFacts,
    Unknown,
    VolumeFacts,
)
from vm_iopolicy.util.units import MIB, round_size

LARGE_EXTENT = 256 * MIB
LARGE_CHUNK = 4 * MIB
CACHED = ("writeback", "writethrough", "unsafe")
TO_VOLUME = (
    "Shut the guest down, and run `vm-iopolicy volume adopt DOMAIN --vg VG`. It copies the disks "
    "to logical volumes of their full size, and keeps the originals."
)

CHECKS = Checks()


@CHECKS.add("disk-missing", WARNING, "a disk's file or device is not there")
def disk_missing(facts: Facts) -> Results:
    def examine(disk: DiskFacts, backing: StorageFacts) -> str | None:
        return f"{disk.name} ({disk.path})" if backing.kind == "missing" else None

    remedy = (
        "Activate or mount its storage, or correct the path. Unless a hook of yours provides it, "
        "the guest cannot start. Nothing beneath it has been checked."
    )
    return _check_each_disk(facts, examine, remedy)


@CHECKS.add("qcow2", ADVICE, "an image format is slower than raw, especially for writes")
def qcow2(facts: Facts) -> Results:
    def examine(disk: DiskFacts, backing: StorageFacts) -> str | None:
        is_image = disk.format != "raw" and _could_move(disk, backing)
        return f"{disk.name} ({disk.format})" if is_image else None

    remedy = f"{TO_VOLUME} Stay with the image if you need its snapshots or its backing file."
    return _check_each_disk(facts, examine, remedy)


@CHECKS.add("image-file", ADVICE, "a logical volume would be faster than a file")
def image_file(facts: Facts) -> Results:
    def examine(disk: DiskFacts, backing: StorageFacts) -> str | None:
        is_raw_file = disk.format == "raw" and backing.kind == "file"
        return disk.name if is_raw_file and _could_move(disk, backing) else None

    return _check_each_disk(facts, examine, TO_VOLUME)


@CHECKS.add("read-ahead", ADVICE, "the host reads ahead for a guest that does so itself")
def read_ahead(facts: Facts) -> Results:
    def examine(disk: DiskFacts, backing: StorageFacts) -> str | None:
        if disk.cache in CACHED and backing.read_ahead and not disk.has_read_ahead_policy:
            return f"{disk.name} ({backing.read_ahead} KiB)"
        return None

    remedy = (
        "Give the disk `cache: none` in the guest's policy, since direct I/O reads nothing ahead, "
        f"or `read_ahead: 0` to keep the cache. {NEXT_START}"
    )
    return _check_each_disk(facts, examine, remedy)


@CHECKS.add("small-extents", NOTE, "with small extents, a volume that grows in steps is fragmented")
def small_extents(facts: Facts) -> Results:
    def examine(volume: VolumeFacts) -> str | None:
        is_small = volume.extent < LARGE_EXTENT
        return f"{volume.group} has {round_size(volume.extent)} extents" if is_small else None

    remedy = (
        "Make the next volume group with `vgcreate -s 256M`. Rebuilding this one is not worth it: "
        "a contiguous volume is equally fast with any extent size."
    )
    return _check_each_volume(facts, examine, remedy)


@CHECKS.add("thin-chunk", ADVICE, "a thin pool allocates in small chunks")
def thin_chunk(facts: Facts) -> Results:
    def examine(volume: VolumeFacts) -> str | None:
        pool = volume.pool
        is_small = pool and pool.chunk < LARGE_CHUNK
        return f"{pool.name} has {round_size(pool.chunk)} chunks" if pool and is_small else None

    remedy = (
        "A pool's chunk size cannot be changed. Make a new pool with `lvcreate --type thin-pool "
        "--chunksize 4M`, and copy the disks to it while the guest is shut down. Keep small chunks "
        "if you take many snapshots: the first write to a shared chunk copies all of it."
    )
    return _check_each_volume(facts, examine, remedy)


@CHECKS.add("thin-zeroing", ADVICE, "a thin pool zeroes each chunk at its first write")
def thin_zeroing(facts: Facts) -> Results:
    def examine(volume: VolumeFacts) -> str | None:
        return volume.pool.name if volume.pool and volume.pool.zeroes else None

    remedy = (
        "Leave it on unless all guests in the pool may see each other's data: without it, a guest "
        "can read what others have deleted, and unwritten space no longer reads as zeros. If that "
        "is acceptable, run `lvchange --zero n VG/POOL`."
    )
    return _check_each_volume(facts, examine, remedy)


def _could_move(disk: DiskFacts, backing: StorageFacts) -> bool:
    """Return whether a logical volume could replace the disk. Shared storage must stay shared."""
    return backing.kind != "missing" and backing.is_local and disk.writable and not disk.shared


def _disks_with_storage(
    facts: Facts, config: GuestConfig
) -> Iterator[tuple[DiskFacts, StorageFacts | Unknown]]:
    return ((disk, facts.backings[disk.path]) for disk in config.disks if disk.path)


def _check_each_disk(
    facts: Facts, examine: Callable[[DiskFacts, StorageFacts], str | None], remedy: str
) -> Results:
    def examine_guest(_: GuestFacts, config: GuestConfig) -> Iterator[str | Unknown]:
        for disk, backing in _disks_with_storage(facts, config):
            if found := backing if isinstance(backing, Unknown) else examine(disk, backing):
                yield found

    return check_each_guest(facts, examine_guest, remedy)


def _check_each_volume(
    facts: Facts, examine: Callable[[VolumeFacts], str | None], remedy: str
) -> Results:
    def examine_guest(_: GuestFacts, config: GuestConfig) -> Iterator[str | Unknown]:
        for _disk, backing in _disks_with_storage(facts, config):
            if isinstance(backing, Unknown):
                yield backing
            elif not backing.volumes:
                continue
            elif isinstance(facts.volumes, Unknown):
                yield facts.volumes
            elif listed := [facts.volumes[id_] for id_ in backing.volumes if id_ in facts.volumes]:
                yield from filter(None, map(examine, listed))
            else:
                yield Unknown(
                    "lvs does not list a volume that a guest uses", "see lvm.conf's filter"
                )

    may_be_on_lvm = (isinstance(it, Unknown) or it.volumes for it in facts.backings.values())
    if not any(may_be_on_lvm) and not any(unknown_guests(facts)):
        raise NothingToCheck("no guest's disk is on LVM")
    return check_each_guest(facts, examine_guest, remedy)
