"""Lists a guest's images on the source, and chooses how each of them moves."""

from __future__ import annotations

import grp
import os
import pwd
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from vm_iopolicy.host.block import images as headers
from vm_iopolicy.hypervisors.migration_driver import OFF, Drive, Manifest
from vm_iopolicy.migration.image import (
    BY_QEMU,
    COPIED,
    PRESENT,
    SHARED,
    WITH_MEMORY,
    Image,
)
from vm_iopolicy.migration.images import sameness
from vm_iopolicy.migration.images.name_map import NameMap
from vm_iopolicy.migration.proposal import Proposal, same_target
from vm_iopolicy.storage import block_io, lvm, qcow2_images, qcow2_reader
from vm_iopolicy.util.errors import Error, Refused, cause
from vm_iopolicy.util.threads import in_background
from vm_iopolicy.util.units import SECTOR

FORMATS = ("raw", "qcow2")
TEMPLATE_HINT = "if the guest is a template for linked clones, make this disk read-only"
Ask = Callable[..., Any]  # It takes an operation of the destination, and its arguments.


class Candidate(NamedTuple):
    """An image for which the destination has not been asked yet."""

    image: Image
    volume: lvm.Volume | None
    pool: str | None  # The libvirt storage pool on the destination.
    beneath: tuple[str, str] | None  # The path here and the format of the next image.


def add_images(
    proposal: Proposal, drives: list[Drive], present: list[lvm.Volume], names: NameMap, ask: Ask
) -> None:
    """Add the images of these drives, and the guest's state files, to the proposal."""
    candidates: dict[str, Candidate] = {}
    for listed in _images(proposal.guest, drives):
        with proposal.reasons.collecting_errors():
            candidates.setdefault(listed[0].source, _describe(*listed, present, names))
    if not candidates:
        return
    wanted = [[c.image.target, c.pool, c.image.format] for c in candidates.values()]
    places = dict(zip(candidates, ask("locate", images=wanted), strict=True))
    targets = {source: place["target"] for source, place in places.items()}
    first_at: dict[str, Image] = {}
    for candidate, place in zip(candidates.values(), places.values(), strict=True):
        with proposal.reasons.collecting_errors():
            image = candidate.image._replace(target=place["target"], target_exists=place["exists"])
            if place["problem"]:
                raise Refused(f"on {proposal.options.host}: {place['problem']}")
            if image.target_exists and _is_shared(image, place["identity"], ask):
                _check_sharing(candidate, proposal.guest)
                image = image._replace(method=SHARED, is_own=False)
            elif image.target_exists and image.method != WITH_MEMORY:
                image = _as_present(candidate._replace(image=image), proposal, ask)
            else:
                image = _as_copy(candidate._replace(image=image), targets, proposal, present, names)
            if not image.is_written and candidate.beneath and candidate.beneath[0] in places:
                _check_backing(candidate._replace(image=image), places, proposal.options.host)
            first = first_at.setdefault(place["real"], image)
            if first is not image and (first.is_written or image.is_written):
                raise same_target(first.source, image.source, place["real"])
            proposal.images.append(image)


def check_unchanged(before: Manifest, now: Manifest, images: list[Image]) -> None:
    """Raise Error if the guest is no longer what the preflight has seen."""

    def chains(guest: Manifest) -> set[tuple[str, ...]]:
        drives = (d for d in guest.drives if d.is_local and (d.is_live or guest.state == OFF))
        return {(d.name, d.path, *(path for path, _ in d.backing)) for d in drives}

    hint = "run migrate again"
    if (before.state == OFF) != (now.state == OFF):
        raise Error(f"{now.name} has been started or shut down since the preflight", hint)
    if now.ties:
        raise Error(f"{now.name} {now.ties[0]}")
    if changed := chains(before) ^ chains(now):
        raise Error(f"the disk {min(changed)[0]} of {now.name} has changed meanwhile", hint)
    for image in (each for each in images if each.method == COPIED or each.volume):
        with block_io.opened(image.source) as device:
            if device.size != image.size:
                raise Error(f"the size of {image.source} has changed meanwhile", hint)


def may_be_template(image: Image, guest: Manifest) -> bool:
    """Whether this writable disk could be the base of linked clones."""
    return guest.state == OFF and image.is_own and bool(image.disk)


def _images(
    guest: Manifest, drives: list[Drive]
) -> Iterator[tuple[Image, str | None, tuple[str, str] | None]]:
    """Yield each image as the manifest has it, with its storage pool and the image beneath it."""
    blank = Image("", "", COPIED, 0, 0, "", is_own=False)
    for drive in drives:
        chain = [(drive.path, drive.format), *((path, kind) for path, kind in drive.backing)]
        for depth, (path, image_format) in enumerate(each for each in chain if each[0]):
            image = blank._replace(source=path, format=image_format)
            if not depth:
                method = BY_QEMU if drive.writable and drive.is_live else COPIED
                image = image._replace(method=method, is_own=drive.writable, disk=drive.name)
            yield image, drive.pools.get(path), next(iter(chain[depth + 1 :]), None)
    method = COPIED if guest.state == OFF else WITH_MEMORY
    for path in guest.details.get("state_files", []):
        yield blank._replace(source=path, method=method, is_own=True, is_state=True), None, None


def _describe(
    image: Image,
    pool: str | None,
    beneath: tuple[str, str] | None,
    present: list[lvm.Volume],
    names: NameMap,
) -> Candidate:
    path, pool = image.source, pool and names.name(pool)
    if volume := next((each for each in present if each.is_named_by(path)), None):
        if not volume.is_active:
            raise Refused(f"{path} is not active", f"lvchange --activate y {volume.full_name}")
        there = volume._replace(group=names.volume(volume)[0])
        image = image._replace(
            target=path if path in there.paths else there.path,
            size=volume.size,
            allocated=volume.size,
            identity=volume.uuid,
            volume=volume.full_name,
        )
        return Candidate(image, volume, pool, beneath)
    found = os.stat(path)
    image = image._replace(target=names.path(path))
    if stat.S_ISBLK(found.st_mode):
        image = image._replace(identity=sameness.wwid(path))
    elif stat.S_ISREG(found.st_mode):
        image = image._replace(
            size=found.st_size,
            allocated=found.st_blocks * SECTOR,
            identity=str(found.st_ino),
            owner=_owner(found),
        )
    else:
        raise Refused(f"{path} is neither a file nor a block device")
    return Candidate(image, None, pool, beneath)


def _owner(found: os.stat_result) -> list[Any]:
    """Use names, because the same user can have another number on the destination."""
    user = group = "root"
    with suppress(KeyError):
        user = pwd.getpwuid(found.st_uid).pw_name
    with suppress(KeyError):
        group = grp.getgrgid(found.st_gid).gr_name
    return [user, group, found.st_mode & 0o666]


def _is_shared(image: Image, identity_there: str, ask: Ask) -> bool:
    if not image.is_file and not (image.identity and image.identity == identity_there):
        return False
    if not (image.is_file or image.volume):
        return True
    try:
        with sameness.marked(image) as mark:
            return bool(ask("sees_mark", image=image._asdict(), mark=mark))
    except OSError as error:
        if not image.is_own:
            return False
        raise Refused(
            f"cannot find out whether both hosts share {image.source}: {cause(error)}",
            "let root create a file in that folder",
        ) from None


def _check_sharing(candidate: Candidate, guest: Manifest) -> None:
    """Both hosts have a shared image open while the guest moves."""
    image, volume = candidate.image, candidate.volume
    if volume and not volume.is_plain:
        raise Refused(
            f"{volume.full_name} is on shared storage, and only a linear or striped LV can be "
            "active on two hosts"
        )
    # libvirt checks a file's cache mode itself, and can drop the cache.
    if image.method == BY_QEMU and not (image.is_file and guest.hypervisor == "qemu"):
        for drive in guest.drives:
            if drive.path == image.source and drive.unsafe:
                raise Refused(f"its disk {drive.name} {drive.unsafe}")


def _another_place(candidate: Candidate) -> str:
    """Return the --map that gives the image another target."""
    image = candidate.image
    if candidate.volume and candidate.pool:
        return f"--map {candidate.volume.group}=GROUP, and --map for its storage pool"
    if candidate.volume:
        return f"--map {candidate.volume.group}=GROUP"
    if candidate.pool:
        return f"--map {image.source}={os.path.dirname(image.target)}/NAME"
    return f"--map {image.source}=PATH"


def _as_present(candidate: Candidate, proposal: Proposal, ask: Ask) -> Image:
    image, host = candidate.image, proposal.options.host
    if image.is_own:
        hint = f"remove it if no guest uses it, or use {_another_place(candidate)}"
        raise Refused(
            f"on {host}: {image.target} exists, and is not on storage that both hosts share",
            f"{hint}; {TEMPLATE_HINT}" if may_be_template(image, proposal.guest) else hint,
        )
    _check_has_no_data_file(image)
    # A copy has had its backing name changed. `_check_backing` checks that name.
    is_overlay = image.format == "qcow2" and bool(candidate.beneath and candidate.beneath[0])
    ours = in_background(sameness.fingerprint, image.source, is_overlay)
    if ask("fingerprint", path=image.target, is_overlay=is_overlay) != ours.result():
        raise Refused(
            f"on {host}: {image.target} differs from the image that the guest reads here",
            f"to copy this one, choose another place with {_another_place(candidate)}",
        )
    return image._replace(method=PRESENT)


def _check_has_no_data_file(image: Image) -> None:
    if headers.header(image.source, image.format).data_file:
        raise Refused(f"{image.source} keeps its data in another file, which cannot be copied")


def _check_backing(candidate: Candidate, places: dict[str, Any], host: str) -> None:
    """An image that the destination already has must lead to the base that is checked or copied."""
    image = candidate.image
    ours = headers.header(image.source, image.format)
    # Without a name in the header, the guest's definition lists the backing image.
    if not (ours.backing_file and candidate.beneath):
        return
    (base, base_format), found = candidate.beneath, places[image.source].get("backing")
    # A shared LV cannot be read there while it is inactive.
    if not found and image.method == SHARED:
        found = ours.backing_file, ours.backing_format
    path, found_format = found or (None, None)
    wanted = places[base]["target"]
    is_right = path in (wanted, places[base]["real"])
    if is_right and found_format in (base_format, ours.backing_format):
        return
    has = f"the backing image {path} ({found_format or 'unknown'})" if path else "no backing image"
    hint = f"to copy this one, choose another place with {_another_place(candidate)}"
    raise Refused(
        f"on {host}: {image.target} has {has}, and the guest needs {wanted} ({base_format})",
        f"let {base} have the path {path} there" if image.method == SHARED else hint,
    )


def _as_copy(
    candidate: Candidate,
    targets: dict[str, str],
    proposal: Proposal,
    present: list[lvm.Volume],
    names: NameMap,
) -> Image:
    image, volume, _, beneath = candidate
    path = image.source
    if not (volume or image.is_file):
        raise Refused(f"{path} is not a file or a logical volume, and the hosts do not share it")
    if bool(volume) != image.target.startswith("/dev/"):
        raise Refused(f"{path} cannot become {image.target}: only one of them would be a file")
    if not image.format:
        raise Refused(f"nothing records the format of {path}", "see -F in: man qemu-img")
    if image.format not in FORMATS:
        raise Refused(f"{path} has the format {image.format}, and only raw and qcow2 are copied")
    _check_has_no_data_file(image)
    if beneath and beneath[0] in targets:
        image = image._replace(backing=[targets[beneath[0]], beneath[1]])
    elif beneath and not beneath[0] and image.method == BY_QEMU:
        raise Refused(f"{path} has a backing image on a server", "shut the guest down")
    if image.method == BY_QEMU and image.format == "qcow2":
        qcow2_reader.check_installed()
        size, options, extras = qcow2_images.describe(path)
        if extras:
            raise Refused(
                f"{path} has {' and '.join(extras)}, which a running guest's copy would lose",
                "shut the guest down, and migrate it then",
            )
        image = image._replace(virtual_size=size, options=options)
    if volume:
        if volume.is_open and image.is_own and image.method == COPIED:
            raise Refused(f"{path} is in use by something other than the guest")
        is_same_path = image.target in volume.paths
        group = volume.group if is_same_path else image.target.split("/")[2]
        image = image._replace(target_volume=f"{group}/{volume.name}")
        proposal.add_volume(volume, group, names.volume(volume)[1], present, image.is_own)
    return image
