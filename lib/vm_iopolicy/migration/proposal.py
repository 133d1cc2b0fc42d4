"""A proposed migration, with all that the preflight has found out about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from vm_iopolicy.hypervisors.migration_driver import Manifest, Renames
from vm_iopolicy.migration import PLAIN
from vm_iopolicy.migration.image import BY_QEMU, MIRRORED, Image
from vm_iopolicy.migration.options import Options
from vm_iopolicy.migration.refusal_reasons import Reasons
from vm_iopolicy.storage import block_io, lvm, thin_pools, volumes
from vm_iopolicy.util.errors import Refused

Volumes = dict[str, dict[str, Any]]


def same_target(first: str, second: str, target: str) -> Refused:
    return Refused(
        f"{first} and {second} would both become {target}",
        "choose another place for one of them with --map",
    )


@dataclass
class Proposal:
    guest: Manifest
    options: Options
    mode: str = PLAIN
    # False with --via, and for a destination with release 0.4.0. There are then no `images`.
    uses_copier: bool = True
    reasons: Reasons = field(default_factory=Reasons)
    also_refused_by: list[str] = field(default_factory=list)  # Other hosts of `migrate --all`.
    warnings: list[str] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    renames: Renames = field(default_factory=lambda: Renames({}, {}))
    used_mappings: dict[str, str] = field(default_factory=dict)
    # The LVs to delete here at the end, and those to create there. A two-tier volume comes first.
    source_volumes: Volumes = field(default_factory=dict)
    destination_volumes: Volumes = field(default_factory=dict)
    volume_origins: dict[str, str] = field(default_factory=dict)  # The path here of each new LV.
    used: int = 0  # Bytes to copy.
    plain_disks: list[str] = field(default_factory=list)  # What QEMU copies without `images`.
    initiator: str | None = None
    policy: dict[str, str] | None = None  # The policy files to send with the guest.
    reply: dict[str, Any] = field(default_factory=dict)  # The destination's reply to `examine`.

    @property
    def copied(self) -> list[str]:
        """The disks that the hypervisor copies."""
        tops = [image.disk for image in self.images if image.method == BY_QEMU and image.disk]
        return tops or self.plain_disks

    @property
    def is_mirrored(self) -> bool:
        return any(image.method == MIRRORED for image in self.images)

    @property
    def image_records(self) -> list[dict[str, Any]] | None:
        return [image._asdict() for image in self.images] if self.uses_copier else None

    def refusal(self) -> Refused:
        hosts = " or ".join([self.options.host, *self.also_refused_by])
        head = f"{self.guest.name} cannot move to {hosts}:"
        return Refused("\n  ".join([head, *dict.fromkeys(self.reasons)]))

    def add_volume(
        self,
        volume: lvm.Volume,
        group: str,
        pool: str | None,
        present: list[lvm.Volume],
        is_own: bool = True,
    ) -> None:
        """Add an LV to copy into this group, and into this thin pool if one is given."""
        target = f"{group}/{volume.name}"
        if (first := self.volume_origins.setdefault(target, volume.path)) != volume.path:
            raise same_target(first, volume.path, f"/dev/{target}")
        wanted: dict[str, Any] = {"size": volume.size, "sector": block_io.sector_size(volume.path)}
        if pool:
            wanted |= {"pool": pool, "allocated": thin_pools.allocated(volume)}
        self.destination_volumes[target] = wanted
        if volume.is_redundant:
            self.warnings.append(
                f"{volume.full_name} is a RAID volume, and its copy will be linear"
            )
        if not is_own:
            return
        self.source_volumes[volume.full_name] = {"size": volume.size, "uuid": volume.uuid}
        for other in volumes.snapshots(volume, present):
            self.reasons.append(
                f"{volume.full_name} has the snapshot {other.name}, which would be left behind"
            )
