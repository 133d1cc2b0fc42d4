"""Describes a guest as far as the engine needs to know it, whatever its hypervisor."""

from __future__ import annotations

from collections.abc import Callable

from vm_iopolicy.host.processes import Process
from vm_iopolicy.util.light_typing import NamedTuple

# Below this weight, a hypervisor whose threads block on the guest's requests stops answering.
LOWEST_SAFE_WEIGHT = 20


class Layer(NamedTuple):
    """One image of a backing chain, or the external data file of a qcow2 image."""

    path: str | None
    kind: str
    uri: str | None = None  # For network storage. It names only the server or the pool.

    @property
    def source(self) -> str | None:
        """The path or URI from which its datastores are found."""
        return self.path or self.uri


class GuestDisk(NamedTuple):
    name: str
    path: str | None  # None for an empty drive, and for storage that this kernel does not see.
    kind: str  # The hypervisor's word for the storage, for messages.
    removable: bool
    direct: bool  # Whether it bypasses the host's page cache.
    # Its commands go straight to the device, and bypass schedulers and I/O controllers.
    passthrough: bool = False
    format: str = "raw"
    data_store: Layer | None = None  # Where a qcow2 image keeps the data, if not in itself.
    direct_at_next_start: bool = False
    # Always false under Xen, where a loop device's thread does the cached reads.
    read_only: bool = False
    uri: str | None = None  # As in a Layer.
    backing: tuple[Layer, ...] = ()  # The data of the backing images that the definition lists.
    # The path and format of the last image that it lists, unless it says that the chain ends there.
    continues_in: tuple[str, str] | None = None
    size: int | None = None  # In bytes, if the hypervisor was asked because the disk is remote.

    @property
    def is_remote(self) -> bool:
        """Whether the hypervisor reaches the top image over a network by itself."""
        return self.kind == "network" or self.uri is not None

    @property
    def data(self) -> Layer:
        """The storage that the guest's reads and writes go to."""
        return self.data_store or Layer(self.path, self.kind, self.uri)

    def layers(self) -> list[Layer]:
        """Return all storage that the guest's requests can reach, from the top image down.

        Where the definition's chain stops, the rest is read from the images' headers.
        """
        listed = [self.data, *self.backing]
        if not self.continues_in or self.continues_in[1] != "qcow2":
            return listed
        from vm_iopolicy.host.block import images

        names = (data_file or image for image, data_file in images.chain(*self.continues_in))
        first, *rest = (
            Layer(name, "file") if images.is_local(name) else Layer(None, "network", name)
            for name in names
        )
        # The header may name a data file that the definition does not.
        if listed[-1].path == self.continues_in[0] != first.path:
            listed[-1] = first
        return listed + rest


class Bypass(NamedTuple):
    """Storage that the guest reaches in another way than through a disk of the hypervisor."""

    title: str
    path: str | None = None


class BlockJob(NamedTuple):
    """Work that the hypervisor itself does on one of a running guest's disks."""

    disk: str
    kind: str  # backup, pull backup, copy, commit or pull.
    bandwidth: int  # Its limit in bytes a second, or 0.
    done: int  # Bytes.


class PageRequirement(NamedTuple):
    """The hugepages that a guest needs. `size` is the page size in bytes."""

    size: int
    pages: int
    nodes: list[int] | None  # The NUMA nodes that the pages must be on. None allows any node.
    # The following fields are honoured as far as there is room.
    preferred: tuple[int, ...] = ()
    interleaved: bool = False  # An equal part belongs on each of `nodes`.
    # The guest will be bound to a node that is chosen only after the pages have been set aside.
    undecided: bool = False

    def relaxed(self) -> PageRequirement:
        """Return the requirement without its preferences."""
        return PageRequirement(self.size, self.pages, self.nodes)


class Guest(NamedTuple):
    name: str
    uuid: str  # The key of its claim in the ledger. It is not a UUID for Xen or for the host.
    disks: list[GuestDisk]
    process: Process | None = None
    scope: str | None = None  # The guest's own cgroup.
    group: str | None = None  # The group whose slice contains that cgroup.
    pid_file: str | None = None  # The file that will have its process id once it runs.
    # Whether the hypervisor's threads block on the guest's requests. It is called only for a weight
    # below LOWEST_SAFE_WEIGHT.
    sleeps_with_requests: Callable[[], bool] = bool
    # For a running guest that is not a process of this host, the processes that do its I/O now.
    io_processes: tuple[Process, ...] | None = None
    bypasses: tuple[Bypass, ...] = ()

    @property
    def running(self) -> bool:
        return bool(self.process) or self.io_processes is not None

    @property
    def workers(self) -> tuple[Process, ...]:
        """The processes that do the guest's I/O."""
        return (self.process,) if self.process else self.io_processes or ()
