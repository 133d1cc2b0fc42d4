"""What the engine needs to know of a guest, whatever its hypervisor."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from vm_iopolicy.host.processes import Process

# Below this, a hypervisor that sleeps with the guest's requests stops answering.
LOWEST_SAFE_WEIGHT = 20


class DataStore(NamedTuple):
    """Where a qcow2 image keeps the guest's data, when that is not the image itself."""

    path: str | None
    kind: str


class GuestDisk(NamedTuple):
    name: str
    path: str | None  # None for an empty drive, and for storage that this kernel does not see.
    kind: str  # The hypervisor's word for the storage, for messages.
    removable: bool
    direct: bool  # Whether it bypasses the host's page cache.
    passthrough: bool = False  # Its commands go to the device past schedulers and controllers.
    format: str = "raw"
    data_store: DataStore | None = None
    direct_at_next_start: bool = False
    read_only: bool = False  # Not set under Xen, where a loop device's thread does cached reads.

    @property
    def data(self) -> DataStore:
        """Where the guest's reads and writes go."""
        return self.data_store or DataStore(self.path, self.kind)


class Bypass(NamedTuple):
    """Storage that the guest reaches by other means than a disk of the hypervisor's."""

    title: str
    path: str | None = None


class PageRequirement(NamedTuple):
    size: int
    pages: int
    nodes: list[int] | None  # Where the pages must be. None: any.
    # The rest is honoured as far as there is room.
    preferred: tuple[int, ...] = ()
    interleaved: bool = False  # An equal part belongs on each of `nodes`.
    undecided: bool = False  # The guest is bound to a node that is chosen after we have reserved.

    def relaxed(self) -> PageRequirement:
        return PageRequirement(self.size, self.pages, self.nodes)


class Guest(NamedTuple):
    name: str
    uuid: str  # Or whatever else names its claim in the ledger.
    disks: list[GuestDisk]
    process: Process | None = None
    scope: str | None = None  # Its own cgroup.
    group: str | None = None  # The group whose slice holds that cgroup.
    pid_file: str | None = None  # Where its process will be named, once there is one.
    sleeps_with_requests: Callable[[], bool] = bool  # Asked only of a very low weight.
    # For a running guest that is no process of this host: those that do its I/O just now.
    io_processes: tuple[Process, ...] | None = None
    bypasses: tuple[Bypass, ...] = ()

    @property
    def running(self) -> bool:
        return bool(self.process) or self.io_processes is not None

    @property
    def workers(self) -> tuple[Process, ...]:
        return (self.process,) if self.process else self.io_processes or ()
