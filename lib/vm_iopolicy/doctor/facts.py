"""The records that describe a host. They are all that doctor's checks know about it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from vm_iopolicy.engine.guest import GuestDisk, PageRequirement
from vm_iopolicy.policy.runtime.domain_id import DomainId

T = TypeVar("T")

LIBVIRT, XEN = "libvirt", "Xen"
# Values of DiskFacts.bus. An emulated bus under libvirt has its own name, such as IDE.
VIRTIO_BLK, VIRTIO_SCSI, XEN_PV, XEN_EMULATED = "virtio-blk", "virtio-scsi", "Xen PV", "emulated"
SCHEDULER, READ_AHEAD = "scheduler", "read-ahead"


class Unknown(Exception):
    """Takes the place of a fact that could not be read, and says why."""

    def __init__(self, reason: str, hint: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.hint = hint


def known(fact: T | Unknown) -> T:
    """Return the fact. If it is unknown, raise that, which marks the check as not completed."""
    if isinstance(fact, Unknown):
        raise fact
    return fact


class DiskFacts(NamedTuple):
    """One of a guest's disks. CD-ROMs and floppies are left out."""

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
    described: GuestDisk | None = None  # The engine's description, which has the backing chain.
    is_qdisk: bool = False


class Attachment(NamedTuple):
    """What one of a guest's network interfaces is connected to."""

    kind: str  # bridge, interface or network
    name: str


class MatchFacts(NamedTuple):
    """Where the policy files and the guests no longer fit together."""

    lost: tuple[tuple[str, str], ...] = ()  # A domain, and what it has lost.
    unmatched: tuple[
        tuple[str | None, str], ...
    ] = ()  # A domain or None, and what matches nothing.


class GuestConfig(NamedTuple):
    """A guest's configuration: either the live one, or the one for its next start."""

    vcpus: int
    memory: int
    disks: tuple[DiskFacts, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    iothreads: int = 0
    pages: tuple[PageRequirement, ...] = ()
    runs_our_script: bool = True


class GuestFacts(NamedTuple):
    name: str
    uuid: str | None
    hypervisor: str
    live: GuestConfig | None
    stored: GuestConfig | None
    autostart: bool = False
    is_strict: bool = False
    has_io_priority: bool = False  # It has a minimum, or more than the default weight.
    has_weight: bool = False  # Whether its policy states a weight or a minimum.
    pages_1g: tuple[PageRequirement, ...] = ()  # The 1 GiB pages that its next start asks for.
    id: DomainId | None = None

    @property
    def configs(self) -> list[GuestConfig]:
        """Return the live and the stored configuration, in that order, where they exist."""
        return [config for config in (self.live, self.stored) if config]


class HypervisorFacts(NamedTuple):
    guests: list[GuestFacts]
    cpus: int
    memory: int  # The bytes that are available to all guests together.
    unreadable: tuple[str, ...] = ()  # Why some guests are not listed.
    networks: frozenset[str] = frozenset()  # The libvirt networks that are started.


class StorageFacts(NamedTuple):
    """The file or device that holds a guest's disk."""

    kind: str  # block, file or missing
    is_local: bool = True
    read_ahead: int | None = None  # In KiB. Set only if the guest has the whole device.
    volumes: tuple[str, ...] = ()  # The ids of the logical volumes beneath it.
    devices: tuple[str, ...] = ()  # Kernel names of the device and of the disks beneath it.
    direct_writes_are_safe: bool = True  # False on btrfs with checksums, on older kernels.
    has_direct_io: bool = True
    reaches_its_disks: bool = True  # Whether the controllers of `devices` see the guest's I/O.
    has_one_writer: bool = False  # True on shared LUKS and thin pools, where iocost does not help.


class DatastoreFacts(NamedTuple):
    unmatched: list[tuple[str, str]]  # An entry's name, and a path or URI that no guest uses.
    overlaps: list[tuple[str, str, str]]  # Two entries' names, and a datastore that both match.


class ThinPool(NamedTuple):
    name: str
    chunk: int
    zeroes: bool


class VolumeFacts(NamedTuple):
    group: str
    extent: int
    pool: ThinPool | None = None


class ScriptFile(NamedTuple):
    path: str
    exists: bool
    executable: bool


class UnitState(NamedTuple):
    active: str  # systemd's ActiveState
    enabled: str  # systemd's UnitFileState


class HookLoading(NamedTuple):
    """Shows whether libvirtd has loaded one driver's hooks. Times are seconds since the epoch."""

    folder: str
    installed: float  # When the driver's first hook was installed.
    noticed: float  # When libvirtd last started, was reloaded, or called our hook.
    is_on_record: bool = True  # Whether the journal reaches back to `installed`.


class Confinement(NamedTuple):
    """The AppArmor profile that confines libvirtd."""

    profile: str
    denied: tuple[tuple[str, str], ...]  # Each path that libvirtd may not run, with its target.


class ExternalSetting(NamedTuple):
    """A scheduler or read-ahead that udev or tuned sets on a device."""

    source: str  # A rule's file and line, or a profile's name.
    device: str
    title: str  # The device as an administrator knows it.
    setting: str
    value: str | None  # None if it is computed at run time. A leading > means "at least".


class PolicySetting(NamedTuple):
    """A scheduler or read-ahead that a policy sets on a device."""

    domain: str
    device: str
    setting: str
    value: str


class UnmetSetting(NamedTuple):
    """A setting of a policy that is drifted or unenforceable."""

    domain: str | None  # None for a setting of a physical disk or of a group's host jobs.
    key: str
    description: str
    is_drifted: bool = False
    is_unknown: bool = False  # The domain could not be examined, and `description` says why.


class MemoryFacts(NamedTuple):
    pooled: int  # Bytes in hugepage pools, which other memory cannot use.
    nodes: dict[int, int]  # Bytes, by NUMA node.
    has_1g_pages: bool
    command_line: str


class Interfaces(NamedTuple):
    names: frozenset[str]
    bridges: frozenset[str]


@dataclass(frozen=True)
class Facts:
    is_root: bool
    is_dom0: bool
    has_xen: bool  # Xen is installed. The host may have booted without it.
    hypervisors: dict[str, HypervisorFacts | Unknown]
    hooks: list[ScriptFile] | Unknown | None  # This and the next two are None without libvirtd.
    loading: list[HookLoading] | Unknown | None
    confinement: Confinement | Unknown | None  # Also None for a libvirtd that is not confined.
    xen_scripts: list[ScriptFile] | Unknown
    service: UnitState | Unknown
    paused: str | None  # When the pause began.
    controllers: frozenset[str] | Unknown | None  # None without cgroup v2.
    problems: list[str] | Unknown  # The errors in the policy files.
    unmet_settings: list[UnmetSetting] | Unknown
    uncalibrated: frozenset[str] | Unknown  # The physical disks that `calibrate` would help.
    backings: dict[str, StorageFacts | Unknown]  # By path.
    datastores: DatastoreFacts | Unknown
    volumes: dict[str, VolumeFacts] | Unknown  # By id.
    udev: list[ExternalSetting] | Unknown
    tuned: list[ExternalSetting] | Unknown
    policy_settings: list[PolicySetting] | Unknown
    interfaces: Interfaces | Unknown
    memory: MemoryFacts | Unknown
    mitigations: dict[str, str] | Unknown  # By vulnerability.
    matches: MatchFacts | Unknown

    @property
    def guests(self) -> list[GuestFacts]:
        return guests_of(self.hypervisors)


def guests_of(hypervisors: dict[str, HypervisorFacts | Unknown]) -> list[GuestFacts]:
    seen = (each for each in hypervisors.values() if isinstance(each, HypervisorFacts))
    return sorted((guest for each in seen for guest in each.guests), key=lambda guest: guest.name)
