"""Deletes the source's copies of a guest's disks, or renames those that must be kept."""

from __future__ import annotations

import os
from collections.abc import Set
from contextlib import closing

from vm_iopolicy.migration.copier.disks import Disk, OpenDisks, Piece
from vm_iopolicy.migration.image import WITH_MEMORY
from vm_iopolicy.migration.images import incoming
from vm_iopolicy.migration.journal import Journal
from vm_iopolicy.storage import block_io, lvm, volumes
from vm_iopolicy.storage.lvm_metadata import Layout
from vm_iopolicy.util import files


def remove_volumes(
    journal: Journal, keep: bool, wipe: bool, in_use: Set[str] = frozenset()
) -> list[str]:
    """Return the names of the LVs that are kept. Other guests use the real paths in `in_use`."""
    uuids = {volume["uuid"]: full_name for full_name, volume in journal.volumes.items()}
    kept, present = [], lvm.HOST.volumes() if uuids else []
    for volume in (each for each in present if each.uuid in uuids):
        if os.path.realpath(volume.path) in in_use:
            kept.append(volume.full_name)
            continue
        if not (keep or volume.is_open or volumes.snapshots(volume, present)):
            if wipe:
                lvm.HOST.run("lvchange", "--activate=y", volume.full_name)
                _zero(volume.path, volume.size)
            lvm.HOST.run("lvremove", "--yes", volume.full_name)
            continue
        if journal.fallback:
            lvm.InnerLvm(volume.path, moving=True).restore(Layout.parse(journal.fallback))
        old = _kept_name(uuids[volume.uuid], journal)
        if volume.full_name != old:
            lvm.HOST.run("lvrename", volume.full_name, old)
        if uuids[volume.uuid] == journal.outer:
            volumes.retag(old, volumes.OLD)
        kept.append(old)
    return kept


def remove_files(
    journal: Journal, keep: bool, wipe: bool, has_run: bool, in_use: Set[str] = frozenset()
) -> list[str]:
    """Return the paths of the files that are kept.

    `has_run` says that the guest runs on the destination. Only then has QEMU written out the UEFI
    variables that came with the memory.
    """
    kept = []
    for image in (each for each in journal.image_list if each.is_file and each.is_own):
        path = os.path.realpath(image.source)
        old = _kept_name(path, journal)
        if path in in_use:
            kept.append(path)
            continue
        # A TPM's emulator replaces its file at every change.
        if os.path.exists(path) and (image.is_state or str(os.stat(path).st_ino) == image.identity):
            if keep or (image.method == WITH_MEMORY and not has_run):
                os.rename(path, old)
                files.flush_folder(os.path.dirname(path))
            else:
                # Another link to the file is somebody's copy of it.
                if wipe and os.stat(path).st_nlink == 1:
                    _zero(path, os.stat(path).st_size)
                files.remove_durably(path)
                incoming.remove_state_folders(path)
        if os.path.exists(old):
            kept.append(old)
        elif os.path.islink(image.source) and not os.path.exists(path):
            files.remove_durably(image.source)
    return kept


def _kept_name(name: str, journal: Journal) -> str:
    return f"{name}.old-{journal.id[:8]}"


def _zero(path: str, size: int) -> None:
    with closing(OpenDisks([Disk(path, size)], writable=True)) as opened:
        for piece in Piece(0, 0, size).split(block_io.CHUNK):
            opened.zero(piece)
        opened.device(0).flush()
