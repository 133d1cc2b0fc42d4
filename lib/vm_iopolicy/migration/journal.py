"""Each host's record of an unresolved migration. A change is on disk before the host acts on it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from vm_iopolicy.hypervisors.migration_driver import Manifest, Renames
from vm_iopolicy.migration import PLAIN
from vm_iopolicy.migration.image import MIRRORED, Image
from vm_iopolicy.storage.iscsi_initiator import Link
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

# Version 2 adds `images`. A journal without them is written as version 1, which 0.4.0 can read.
VERSION = 2
FOLDER = "migrations"
SOURCE, DESTINATION = "source", "destination"


@dataclass
class Journal:
    """The field names are a stored format."""

    id: str
    role: str
    peer: str
    mode: str
    guest: dict[str, Any]  # A Manifest.
    options: dict[str, Any]
    # This host's outer LV and then its plain LVs, by VG/LV, with a size and on the source a uuid.
    volumes: dict[str, dict[str, Any]]
    # On the source, the results of the preflight: the destination's volumes, address and port,
    # this host's initiator name, the disks that the hypervisor is to copy, and the Renames.
    terms: dict[str, Any] = field(default_factory=dict)
    step: str = "prepare"
    link: list[Any] | None = None  # An iscsi_initiator.Link.
    labels: list[str] = field(default_factory=list)  # The PV UUIDs that we have put on that LUN.

    # Where the data is (LOCAL or LUN), and its LVM metadata. Writing these two commits a copy.
    place: str | None = None
    layout: str | None = None
    # The copy in progress: `to` is its place, `uuid` its PV, and `moved` its new layout.
    hop: dict[str, Any] | None = None
    # The layout of this host's own copy at the commit. It is used if the other host is lost.
    fallback: str | None = None

    peer_boot: str | None = None  # The destination's boot id at the time of the export.
    offered: bool = False  # The destination may hold the guest's memory.
    sent: bool = False  # The destination has all memory, and the guest has not run here since.
    taken: bool = False  # The guest belongs to the destination.
    surrendered: bool = False  # The destination may have begun to wipe the LUN.
    evicted: bool = False  # We ended a guest that was meant to be running.
    released: bool = False  # The guest stays, and only the destination needs cleaning up.

    # Each is an Image. It is None for a migration without our copier, as in version 1.
    images: list[dict[str, Any]] | None = None

    @property
    def uses_copier(self) -> bool:
        return self.images is not None

    @property
    def image_list(self) -> list[Image]:
        return [Image.of(record) for record in self.images or []]

    @property
    def is_mirrored(self) -> bool:
        return any(image.method == MIRRORED for image in self.image_list)

    @property
    def renames(self) -> Renames:
        return Renames(*self.terms.get("renames", ({}, {})))

    @property
    def outer(self) -> str:
        """The VG/LV of the two-tier volume. It is empty if the guest has none."""
        return "" if self.mode == PLAIN else next(iter(self.volumes))

    @property
    def manifest(self) -> Manifest:
        return Manifest.of(self.guest)

    @property
    def name(self) -> str:
        return str(self.guest["name"])

    def advice(self) -> str:
        """Return the commands that resolve the migration."""
        where = "" if self.role == SOURCE else f" on {self.peer}"
        return f"run{where}: vm-iopolicy migrate --resume {self.name}, or --abort {self.name}"

    def describe(self) -> str:
        way = "to" if self.role == SOURCE else "from"
        return f"its migration {way} {self.peer} is unresolved; {self.advice()}"


def load(paths: Paths, name: str) -> Journal | None:
    return _read(paths.record(FOLDER, name))


def everything(paths: Paths) -> list[Journal]:
    """Return the journals of all unresolved migrations on this host."""
    return [journal for path in paths.records(FOLDER) if (journal := _read(path))]


def begin(paths: Paths, journal: Journal) -> None:
    with files.Lock(paths.in_state("locks", FOLDER)):
        if other := load(paths, journal.name):
            raise Refused(f"{journal.name}: {other.describe()}")
        check_lun_is_free(paths, journal.link)
        save(paths, journal)


def check_lun_is_free(paths: Paths, link: list[Any] | None) -> None:
    """Refuse a LUN that another migration uses. Its cleanup would end this one's session."""
    for other in everything(paths) if link else ():
        if link and other.link and Link(*other.link).target == Link(*link).target:
            raise Refused(f"the LUN is still that of {other.name}: {other.describe()}")


def save(paths: Paths, journal: Journal) -> None:
    # Only root may read it: it holds the definition, with any passwords, and the LUN's secrets.
    path = paths.record(FOLDER, journal.name)
    is_first = not os.path.isdir(os.path.dirname(path))
    record, version = dict(vars(journal)), VERSION
    if not journal.uses_copier:
        del record["images"]
        version = 1
    files.write_record(path, version, record, mode=0o600)
    if is_first:
        files.flush_folder(paths.state)


def delete(paths: Paths, name: str) -> None:
    files.remove_durably(paths.record(FOLDER, name))


def _read(path: str) -> Journal | None:
    record = files.read_record(path, VERSION, oldest=1)
    return Journal(**record) if record else None
