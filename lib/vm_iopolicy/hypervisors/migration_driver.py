"""What moving a guest or its disks needs of a hypervisor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from vm_iopolicy.engine.findings import Finding
    from vm_iopolicy.policy.runtime.resolved import Policy

OFF, RUNNING, PAUSED = "off", "running", "paused"
# Stopped by an unfinished migration: part of a guest that arrives, or all of one that leaves.
IN_TRANSIT = "in transit"
# ssh with host keys checked and no questions asked. libvirt and xl run it too.
SSH = "/usr/libexec/vm-iopolicy/ssh"


class Drive(NamedTuple):
    name: str
    path: str  # Empty for an empty drive, and for storage that the hypervisor reaches by itself.
    format: str = "raw"
    removable: bool = False
    writable: bool = True
    shared: bool = False
    # Why another host could not take over the same blocks while the guest runs.
    unsafe: str | None = None

    @property
    def is_local(self) -> bool:
        return bool(self.path)


class Manifest(NamedTuple):
    """A guest as its source sees it. It goes over the wire and into both journals."""

    hypervisor: str
    name: str
    uuid: str | None
    state: str
    memory: int
    drives: list[Drive]  # Those that it runs with, and those that it would start with.
    ties: list[str]  # What binds it to this host. Each completes a sentence about the guest.
    details: dict[str, Any]  # The hypervisor's own.

    def as_record(self) -> dict[str, Any]:
        return {**self._asdict(), "drives": [drive._asdict() for drive in self.drives]}

    @classmethod
    def of(cls, record: dict[str, Any]) -> Manifest:
        drives = [Drive(**known(Drive, each)) for each in record["drives"]]
        return cls(**{**known(cls, record), "drives": drives})


class SendOptions(NamedTuple):
    host: str  # For ssh.
    address: str  # For the guest's memory, where the hypervisor has a stream of its own for it.
    bandwidth: int | None
    suspend: bool
    copied: list[str]  # Disks for the hypervisor to copy.


class Traffic(NamedTuple):
    done: int
    total: int


class SendResult(NamedTuple):
    sent: int | None  # Bytes.
    stopped_at: float | None  # By the monotonic clock.


class MigrationDriver(Protocol):
    hypervisor: str

    def names(self) -> list[str]: ...

    def portray(self, name: str) -> Manifest:
        """Raises Gone."""

    def state(self, name: str) -> str:
        """OFF also for a domain that is not defined."""

    def named_disks(self) -> list[tuple[str, str]]:
        """Return each domain's name with each path that it uses, for every hypervisor here."""

    def repoint(self, name: str, disk: str, device: str) -> None:
        """Has a stopped guest's disk use a block device with raw data."""

    def resized(self, name: str, device: str, size: int) -> None:
        """Tells a running guest."""

    # On the source.

    def obstacles(self, portrait: Manifest, suspend: bool, copying: bool) -> list[str]: ...

    def send(
        self, portrait: Manifest, passage: SendOptions, watch: Callable[[Traffic | None], bool]
    ) -> SendResult:
        """Leaves it paused on the destination. `watch` is called often, and cancels with False."""

    def may_run_on(self, name: str) -> bool:
        """During `send`: whether the hypervisor may have given up, and resumed the guest here."""

    def has_left(self, name: str) -> bool:
        """Whether a live `send` whose end was not seen has stopped the guest here for good."""

    def wake(self, portrait: Manifest) -> None:
        """Lets a guest run on that a failed migration has left stopped."""

    def remove(self, portrait: Manifest) -> None:
        """Its definition, and its autostart."""

    # On the destination.

    def spare_memory(self) -> int: ...

    def objections(self, portrait: Manifest, policy: Policy | None) -> list[str]: ...

    def expectations(self, portrait: Manifest, policy: Policy, device: str) -> list[Finding]:
        """How its policy would stand with its disks on this device. Raises Refused."""

    def make_ready(self, portrait: Manifest) -> None:
        """Just before the guest is sent."""

    def await_change(self, name: str, seconds: float) -> None:
        """Returns early when the domain's state may have changed."""

    def resume(self, name: str) -> None: ...

    def start(self, portrait: Manifest) -> None: ...

    # On both.

    def conceal(self, portrait: Manifest) -> None:
        """Keeps the guest from being started by hand, where no hook of ours could."""

    def install(self, portrait: Manifest) -> None:
        """Its definition, and its autostart. A concealed one comes back."""

    def reveal(self, portrait: Manifest) -> None: ...

    def destroy(self, name: str) -> None: ...


def known(shape: Any, record: dict[str, Any]) -> dict[str, Any]:
    """A later release may have added fields."""
    return {key: value for key, value in record.items() if key in shape._fields}
