"""Finds every reason to refuse a migration, on both hosts, before anything is copied."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from typing import Any

from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.migration_driver import OFF, Drive, Manifest, MigrationDriver
from vm_iopolicy.migration import DIRECT, PLAIN, VIA, via_lun
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.options import Options
from vm_iopolicy.migration.refusal_reasons import Reasons
from vm_iopolicy.migration.transport import PeerConnection
from vm_iopolicy.policy import store
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.policy.runtime import migrated_files
from vm_iopolicy.state import inhibit
from vm_iopolicy.storage import block_io, iscsi_initiator, lvm, volumes
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

Volumes = dict[str, dict[str, Any]]

# When a destination with release 0.4.0 can lose writes.
OLDER_RISKS = {
    DIRECT: "if that host loses power during the migration",
    VIA: "if a disk fails a request while that host copies from the LUN",
}


@dataclass
class Proposal:
    """A proposed migration, with all that the preflight has found out about it."""

    guest: Manifest
    options: Options
    mode: str = PLAIN
    reasons: Reasons = field(default_factory=Reasons)
    warnings: list[str] = field(default_factory=list)
    source_volumes: Volumes = field(default_factory=dict)
    destination_volumes: Volumes = field(default_factory=dict)
    used: int = 0  # Bytes to copy.
    copied: list[str] = field(default_factory=list)  # The disks that the hypervisor copies.
    initiator: str | None = None
    policy: dict[str, str] | None = None  # The policy files to send with the guest.
    reply: dict[str, Any] = field(default_factory=dict)  # The destination's reply to `examine`.

    def refusal(self) -> Refused:
        head = f"{self.guest.name} cannot move to {self.options.host}:"
        return Refused("\n  ".join([head, *dict.fromkeys(self.reasons)]))


def propose(
    paths: Paths, driver: MigrationDriver, connection: PeerConnection, name: str, options: Options
) -> Proposal:
    """Run the preflight. The migration may start only if the result has no `reasons`."""
    if journal := journals.load(paths, name):
        raise Refused(f"{name}: {journal.describe()}")
    guest = driver.describe_guest(name)
    proposal = Proposal(guest, options)
    reasons, document = proposal.reasons, None
    reasons += filter(None, [inhibit.reason(paths, name)])
    with reasons.collecting_errors():
        _inspect_disks(proposal)
    with reasons.collecting_errors():
        own = {os.path.realpath(f"/dev/{full_name}") for full_name in proposal.source_volumes}
        for other, path in driver.named_disks():
            is_two_tier = proposal.mode != PLAIN and volumes.holds(name, path)
            if other != name and (is_two_tier or os.path.realpath(path) in own):
                reasons.append(f"{path} is also a disk of {other}")
    with reasons.collecting_errors():
        problems = [*guest.ties, *driver.obstacles(guest, options.suspend, proposal.mode == PLAIN)]
        reasons += [f"it {problem}" for problem in problems]
    with reasons.collecting_errors():
        if policy := store.load(paths).resolve_files(name, guest.uuid):
            proposal.policy, document = migrated_files.pack(policy), policy.document()
    if given := records.in_force(records.read(paths, name)):
        proposal.warnings.append(f"its override stays on this host: {' '.join(map(str, given))}")
    sector = next((volume["sector"] for volume in proposal.destination_volumes.values()), 0)
    if proposal.mode != PLAIN:
        with reasons.collecting_errors():
            proposal.initiator = iscsi_initiator.own_name()
            if options.via:
                via_lun.examine(paths, options.via, proposal.used, sector)
    with reasons.collecting_errors():
        _ask_destination(connection, proposal, sector, document)
    return proposal


def _ask_destination(
    connection: PeerConnection, proposal: Proposal, sector: int, document: dict[str, Any] | None
) -> None:
    guest, host = proposal.guest, connection.host
    if connection.hello()["boot"] == kernel_files.boot_id():
        raise Refused(f"{host} is this host")
    found = proposal.reply = connection.call(
        "examine",
        guest.name,
        None,
        guest=guest.as_record(),
        mode=proposal.mode,
        volumes=proposal.destination_volumes,
        media=[
            d.path for d in guest.drives if _is_read_only_medium(d) and not _is_two_tier(d, guest)
        ],
        used=proposal.used,
        sector=sector,
        via=proposal.options.via,
        policy=proposal.policy,
    )
    proposal.reasons += [f"on {host}: {reason}" for reason in found["reasons"]]
    proposal.warnings += [f"on {host}: {warning}" for warning in found["warnings"]]
    if proposal.mode != PLAIN and not found.get("keeps_writes"):
        proposal.warnings.append(
            f"{host} has an older release, which can lose writes {OLDER_RISKS[proposal.mode]}; "
            "upgrade it first"
        )
    if proposal.initiator and proposal.initiator == found["initiator"]:
        proposal.reasons.append(
            f"both hosts have the iSCSI initiator name {proposal.initiator}; "
            f"change one in {iscsi_initiator.NAME}, and restart iscsid"
        )
    if found["own_policy"]:
        proposal.policy = None
        if found["policy"] != json.loads(json.dumps(document)):
            proposal.warnings.append(
                f"{host} has a different policy for it, and keeps its own; "
                f"compare: vm-iopolicy explain {guest.name}"
            )


def _inspect_disks(proposal: Proposal) -> None:
    """Choose the mode, and find the volumes to copy and the disks that cannot be copied."""
    guest, options = proposal.guest, proposal.options
    drives = [
        d
        for d in guest.drives
        if d.is_local and (not _is_read_only_medium(d) or _is_two_tier(d, guest))
    ]
    present = lvm.HOST.volumes() if drives else []
    proposal.reasons += [
        f"its disk {d.name} is shared with other guests" for d in drives if d.shared
    ]
    if any(_is_two_tier(d, guest) for d in drives) and (outer := volumes.find(guest.name, present)):
        proposal.mode = VIA if options.via else DIRECT
        _inspect_two_tier(proposal, drives, outer, present)
        return
    if options.via or options.group:
        proposal.reasons.append("--via and --vg are for guests on two-tier volumes")
    if drives and guest.state == OFF:
        proposal.reasons.append(
            "it is shut off, and only a running guest's plain LVs can be copied"
        )
    by_path = {os.path.realpath(volume.path): volume for volume in present}
    for drive in drives:
        volume = by_path.get(os.path.realpath(drive.path))
        if not volume or not drive.path.startswith((f"/dev/{volume.group}/", "/dev/mapper/")):
            proposal.reasons.append(_needs_adoption(guest, drive, "is not a logical volume"))
        elif drive.format != "raw" or not drive.writable or not volume.is_open:
            why = "is not a raw disk that the running guest can write"
            proposal.reasons.append(_needs_adoption(guest, drive, why))
        else:
            _add_volume(proposal, volume, volume.full_name, present)
            proposal.used += 0 if drive.name in proposal.copied else volume.size
            proposal.copied = list(dict.fromkeys([*proposal.copied, drive.name]))


def _inspect_two_tier(
    proposal: Proposal, drives: list[Drive], outer: lvm.Volume, present: list[lvm.Volume]
) -> None:
    guest, reasons = proposal.guest, proposal.reasons
    if volumes.OWNED not in outer.tags:
        raise Refused(f"{outer.full_name} is {volumes.state_of(outer)}")
    _add_volume(proposal, outer, f"{proposal.options.group or outer.group}/{outer.name}", present)
    if outer.pool:
        proposal.warnings.append(f"{outer.full_name} is thin, and its copy will be fully allocated")
    if lvm.HOST.scans_volumes():
        reasons.append(f"{volumes.SCANNING}; {volumes.STOP_SCANNING}")
    layout = volumes.inner(outer).layout(outer.name)
    proposal.used = layout.used
    reasons += layout.obstacles()
    for drive in drives:
        if not _is_two_tier(drive, guest):
            reasons.append(
                _needs_adoption(guest, drive, f"is outside the volume group {outer.name}")
            )
        elif drive.unsafe and guest.state != OFF:
            reasons.append(f"its disk {drive.name} {drive.unsafe}")
    used = {os.path.realpath(drive.path) for drive in drives if guest.state != OFF}
    for volume in volumes.inner(outer).volumes():
        if volume.is_open and os.path.realpath(volume.path) not in used:
            reasons.append(f"{volume.path} is in use by something other than the guest")


def _add_volume(
    proposal: Proposal, volume: lvm.Volume, new_name: str, present: list[lvm.Volume]
) -> None:
    """Add a volume to copy. `new_name` is its VG/LV on the destination."""
    sector = block_io.sector_size(volume.path)
    proposal.source_volumes[volume.full_name] = {"size": volume.size, "uuid": volume.uuid}
    proposal.destination_volumes[new_name] = {"size": volume.size, "sector": sector}
    for other in volumes.snapshots(volume, present):
        proposal.reasons.append(
            f"{volume.full_name} has the snapshot {other.name}, which would be left behind"
        )


def _is_read_only_medium(drive: Drive) -> bool:
    """Whether it is a read-only local disk. It is not copied, so the destination must have it."""
    return drive.is_local and not drive.writable


def _is_two_tier(drive: Drive, guest: Manifest) -> bool:
    try:
        return volumes.holds(guest.name, drive.path)
    except Refused:
        return False


def _needs_adoption(guest: Manifest, drive: Drive, why: str) -> str:
    return (
        f"its disk {drive.name}, {drive.path}, {why}; "
        f"stop the guest, and run: vm-iopolicy volume adopt {guest.name} {drive.name}"
    )
