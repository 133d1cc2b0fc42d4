"""All that the checks know of a host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from vm_iopolicy.engine.guest import PageRequirement

T = TypeVar("T")

LIBVIRT, XEN = "libvirt", "Xen"
# How a disk reaches its guest, besides the names of emulated buses.
VIRTIO_BLK, VIRTIO_SCSI, XEN_PV, XEN_EMULATED = "virtio-blk", "virtio-scsi", "Xen PV", "emulated"
SCHEDULER, READ_AHEAD = "scheduler", "read-ahead"


class Unknown(Exception):
    """Stands in for a fact that could not be had, and says why."""

    def __init__(self, reason: str, hint: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.hint = hint


def known(fact: T | Unknown) -> T:
    if isinstance(fact, Unknown):
        raise fact
    return fact


class Disk(NamedTuple):
    """Never a CD-ROM or a floppy."""

    name: str
    path: str | None  # None for storage that this kernel does not see.
    bus: str
    format: str = "raw"
    cache: str = "none"
    writable: bool = True
    shared: bool = False
    is_lun: bool = False
    is_vhost_user: bool = False
    has_iothread: bool = False
    has_read_ahead_policy: bool = False


class Attachment(NamedTuple):
    kind: str  # bridge, interface or network
    name: str


class Shape(NamedTuple):
    """A guest as it runs, or as it would start."""

    vcpus: int
    memory: int
    disks: tuple[Disk, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    iothreads: int = 0
    pages: tuple[PageRequirement, ...] = ()
    runs_our_script: bool = True


class Guest(NamedTuple):
    name: str
    uuid: str | None
    hypervisor: str
    live: Shape | None
    stored: Shape | None
    autostart: bool = False
    is_strict: bool = False
    is_favoured: bool = False  # Its policy gives it a minimum, or more than the default weight.
    gigantic: tuple[PageRequirement, ...] = ()  # The 1 GiB pages that its next start asks for.

    @property
    def shapes(self) -> list[Shape]:
        """The one that counts now comes first."""
        return [shape for shape in (self.live, self.stored) if shape]


class Hypervisor(NamedTuple):
    guests: list[Guest]
    cpus: int
    memory: int  # All that guests could have, in bytes.
    unreadable: tuple[str, ...] = ()  # Why some guests are not listed.
    networks: frozenset[str] = frozenset()  # libvirt's, of those that are started.


class Backing(NamedTuple):
    kind: str  # block, file or missing
    is_local: bool = True
    read_ahead: int | None = None  # KiB, of a device that is the guest's own.
    volumes: tuple[str, ...] = ()  # The ids of the logical volumes beneath it.
    devices: tuple[str, ...] = ()  # The kernel's names of its own device and the disks beneath.
    direct_writes_are_safe: bool = True  # Not so on btrfs with checksums, under an older kernel.


class Pool(NamedTuple):
    name: str
    chunk: int
    zeroes: bool


class Volume(NamedTuple):
    group: str
    extent: int
    pool: Pool | None = None


class Script(NamedTuple):
    path: str
    exists: bool
    executable: bool


class Unit(NamedTuple):
    active: str  # systemd's ActiveState
    enabled: str  # and its UnitFileState.


class Loading(NamedTuple):
    """Of one driver's hooks in the running libvirtd. Times are seconds since the epoch."""

    folder: str
    installed: float  # Since when the driver has had some hook.
    noticed: float  # When the daemon last started, reloaded or called ours.
    is_on_record: bool = True  # Whether the journal reaches back to `installed`.


class Confinement(NamedTuple):
    profile: str
    denied: tuple[tuple[str, str], ...]  # Each path that it may not run, and what that links to.


class Rival(NamedTuple):
    """Something else sets a device's scheduler or read-ahead."""

    source: str  # A rule's file and line, or a profile's name.
    device: str
    title: str  # The device as an administrator knows it.
    setting: str
    value: str | None  # None where only running it would tell. A leading > means "at least".


class Wish(NamedTuple):
    """A policy sets a device's scheduler or read-ahead."""

    domain: str
    device: str
    setting: str
    value: str


class Memory(NamedTuple):
    pooled: int  # Bytes in hugepage pools, which other memory cannot use.
    nodes: dict[int, int]  # Bytes, by NUMA node.
    has_gigantic: bool
    command_line: str


class Interfaces(NamedTuple):
    names: frozenset[str]
    bridges: frozenset[str]


@dataclass(frozen=True)
class Facts:
    is_root: bool
    is_dom0: bool
    has_xen: bool  # Installed, though perhaps not booted.
    hypervisors: dict[str, Hypervisor | Unknown]
    hooks: list[Script] | Unknown | None  # None, here and in the next two: no libvirtd is in use.
    loading: list[Loading] | Unknown | None
    confinement: Confinement | Unknown | None  # Also None for a libvirtd that is not confined.
    xen_scripts: list[Script] | Unknown
    service: Unit | Unknown
    paused: str | None  # Since when.
    controllers: frozenset[str] | Unknown | None  # None without cgroup v2.
    problems: list[str] | Unknown  # Of the policy files.
    backings: dict[str, Backing | Unknown]  # By path.
    volumes: dict[str, Volume] | Unknown  # By id.
    udev: list[Rival] | Unknown
    tuned: list[Rival] | Unknown
    wishes: list[Wish] | Unknown
    interfaces: Interfaces | Unknown
    memory: Memory | Unknown
    mitigations: dict[str, str] | Unknown  # By vulnerability.

    @property
    def guests(self) -> list[Guest]:
        return guests_of(self.hypervisors)


def guests_of(hypervisors: dict[str, Hypervisor | Unknown]) -> list[Guest]:
    seen = (each for each in hypervisors.values() if isinstance(each, Hypervisor))
    return sorted((guest for each in seen for guest in each.guests), key=lambda guest: guest.name)
