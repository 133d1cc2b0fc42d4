"""Runs the destination's part of the preflight. It makes no lasting change."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Iterable, Iterator
from typing import Any

from vm_iopolicy.engine.findings import UNENFORCEABLE, unmet
from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.migration_driver import OFF, Manifest, MigrationDriver
from vm_iopolicy.migration import DIRECT, PLAIN, VIA, incoming_policy, via_lun
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration.image import MIRRORED, Image
from vm_iopolicy.migration.images import incoming
from vm_iopolicy.migration.images.disk_users import DiskUsers
from vm_iopolicy.migration.refusal_reasons import Reasons
from vm_iopolicy.policy import store
from vm_iopolicy.storage import (
    block_io,
    device_mapper,
    iscsi_initiator,
    iscsi_target,
    lvm,
    thin_pools,
    volumes,
    wireguard,
)
from vm_iopolicy.storage.iscsi_initiator import Link
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.units import round_size

PORTS = range(3260, 3270)


def examine(
    paths: Paths, driver: MigrationDriver, users: DiskUsers, request: dict[str, Any]
) -> dict[str, Any]:
    """Return the reasons to refuse the guest, and what the source must know about this host."""
    guest, mode, reasons = Manifest.of(request["guest"]), request["mode"], Reasons()
    policies = store.load(paths)
    address = policies.host.get("migration", {}).get("address") or _reached_at()
    found: dict[str, Any] = {"reasons": reasons, "address": address, "warnings": []}
    found |= {"port": None, "initiator": None, "policy": None, "memory": 0, "free": {}, "needs": {}}
    found["keeps_writes"] = True  # 0.4.0 does not say so, and the source then warns.
    found["own_policy"] = policies.has_local_files(guest.id)
    if other := journals.load(paths, guest.name):
        reasons.append(other.describe())
    device = policy = None
    with reasons.collecting_errors():
        device = _examine_volumes(guest, request, reasons, found)
    images = [Image.of(record) for record in request.get("images") or []]
    with reasons.collecting_errors():
        for image, filesystem, free in incoming.space_needed(images):
            _need(found, filesystem, image.allocated, free)
            if not image.is_own:
                found.setdefault("bases", {})[image.target] = filesystem, image.allocated
    with reasons.collecting_errors():
        reasons += _targets_in_use(guest, images, request["volumes"], users)
    device = device or next(filter(None, map(_nearest_path, images)), None)
    reasons += [
        f"{round_size(size)} is needed, and {name} has {round_size(found['free'][name])} free"
        for name, size in found["needs"].items()
        if size > found["free"][name]
    ]
    is_mirrored = any(image.method == MIRRORED for image in images)
    exports = is_mirrored or (mode == DIRECT and not images)
    with reasons.collecting_errors():
        found["port"] = _port(address, needed=exports)
    if exports:
        with reasons.collecting_errors():
            iscsi_target.check_installed()
    if is_mirrored and request["encrypt"]:
        with reasons.collecting_errors():
            wireguard.check_available()
    if mode == VIA:
        with reasons.collecting_errors():
            found["initiator"] = iscsi_initiator.own_name()
            via_lun.examine(paths, request["via"], request["used"], request["sector"])
    if guest.hypervisor != driver.hypervisor:
        reasons.append(f"it runs {driver.hypervisor} guests, and this is a {guest.hypervisor} one")
        return found
    with reasons.collecting_errors():
        if found["own_policy"]:
            policy = policies.resolve(guest.id)
        elif request["policy"]:
            policy = incoming_policy.preview_policy(paths, guest.id, request["policy"])
        found["policy"] = policy and policy.document()
    with reasons.collecting_errors():
        found["memory"] = driver.spare_memory()
        reasons += driver.incompatibilities(guest, policy)
    with reasons.collecting_errors():
        expected = driver.expected_findings(guest, policy, device) if policy and device else []
        # The disks do not exist yet, and `device` does not tell their size.
        expected = [finding for finding in expected if not finding.key.endswith(".per_gib")]
        unenforceable = [finding for finding in expected if finding.state == UNENFORCEABLE]
        blocking = unmet(unenforceable) if policy and policy.settings.get("strict") else []
        reasons += [f"the policy is strict, and {finding.describe()}" for finding in blocking]
        found["warnings"] += [each.describe() for each in unenforceable if each not in blocking]
    with reasons.collecting_errors():
        remote = driver.network_disks(guest) if policy and guest.state != OFF else []
        if policy and (device or remote):
            why = incoming_policy.overbooking(paths, guest.name, policy, device, remote)
            reasons += [why] if why else []
            found["minimums"] = incoming_policy.minimums_with_room(
                paths, guest.name, policy, device, remote
            )
    return found


def _targets_in_use(
    guest: Manifest, images: list[Image], new_volumes: Iterable[str], users: DiskUsers
) -> Iterator[str]:
    """A definition counts even if its file is missing, since it would then get the guest's."""
    targets = [image.target for image in images if image.is_written]
    for group, _, name in (full_name.partition("/") for full_name in new_volumes):
        targets += [f"/dev/{group}/{name}", f"/dev/mapper/{device_mapper.name_of(group, name)}"]
    if not images and guest.state != OFF:
        targets += guest.details.get("state_files", [])
    for target in dict.fromkeys(targets):
        for other in users.others(guest.name, target):
            yield f"{target} would be written, and {other} uses that path"


def _need(found: dict[str, Any], place: str, size: int, free: int) -> None:
    """Record that bytes are needed in a volume group, a thin pool or a filesystem."""
    found["needs"][place] = found["needs"].get(place, 0) + size
    found["free"][place] = free


def _nearest_path(image: Image) -> str | None:
    """Return a path on the storage that a disk would be on."""
    paths = (image.target, os.path.dirname(image.target)) if image.disk else ()
    return next((path for path in paths if os.path.exists(path)), None)


def _examine_volumes(
    guest: Manifest, request: dict[str, Any], reasons: Reasons, found: dict[str, Any]
) -> str | None:
    """Check the LVs that are to be created. Return a PV that would be used."""
    for path in request["media"]:
        if not os.path.exists(path):
            reasons.append(f"{path}, which the guest reads, is missing; copy it, or eject it")
    if not request["volumes"]:
        return None
    groups, present = lvm.HOST.groups(), lvm.HOST.volumes()
    if request["mode"] != PLAIN:
        name = volumes.group_name(guest.name)
        if lvm.HOST.scans_volumes():
            reasons.append(f"{volumes.SCANNING}; {volumes.STOP_SCANNING}")
        if (
            name in groups
            or kernel_files.exists(f"/dev/{name}")
            or volumes.find(guest.name, present)
        ):
            reasons.append(f"there already is a volume group {name}")
    device = None
    for position, (full_name, volume) in enumerate(request["volumes"].items()):
        is_outer = request["mode"] != PLAIN and not position
        if not (group := groups.get(full_name.partition("/")[0])):
            hint = f"; name another with {'--vg' if is_outer else '--map'}"
            reasons.append(f"there is no volume group {full_name.partition('/')[0]}{hint}")
            continue
        device, pool = group.devices[0], f"{group.name}/{volume.get('pool')}"
        if thin := thin_pools.find(pool, present):
            _need(found, pool, volume["allocated"], thin_pools.free(pool))
            # Zeros that the copy skips would turn into old data when their chunk is first written.
            reasons += filter(None, [thin_pools.zeroing_problem(thin)])
        else:
            _need(found, group.name, group.rounded(volume["size"]), group.free)
            if volume.get("pool"):
                found["warnings"].append(
                    f"there is no thin pool {pool}, so {full_name} will be fully allocated; "
                    "--map can name another"
                )
        if any(volume.full_name == full_name for volume in present):
            reasons.append(f"the logical volume {full_name} exists")
        if not is_outer and group.rounded(volume["size"]) != volume["size"]:
            reasons.append(f"the extents of {group.name} cannot make up the size of {full_name}")
        for physical in group.devices:
            if (sector := block_io.sector_size(physical)) != volume["sector"]:
                reasons.append(
                    f"{physical} has {sector}-byte sectors, and the guest has {volume['sector']}"
                )
    return device


def _reached_at() -> str:
    """Return the local address of the ssh connection from the source."""
    words = os.environ.get("SSH_CONNECTION", "").split()
    return words[2] if len(words) == 4 else ""


def _port(address: str, needed: bool) -> int | None:
    """Choose the first port that no other program has. LIO's targets can share a port."""
    hint = "set migration.address in its host.yaml"
    if not address:
        raise Refused("the host cannot find out its own address", hint)
    for port in PORTS:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                trial.bind((address, port if needed else 0))
                return port
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise Refused(f"{address} is not an address of the host", hint) from None
        if iscsi_target.has_portal(Link(address, port, "", 0, {}).portal):
            return port
    raise Refused(f"the ports {PORTS[0]} to {PORTS[-1]} of {address} are all in use")
