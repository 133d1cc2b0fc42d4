"""The shapes of resolved policy: plain data in base units. Imported for type checking only.

A key that the files do not name is absent, never None.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

# Requests or bytes a second, under iops, bandwidth and their read_ and write_ forms; the same again
# under per_gib and floor; and request_size, in bytes. An empty limit means none at all.
Limit = dict[str, Any]


class Io(TypedDict, total=False):
    weight: int
    io_class: str  # The files' `class`: realtime, best-effort or idle.
    priority: int
    minimum: dict[str, int]
    limit: Limit
    burst: dict[str, int]


class GroupIo(TypedDict, total=False):
    weight: int
    limit: Limit


class IoThreads(TypedDict, total=False):
    count: int
    cpus: list[int] | Literal["auto"]


class DomainSettings(TypedDict, total=False):
    group: str
    strict: bool
    on_failure: Literal["refuse", "start"]
    io: Io
    iothreads: IoThreads
    hugepages: int  # The page size in bytes; 0 is `off`.


class DiskSettings(TypedDict, total=False):
    cache: str
    aio: str
    discard: str
    read_ahead: int  # Bytes.
    backing: str
    weight: int
    limit: Limit
    burst: dict[str, int]  # A limit's rates, and always `for`, in seconds.


class NicSettings(TypedDict, total=False):
    egress: int  # Bits a second, as the guest sees it.
    ingress: int


class HostDisk(TypedDict, total=False):
    controller: Literal["auto", "iocost", "bfq", "dm-band", "off"]
    latency: int  # Microseconds.
    adaptive: bool
    model: dict[str, int]  # All of rbps, rseqiops, rrandiops, wbps, wseqiops and wrandiops.


class Xen(TypedDict, total=False):
    configs: list[str]  # Absolute paths of folders. Empty means that no config is read or edited.


class Migration(TypedDict, total=False):
    address: str


class HostSettings(TypedDict, total=False):
    apply: Literal["auto", "manual"]
    io_cpus: list[int]
    disks: dict[str, HostDisk]
    xen: Xen
    migration: Migration
