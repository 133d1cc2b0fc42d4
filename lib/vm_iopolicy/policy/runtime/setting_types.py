"""Declares the types of a resolved policy, which is plain data in base units.

A key that no file sets is absent, and is never None. Keys that only the table of settings reads
need not be declared here. This module is imported only for type checking.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

# A limit has requests or bytes per second under iops, bandwidth and their read_ and write_ forms.
# per_gib and floor are mappings of the same rates, and request_size is in bytes. An empty limit
# means that there is no limit.
Limit = dict[str, Any]


class Io(TypedDict, total=False):
    weight: int
    io_class: str  # Called `class` in the files: realtime, best-effort or idle.
    priority: int
    minimum: dict[str, int]
    limit: Limit
    burst: dict[str, int]


class GroupIo(TypedDict, total=False):
    weight: int
    limit: Limit


class IoThreads(TypedDict, total=False):
    count: int
    cpus: list[int] | Literal["auto", "emulator"]


class DomainSettings(TypedDict, total=False):
    group: str
    strict: bool
    on_failure: Literal["refuse", "start"]
    io: Io
    iothreads: IoThreads
    jobs: dict[str, int]  # It has at most `bandwidth`.
    hugepages: int  # The page size in bytes; 0 is `off`.


class DiskSettings(TypedDict, total=False):
    cache: str
    aio: str
    discard: str
    queues: int | Literal["auto"]
    read_ahead: int  # Bytes.
    backing: str
    weight: int
    limit: Limit
    burst: dict[str, int]  # Rates as in a limit, and `for` in seconds, which is always there.


class NicSettings(TypedDict, total=False):
    egress: int  # Bits per second that the guest sends.
    ingress: int
    burst: int  # Bytes.
    peak: int


class HostDisk(TypedDict, total=False):
    controller: Literal["auto", "iocost", "bfq", "dm-band", "throttle", "off"]
    latency: int  # Microseconds.
    adaptive: bool
    model: dict[str, int]  # All of rbps, rseqiops, rrandiops, wbps, wseqiops and wrandiops.


class HostDatastore(TypedDict, total=False):
    match: list[str]  # Absolute paths, and URIs that name only a server or a pool.
    latency: int  # Microseconds.
    capacity: dict[str, int]  # It has at most `iops`.
    controller: Literal["auto", "iocost", "throttle", "off"]


class Xen(TypedDict, total=False):
    configs: list[str]  # Absolute paths of folders. Empty means that no config is read or edited.


class Migration(TypedDict, total=False):
    address: str


class HostSettings(TypedDict, total=False):
    apply: Literal["auto", "manual"]
    steering: Literal["auto", "off"]
    history: bool
    unmatched: Literal["warn", "ignore"]
    io_cpus: list[int]
    disks: dict[str, HostDisk]
    datastores: dict[str, HostDatastore]
    xen: Xen
    migration: Migration
