"""Reads and resizes each NUMA node's hugepage pools, and finds the memory that is left for them."""

from __future__ import annotations

from vm_iopolicy.host import kernel_files
from vm_iopolicy.util import cpulist, units
from vm_iopolicy.util.knob import Knob, Value
from vm_iopolicy.util.light_typing import NamedTuple

NODES = "/sys/devices/system/node"
TRIES = 3

# These bytes are always left to the host and its guests. Otherwise the kernel would swap them out
# to make hugepages.
HEADROOM = 128 << 20


class Usage(NamedTuple):
    size: int  # Without surplus pages, which disappear when their user frees them.
    used: int


def nodes() -> list[int]:
    return cpulist.parse(kernel_files.read_optional(f"{NODES}/has_memory") or "0")


def supported(size: int) -> bool:
    return kernel_files.exists(_host_folder(size))


def default_size() -> int:
    return meminfo().get("Hugepagesize", 2 << 20)


def reserved(size: int) -> int:
    """Return how many pages count as free although a process has mapped them and may use them."""
    return int(kernel_files.read_optional(f"{_host_folder(size)}/resv_hugepages") or 0)


def available(size: int) -> int:
    return int(kernel_files.read_optional(f"{_host_folder(size)}/free_hugepages") or 0) - reserved(
        size
    )


def meminfo(node: int | None = None) -> dict[str, int]:
    """Return the sizes in the meminfo file of a node or of the host, in bytes."""
    path = "/proc/meminfo" if node is None else f"{NODES}/node{node}/meminfo"
    lines = (line.split() for line in (kernel_files.read_optional(path) or "").splitlines())
    return {words[-3].rstrip(":"): int(words[-2]) << 10 for words in lines if words[-1:] == ["kB"]}


def total_memory(node: int) -> int:
    return meminfo(node).get("MemTotal", 0)


def spare_memory(node: int | None = None) -> int:
    """Return the bytes that could become hugepages without swapping, on a node or on the host."""
    whole = max(0, meminfo().get("MemAvailable", 0) - HEADROOM)
    local = {} if node is None else meminfo(node)
    parts = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")
    return min(whole, sum(local.get(part, 0) for part in parts)) if local else whole


def taken_by(pid: int, size: int) -> dict[int, int] | None:
    """Return the pages that a process has touched, by node, or None if it has mapped none."""
    taken: dict[int, int] | None = None
    for line in (kernel_files.read_optional(f"/proc/{pid}/numa_maps") or "").splitlines():
        words = line.split()
        sizes = [word for word in words if word.startswith("kernelpagesize_kB=")]
        # A mapping shows its page size only once a page is in it.
        if "huge" in words and sizes in ([], [f"kernelpagesize_kB={size >> 10}"]):
            taken = taken or {}
            for name, _, count in (word.partition("=") for word in words):
                if name[:1] == "N" and name[1:].isdigit():
                    taken[int(name[1:])] = taken.get(int(name[1:]), 0) + int(count)
    return taken


class Pool(Knob):
    """Address: the node, and the page size in bytes. Value: the number of pages."""

    kind = "hugepages"
    host_wide = True

    @property
    def folder(self) -> str:
        node, size = self.address
        if not kernel_files.exists(NODES):
            return _host_folder(int(size))
        return f"{NODES}/node{node}/hugepages/hugepages-{int(size) >> 10}kB"

    def describe(self) -> str:
        return f"the pool of {units.size(int(self.address[1]))} hugepages on node {self.address[0]}"

    def exists(self) -> bool:
        return kernel_files.exists(self.folder)

    def usage(self) -> Usage:
        total, surplus, free = (
            int(kernel_files.read(f"{self.folder}/{name}_hugepages"))
            for name in ("nr", "surplus", "free")
        )
        return Usage(total - surplus, total - free)

    def free(self) -> int:
        return int(kernel_files.read(f"{self.folder}/free_hugepages"))

    def read(self) -> int:
        return self.usage().size

    def write(self, value: Value) -> None:
        # The write succeeds even if the kernel finds too few pages, so compact and try again.
        compact = f"{NODES}/node{self.address[0]}/compact"
        asked, found = value, value
        for _ in range(TRIES):
            if found < value and kernel_files.exists(compact):
                kernel_files.write(compact, "1")
            kernel_files.write(f"{self.folder}/nr_hugepages", str(asked))
            found = self.read()
            if found == value:
                return
            # Older kernels add the other nodes' surplus pages to what is asked.
            asked = max(0, asked - max(0, found - value))


def _host_folder(size: int) -> str:
    return f"/sys/kernel/mm/hugepages/hugepages-{size >> 10}kB"
