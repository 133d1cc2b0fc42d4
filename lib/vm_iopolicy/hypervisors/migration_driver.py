"""The interface that a hypervisor provides for migrations and for two-tier volumes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from vm_iopolicy.policy.runtime.domain_id import DomainId

if TYPE_CHECKING:
    from vm_iopolicy.engine.findings import Finding
    from vm_iopolicy.engine.guest import GuestDisk
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.util.byte_streams import Duplex

OFF, RUNNING, PAUSED = "off", "running", "paused"
# The state of a guest that an unfinished migration has stopped, on the source or the destination.
IN_TRANSIT = "in transit"
# A wrapper for ssh that checks host keys and never prompts. libvirt and xl run it too.
SSH = "/usr/libexec/vm-iopolicy/ssh"


class Drive(NamedTuple):
    """One disk or removable drive in a manifest."""

    name: str
    path: str  # Empty for an empty drive, and for storage that the hypervisor reaches by itself.
    format: str = "raw"
    removable: bool = False
    writable: bool = True
    shared: bool = False
    # Why another host could not take over the same blocks while the guest runs.
    unsafe: str | None = None
    is_live: bool = True  # False if only the stored definition has it.
    # The path and the format of each image beneath it, from the top down. The path is empty for an
    # image on a server, and the format is empty if nothing records it.
    backing: Sequence[Sequence[str]] = ()
    pool: str | None = None  # The libvirt storage pool in which it is a volume.
    backing_pools: Sequence[str | None] = ()  # The same for the first images of `backing`.
    is_encrypted: bool = False  # The hypervisor decrypts it for the guest.

    @property
    def is_local(self) -> bool:
        return bool(self.path)

    @property
    def pools(self) -> dict[str, str]:
        """The storage pool for the path of each of its images that is given as a pool's volume."""
        paths = [self.path, *(path for path, _ in self.backing)]
        pairs = zip(paths, [self.pool, *self.backing_pools], strict=False)
        return {path: pool for path, pool in pairs if pool}


class Manifest(NamedTuple):
    """The source's description of a guest. It is sent to the peer and stored in both journals."""

    hypervisor: str
    name: str
    uuid: str | None
    state: str
    memory: int
    drives: list[Drive]  # The drives of the running guest and of its stored definition.
    # Why the guest cannot leave this host, as phrases that follow its name: "has snapshots".
    ties: list[str]
    details: dict[str, Any]  # Only the hypervisor's driver knows its keys, apart from "tags".

    @property
    def id(self) -> DomainId:
        return DomainId(self.name, self.uuid, lambda: self.details.get("tags", []))

    def as_record(self) -> dict[str, Any]:
        return {**self._asdict(), "drives": [drive._asdict() for drive in self.drives]}

    @classmethod
    def of(cls, record: dict[str, Any]) -> Manifest:
        drives = [Drive(**known_fields(Drive, drive)) for drive in record["drives"]]
        return cls(**{**known_fields(cls, record), "drives": drives})


class Renames(NamedTuple):
    """What has another name on the destination. Each mapping goes from the old to the new name."""

    paths: Mapping[str, str]
    names: Mapping[str, str]  # Of storage pools, bridges and networks.


class Handover(Protocol):
    """Connects the hypervisor to the destination, and checks the disks at the right moments."""

    def carry_memory(self, qemu: Duplex, socket: str) -> None:
        """Join this connection to a UNIX socket on the destination, until it ends."""

    def carry_disk(self, qemu: Duplex, socket: str, exports: Mapping[str, str]) -> None:
        """Do the same for NBD. `exports` has the guest's disk for the name of each export."""

    def run(self, *command: str) -> Duplex:
        """Start a command on the destination, and return its input and output."""

    def before_memory(self) -> None:
        """Called once the hypervisor has copied its disks. If this raises, the guest stays."""

    def when_stopped(self) -> None:
        """Called once all memory is sent. If this raises, the guest resumes on the source."""

    def when_released(self) -> None:
        """Called once the guest will not resume on the source, if it is on the destination."""


class SendOptions(NamedTuple):
    host: str  # For ssh.
    address: str  # For the guest's memory, where the hypervisor has a stream of its own for it.
    bandwidth: int | None
    suspend: bool
    copied: list[str]  # Disks for the hypervisor to copy.
    handover: Handover | None = None  # None for a destination with release 0.4.0.
    renames: Renames = Renames({}, {})
    max_downtime: float | None = None  # Seconds.
    link_timeout: int = 0  # The destination may be silent for at least this many seconds.


class Traffic(NamedTuple):
    """The bytes that the hypervisor has sent, and the bytes that it expects to send."""

    done: int
    total: int
    is_first_pass: bool  # Whether it has yet to copy some part of the disks for the first time.


class SendResult(NamedTuple):
    sent: int | None  # Bytes.
    stopped_at: float | None  # When the guest stopped running here, by time.monotonic().


class MigrationDriver(Protocol):
    hypervisor: str

    def names(self) -> list[str]: ...

    def describe_guest(self, name: str) -> Manifest:
        """Return the guest's manifest. Raise Gone if there is no such guest."""

    def state(self, name: str) -> str:
        """Return OFF, RUNNING, PAUSED or IN_TRANSIT. An unknown domain is OFF."""

    def named_disks(self) -> list[tuple[str, str]]:
        """Return each domain's name with each path that it uses, for every hypervisor here."""

    def set_disk_device(self, name: str, disk: str, device: str) -> None:
        """Change a stopped guest's definition so that the disk uses this raw block device."""

    def notify_resize(self, name: str, device: str, size: int) -> None:
        """Tell a running guest that the device has grown."""

    # On the source.

    def obstacles(self, guest: Manifest, suspend: bool, copying: bool) -> list[str]:
        """Return why the guest cannot be sent, as phrases that follow its name."""

    def names_on_host(self, guest: Manifest) -> set[str]:
        """Return the names of the storage pools, bridges and networks that can be renamed."""

    def renamed(self, guest: Manifest, renames: Renames) -> Manifest:
        """Return the manifest as the destination is to have it."""

    def trim(self, name: str) -> None:
        """Ask the running guest to discard the free space of its filesystems."""

    def send(
        self, guest: Manifest, options: SendOptions, watch: Callable[[Traffic | None], bool]
    ) -> SendResult:
        """Send the guest, and leave it paused on the destination.

        `watch` is called often. If it returns False, the transfer is cancelled.
        """

    def may_have_resumed(self, name: str) -> bool:
        """During `send`, whether the hypervisor may have given up and resumed the guest here."""

    def has_left(self, name: str) -> bool:
        """Whether an interrupted live `send` has stopped the guest here permanently."""

    def wake(self, guest: Manifest) -> None:
        """Resume a guest that a failed migration has left stopped."""

    def remove(self, guest: Manifest) -> None:
        """Delete the guest's definition and its autostart setting."""

    # On the destination.

    def spare_memory(self) -> int: ...

    def incompatibilities(self, guest: Manifest, policy: Policy | None) -> list[str]:
        """Return why this host could not run the guest."""

    def expected_findings(self, guest: Manifest, policy: Policy, device: str) -> list[Finding]:
        """Predict the findings with the guest's disks on this device, or raise Refused."""

    def network_disks(self, guest: Manifest) -> list[GuestDisk]:
        """Return the disks that stay on their servers, and on which this host can steer it."""

    def pool_folder(self, pool: str) -> str | None:
        """Return the folder of a storage pool's volumes, or None if the pool is not started."""

    def prepare_to_receive(self, guest: Manifest) -> None:
        """Prepare this host, just before the guest is sent."""

    def stop_receiving(self, guest: Manifest) -> None:
        """Remove what `prepare_to_receive` has made."""

    def await_change(self, name: str, seconds: float) -> None:
        """Wait for this long, or until the domain's state may have changed."""

    def resume(self, name: str) -> None: ...

    def start(self, guest: Manifest) -> None: ...

    # On both.

    def hide_config(self, guest: Manifest) -> None:
        """Prevent a manual start of the guest, where our hooks could not refuse it."""

    def install(self, guest: Manifest) -> None:
        """Store the guest's definition and autostart setting. A hidden config is restored."""

    def unhide_config(self, guest: Manifest) -> None:
        """Undo `hide_config`."""

    def destroy(self, name: str) -> None: ...


def known_fields(named_tuple: Any, record: dict[str, Any]) -> dict[str, Any]:
    """Return the record's fields that the named tuple has. A later release may add others."""
    return {key: value for key, value in record.items() if key in named_tuple._fields}
