"""The source's preflight of a guest's disks. It chooses the mode, and finds what to copy."""

from __future__ import annotations

import os

from vm_iopolicy.hypervisors.migration_driver import OFF, Drive, Manifest, MigrationDriver, Renames
from vm_iopolicy.migration import DIRECT, VIA
from vm_iopolicy.migration.image import COPIED, CREATED, MIRRORED, Image
from vm_iopolicy.migration.images import outgoing
from vm_iopolicy.migration.images.name_map import NameMap
from vm_iopolicy.migration.proposal import Proposal
from vm_iopolicy.storage import lvm, volumes
from vm_iopolicy.util.errors import Refused


def inspect(proposal: Proposal, driver: MigrationDriver, ask: outgoing.Ask) -> None:
    guest, options, reasons = proposal.guest, proposal.options, proposal.reasons
    drives = [drive for drive in guest.drives if drive.is_local]
    paths = [path for d in drives for path in (d.path, *(path for path, _ in d.backing)) if path]
    has_devices = any(os.path.realpath(path).startswith("/dev/") for path in paths)
    present, names = lvm.HOST.volumes() if has_devices else [], NameMap(options.mappings or {})
    two_tier = [drive for drive in drives if is_two_tier(drive, guest)]
    if two_tier and (outer := volumes.find(guest.name, present)):
        proposal.mode = VIA if options.via else DIRECT
        _inspect_two_tier(proposal, two_tier, outer, present, names)
        drives = [drive for drive in drives if drive not in two_tier]
    elif options.via or options.group:
        reasons.append("--via and --vg are for guests on two-tier volumes")
    if not proposal.uses_copier:
        _inspect_without_copier(proposal, [drive for drive in drives if drive.writable], present)
        _refuse_encrypted(proposal)
        return
    outgoing.add_images(proposal, drives, present, names, ask)
    _refuse_encrypted(proposal)
    copies = [image for image in proposal.images if image.method in CREATED]
    proposal.used = sum(image.virtual_size or image.size for image in copies)
    reasons += [
        f"its disk {drive.name} is shared with other guests"
        for drive in drives
        if drive.shared and drive.writable and drive.name in (image.disk for image in copies)
    ]
    others = [image for image in proposal.images if not _is_outer(image, proposal)]
    on_host = driver.names_on_host(guest)
    proposal.renames = Renames(
        {image.source: image.target for image in others if image.source != image.target},
        {name: new for name in on_host if (new := names.name(name)) != name},
    )
    proposal.used_mappings = names.used


def is_two_tier(drive: Drive, guest: Manifest) -> bool:
    try:
        return volumes.holds(guest.name, drive.path)
    except Refused:
        return False


def _refuse_encrypted(proposal: Proposal) -> None:
    """QEMU cannot open a new, empty image as an encrypted one, because it has no LUKS header."""
    remedy = "shut the guest down, and migrate it then"
    if not proposal.uses_copier:
        remedy += ", without --via, to a host with this release"
    proposal.reasons += [
        f"its disk {drive.name} is encrypted, and cannot be copied while the guest runs; {remedy}"
        for drive in proposal.guest.drives
        if drive.is_encrypted and drive.is_live and drive.name in proposal.copied
    ]


def _is_outer(image: Image, proposal: Proposal) -> bool:
    return proposal.mode == DIRECT and image is proposal.images[0]


def _inspect_two_tier(
    proposal: Proposal,
    drives: list[Drive],
    outer: lvm.Volume,
    present: list[lvm.Volume],
    names: NameMap,
) -> None:
    guest, reasons = proposal.guest, proposal.reasons
    if volumes.OWNED not in outer.tags:
        raise Refused(f"{outer.full_name} is {volumes.state_of(outer)}")
    group, pool = names.volume(outer)
    there = outer._replace(group=proposal.options.group or group)
    proposal.add_volume(outer, there.group, pool if proposal.uses_copier else None, present)
    if proposal.uses_copier:
        method = COPIED if guest.state == OFF else MIRRORED
        image = Image(outer.path, there.path, method, outer.size, outer.size, outer.uuid, True)
        proposal.images.append(
            image._replace(volume=outer.full_name, target_volume=there.full_name)
        )
    elif outer.pool:
        proposal.warnings.append(f"{outer.full_name} is thin, and its copy will be fully allocated")
    if lvm.HOST.scans_volumes():
        reasons.append(f"{volumes.SCANNING}; {volumes.STOP_SCANNING}")
    layout = volumes.inner(outer).layout(outer.name)
    proposal.used = layout.used
    reasons += layout.obstacles()
    for drive in drives:
        if drive.shared:
            reasons.append(f"its disk {drive.name} is shared with other guests")
        if drive.backing:
            reasons.append(f"its disk {drive.name} is a two-tier volume with a backing image")
        if drive.unsafe and guest.state != OFF:
            reasons.append(f"its disk {drive.name} {drive.unsafe}")
    used = {os.path.realpath(drive.path) for drive in drives if guest.state != OFF}
    for volume in volumes.inner(outer).volumes():
        if volume.is_open and os.path.realpath(volume.path) not in used:
            reasons.append(f"{volume.path} is in use by something other than the guest")


def _inspect_without_copier(
    proposal: Proposal, drives: list[Drive], present: list[lvm.Volume]
) -> None:
    """With --via, or to release 0.4.0, only a two-tier volume or a running guest's LVs can move."""
    guest, options, reasons = proposal.guest, proposal.options, proposal.reasons
    remedy = "leave out --via" if options.via else f"upgrade vm-iopolicy on {options.host}"
    if options.mappings:
        reasons.append(f"--map cannot be used; {remedy}")
    if guest.state == OFF and (state := guest.details.get("stranded")):
        reasons.append(f"it has {state}, which can move only while it runs; start it, or {remedy}")
    by_path = {os.path.realpath(volume.path): volume for volume in present}
    for drive in drives:
        volume, why = by_path.get(os.path.realpath(drive.path)), None
        if drive.shared:
            reasons.append(f"its disk {drive.name} is shared with other guests")
        if proposal.mode in (DIRECT, VIA):
            why = "is outside the two-tier volume"
        elif not volume or not drive.path.startswith((f"/dev/{volume.group}/", "/dev/mapper/")):
            why = "is not a logical volume"
        elif guest.state == OFF:
            why = "is a plain LV of a guest that is shut off"
        elif drive.format != "raw" or not volume.is_open:
            why = "is not a raw disk that the running guest can write"
        elif drive.name not in proposal.plain_disks:
            proposal.add_volume(volume, volume.group, None, present)
            proposal.used += volume.size
            proposal.plain_disks.append(drive.name)
        if why:
            reasons.append(f"its disk {drive.name}, {drive.path}, {why}; {remedy}")
