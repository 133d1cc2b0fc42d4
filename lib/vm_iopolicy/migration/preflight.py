"""Finds every reason to refuse a migration, on both hosts, before anything is copied."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any

from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.migration_driver import OFF, Manifest, MigrationDriver
from vm_iopolicy.migration import DIRECT, PLAIN, VIA, preflight_disks, via_lun
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.image import SHARED
from vm_iopolicy.migration.images import outgoing
from vm_iopolicy.migration.images.disk_users import DiskUsers
from vm_iopolicy.migration.options import Options
from vm_iopolicy.migration.proposal import Proposal
from vm_iopolicy.migration.transport import PeerConnection
from vm_iopolicy.policy import store
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.policy.runtime import migrated_files
from vm_iopolicy.state import inhibit
from vm_iopolicy.storage import iscsi_initiator, volumes, wireguard
from vm_iopolicy.util.errors import Error, Refused
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.threads import in_background

# When a destination with release 0.4.0 can lose writes.
OLDER_RISKS = {
    DIRECT: "if that host loses power during the migration",
    VIA: "if a disk fails a request while that host copies from the LUN",
}


def propose(
    paths: Paths,
    driver: MigrationDriver,
    connection: PeerConnection,
    name: str,
    options: Options,
    users: DiskUsers | None = None,
) -> Proposal:
    """Run the preflight. The migration may start only if the result has no `reasons`.

    A plan for several guests passes the same `users` for all of them.
    """
    if journal := journals.load(paths, name):
        raise Refused(f"{name}: {journal.describe()}")
    guest = driver.describe_guest(name)
    proposal = Proposal(guest, options)
    reasons, document = proposal.reasons, None
    reasons += filter(None, [inhibit.reason(paths, name)])
    with suppress(Error):  # `_ask_destination` reports it.
        proposal.uses_copier = not options.via and connection.has_channels

    def ask(operation: str, **arguments: Any) -> Any:
        _check_is_another_host(connection)
        return connection.call(operation, name, None, **arguments)

    with reasons.collecting_errors():
        preflight_disks.inspect(proposal, driver, ask)
    with reasons.collecting_errors():
        users = users or DiskUsers(driver)
        _check_other_guests(proposal, users)
        _name_leftovers(proposal, users)
    with reasons.collecting_errors():
        problems = [*guest.ties, *driver.obstacles(guest, options.suspend, bool(proposal.copied))]
        reasons += [f"it {problem}" for problem in problems]
    if options.max_downtime and guest.hypervisor != "qemu":
        reasons.append("--max-downtime is for QEMU; xl stops a guest after five passes at most")
    with reasons.collecting_errors():
        if policy := store.load(paths).resolve_files(guest.id):
            proposal.policy, document = migrated_files.pack(policy), policy.document()
    if given := records.in_force(records.read(paths, name)):
        proposal.warnings.append(f"its override stays on this host: {' '.join(map(str, given))}")
    sector = next((volume["sector"] for volume in proposal.destination_volumes.values()), 0)
    # Both hosts take a while to load the library for WireGuard, so they do it at the same time.
    needs_wireguard = proposal.is_mirrored and options.encrypt
    checking = in_background(wireguard.check_available) if needs_wireguard else None
    if proposal.is_mirrored or (proposal.mode != PLAIN and not proposal.uses_copier):
        with reasons.collecting_errors():
            proposal.initiator = iscsi_initiator.own_name()
            if options.via:
                via_lun.examine(paths, options.via, proposal.used, sector)
    with reasons.collecting_errors():
        _ask_destination(
            connection, proposal, driver.renamed(guest, proposal.renames), sector, document
        )
    if checking:
        with reasons.collecting_errors():
            checking.result()
    return proposal


def refuse_unused_mappings(proposals: list[Proposal]) -> None:
    """A --map that matches nothing is probably mistyped, and the disks would go elsewhere."""
    if any(proposal.reasons for proposal in proposals):
        return
    used = {name for proposal in proposals for name in proposal.used_mappings}
    unused = "it does not use" if len(proposals) == 1 else "no guest uses"
    for proposal in proposals:
        proposal.reasons += [
            f"--map names {name}, which {unused}"
            for name in proposal.options.mappings or {}
            if name not in used
        ]


def _check_other_guests(proposal: Proposal, users: DiskUsers) -> None:
    name = proposal.guest.name
    state_files = set(map(os.path.realpath, proposal.guest.details.get("state_files", [])))
    own = {os.path.realpath(f"/dev/{full_name}") for full_name in proposal.source_volumes}
    own |= {os.path.realpath(image.source) for image in proposal.images if image.is_own}
    templates = (i for i in proposal.images if outgoing.may_be_template(i, proposal.guest))
    hints = {os.path.realpath(image.source): f"; {outgoing.TEMPLATE_HINT}" for image in templates}
    for real_path, named in users.by_real_path.items():
        for other, path in named:
            is_two_tier = proposal.mode != PLAIN and volumes.holds(name, path)
            if other != name and (is_two_tier or real_path in own):
                use = "used by" if real_path in state_files else "a disk of"
                proposal.reasons.append(f"{path} is also {use} {other}{hints.get(real_path, '')}")


def _name_leftovers(proposal: Proposal, users: DiskUsers) -> None:
    """Read-only images are never deleted, since another host or a later guest may need them."""
    name = proposal.guest.name
    proposal.warnings += [
        f"{image.source} is not deleted here, although only {name} uses it on this host"
        for image in proposal.images
        if not (image.is_own or image.method == SHARED or users.others(name, image.source))
    ]


def _check_is_another_host(connection: PeerConnection) -> None:
    if connection.hello()["boot"] == kernel_files.boot_id():
        raise Refused(f"{connection.host} is this host")


def _ask_destination(
    connection: PeerConnection,
    proposal: Proposal,
    guest: Manifest,
    sector: int,
    document: dict[str, Any] | None,
) -> None:
    host = connection.host
    _check_is_another_host(connection)
    read_only = [drive for drive in guest.drives if drive.is_local and not drive.writable]
    media = [drive.path for drive in read_only if not preflight_disks.is_two_tier(drive, guest)]
    found = proposal.reply = connection.call(
        "examine",
        guest.name,
        None,
        guest=guest.as_record(),
        mode=proposal.mode,
        volumes=proposal.destination_volumes,
        media=[] if proposal.uses_copier else media,
        images=proposal.image_records,
        encrypt=proposal.options.encrypt,
        used=proposal.used,
        sector=sector,
        via=proposal.options.via,
        policy=proposal.policy,
    )
    proposal.reasons += [f"on {host}: {reason}" for reason in found["reasons"]]
    proposal.warnings += [f"on {host}: {warning}" for warning in found["warnings"]]
    if not connection.has_channels:
        proposal.warnings.append(f"{host} has an older release, so {_older_lacks(proposal)}")
    elif proposal.options.via and proposal.options.encrypt:
        proposal.warnings.append("the disks are not encrypted on their way to and from the LUN")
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


def _older_lacks(proposal: Proposal) -> str:
    lacks = ["nothing is encrypted"]
    if proposal.mode == PLAIN and proposal.copied:
        lacks.append("the copies are not compared")
    if proposal.mode != PLAIN and proposal.guest.state != OFF:
        lacks.append("the guest depends on both hosts while its memory moves")
    return ", and ".join(lacks)
