"""Checks, creates and removes a guest's images on the destination.

A file is written under a hidden name, and gets its real name as a second link. The hidden name
stays until the migration has ended, and proves that the file at the real name is ours.
"""

from __future__ import annotations

import glob
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import images as headers
from vm_iopolicy.host.block import mounts
from vm_iopolicy.migration.image import BY_QEMU, COPIED, CREATED, WITH_MEMORY, Image
from vm_iopolicy.migration.images import sameness
from vm_iopolicy.storage import lvm, qcow2_images, qcow2_reader, volumes
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused

# The folders above a state file that libvirt makes for each guest, such as UUID/tpm2.
STATE_FOLDERS = 2


def locate(wanted: list[list[Any]], pool_folder: Callable[[str], str | None]) -> list[Any]:
    """For each path, pool and format, return the image's path here and what is there now."""
    has_devices = any(path.startswith("/dev/") for path, *_ in wanted)
    present, found = lvm.HOST.volumes() if has_devices else [], []
    for proposed, pool, image_format in wanted:
        path, problem = proposed, None
        if pool and (folder := pool_folder(pool)):
            path = os.path.join(folder, os.path.basename(path))
        elif pool:
            problem = f"the storage pool {pool} is missing or not started"
        volume = next((each for each in present if each.is_named_by(path)), None)
        exists = bool(volume) or os.path.lexists(path)
        identity = volume.uuid if volume else sameness.wwid(path) if exists else ""
        if _hidden_names(path) or (volume and volumes.is_incoming(volume)):
            problem = f"another migration is copying {path}"
        place: dict[str, Any] = {"target": path, "real": os.path.realpath(path), "exists": exists}
        if (named := headers.header(path, image_format)).backing_file:
            below = named.backing_file
            real = os.path.realpath(below) if headers.is_local(below) else below
            place["backing"] = [real, named.backing_format]
        found.append(place | {"identity": identity, "problem": problem})
    return found


def space_needed(images: list[Image]) -> Iterator[tuple[Image, str, int]]:
    """Yield each new file, with the filesystem that it would be on and the free bytes there."""
    if any(image.virtual_size for image in images):
        qcow2_reader.check_installed()
    for image in _new_files(images):
        folder = os.path.dirname(image.target)
        for _ in range(STATE_FOLDERS if image.is_state else 0):
            folder = folder if os.path.isdir(folder) else os.path.dirname(folder)
        if not os.path.isdir(folder):
            raise Refused(f"there is no folder {folder}", "create it, or name another with --map")
        room, mount = os.statvfs(folder), mounts.mount_of(folder)
        yield image, mount.point if mount else folder, room.f_bavail * room.f_frsize


def create(images: list[Image], migration_id: str) -> None:
    """Create the files, and empty what QEMU is to copy. Our copier's earlier work is kept."""
    for image in images:
        path = image.incoming_path(migration_id)
        _activate(image)
        if image.is_file and image.method in CREATED:
            _create_file(image, path)
        if image.virtual_size:
            qcow2_images.create(path, image.virtual_size, image.options, image.backing)
            files.flush(path)


def publish(images: list[Image], migration_id: str) -> None:
    """Give the complete copies their real names, and link them to their backing images here."""
    for image in images:
        path = image.incoming_path(migration_id)
        if not (image.is_file and image.method in CREATED):
            _activate(image)
        elif not os.path.exists(path):
            continue  # An interrupted `keep` has removed the hidden name.
        if image.method == COPIED and image.backing:
            named = headers.header(path, image.format).backing_file
            if os.path.normpath(named or "") != image.backing[0]:
                qcow2_images.relink(path, image.backing)
                files.flush(path)
        if image.is_file and image.method in CREATED and not _is_ours(image, migration_id):
            os.link(path, image.target)
            files.flush_folder(os.path.dirname(path))


def keep(images: list[Image], migration_id: str) -> None:
    for image in _new_files(images):
        files.remove_durably(image.incoming_path(migration_id))


def discard(images: list[Image], migration_id: str) -> None:
    for image in images:
        if _is_ours(image, migration_id) or (
            image.method == WITH_MEMORY and not image.target_exists
        ):
            files.remove_durably(image.target)
    keep(images, migration_id)
    for image in (each for each in images if each.is_state and not each.target_exists):
        remove_state_folders(image.target)


def are_complete(paths: Sequence[str]) -> bool:
    """Whether all of these files exist, and none is still part of a migration."""
    return all(os.path.exists(path) and not _hidden_names(path) for path in paths)


def remove_state_folders(path: str) -> None:
    """Remove a TPM's folders if they are empty. libvirt takes the folder for a TPM's state."""
    if "/swtpm/" in path:
        with suppress(OSError):
            if os.listdir(folder := os.path.dirname(path)) == [".lock"]:
                os.unlink(f"{folder}/.lock")
            for _ in range(STATE_FOLDERS):
                os.rmdir(path := os.path.dirname(path))


def _activate(image: Image) -> None:
    """A shared LV may be inactive here, and so may a new one after a reboot."""
    if image.volume and not kernel_files.exists(image.target):
        lvm.HOST.run("lvchange", "--activate=y", image.target_volume or image.target)


def _create_file(image: Image, path: str) -> None:
    user, group, mode = image.owner
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    emptied = os.O_TRUNC if image.method == BY_QEMU else 0
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | emptied, 0o600)
    try:
        os.ftruncate(descriptor, image.size)
        if image.allocated >= image.size > 0 and image.format == "raw":
            os.posix_fallocate(descriptor, 0, image.size)
        os.fchmod(descriptor, mode)
    finally:
        os.close(descriptor)
    # If this host lacks the user or the group, the file stays root's.
    with suppress(LookupError):
        shutil.chown(path, user, group)
    files.flush_folder(os.path.dirname(path))


def _new_files(images: list[Image]) -> list[Image]:
    return [image for image in images if image.is_file and image.method in CREATED]


def _is_ours(image: Image, migration_id: str) -> bool:
    with suppress(FileNotFoundError):
        return image.is_file and os.path.samefile(image.incoming_path(migration_id), image.target)
    return False


def _hidden_names(path: str) -> list[str]:
    folder, name = map(glob.escape, os.path.split(path))
    return glob.glob(f"{folder}/.{name}.incoming-*")
