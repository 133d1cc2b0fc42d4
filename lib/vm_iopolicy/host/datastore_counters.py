"""Reads the kernel's counters of a datastore's completed requests."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from vm_iopolicy.host import datastores, kernel_files
from vm_iopolicy.host.block import blockstat, mounts


class Counters(NamedTuple):
    """Completed reads and writes. `time` is the sum of their durations, in milliseconds."""

    requests: int = 0
    bytes: int = 0
    time: int = 0


# The counters of each block device by its number, and of each NFS superblock by its server and its
# number. They are kept apart because each of them can appear, vanish or wrap by itself.
Reading = dict[tuple[str, str], Counters]


def read(device_numbers: Iterable[str], with_nfs: bool) -> Reading:
    """Read these devices, and all NFS mounts at once. This never waits for a disk or a server."""
    found = _of_nfs() if with_nfs else {}
    for number in device_numbers:
        if text := kernel_files.read_optional(f"/sys/dev/block/{number}/stat"):
            stat = blockstat.parse(text)
            found[number, ""] = Counters(
                stat.reads + stat.writes,
                stat.read_bytes + stat.write_bytes,
                stat.read_time + stat.write_time,
            )
    return found


def between(before: Reading, after: Reading, sources: Iterable[str]) -> Counters | None:
    """Return what one datastore completed between two readings, or None if that is unknown.

    `sources` are the numbers of its `devices`, and its `nfs_servers`.
    """
    wanted = set(sources)
    changes = [
        (now.requests - then.requests, now.bytes - then.bytes, now.time - then.time)
        for key, now in after.items()
        # The counters start again when a number goes to another device or mount.
        if key[0] in wanted and (then := before.get(key)) and now.requests >= then.requests
    ]
    if not changes:
        return None
    requests, size, time = map(sum, zip(*changes, strict=True))
    return Counters(requests, size, time % blockstat.TIME_RANGE)


def _of_nfs() -> Reading:
    """Mounts of one superblock show the same counters, and have the same device number."""
    keys = {
        mount.point: (server, mount.number)
        for mount in mounts.table()
        if (server := datastores.nfs_server(mount))
    }
    found = {}
    for section in f"\n{kernel_files.read_optional('/proc/self/mountstats') or ''}".split(
        "\ndevice "
    ):
        heading, _, body = section.partition("\n")
        point = mounts.unescape(heading.partition(" mounted on ")[2].partition(" ")[0])
        if point in keys and "per-op statistics" in body:
            found[keys[point]] = _of_operations(body)
    return found


def _of_operations(body: str) -> Counters:
    """Add up READ and WRITE. Their time includes the wait in the client's queue for the link."""
    requests = size = time = 0
    for name in ("READ", "WRITE"):
        fields = body.partition(f" {name}: ")[2].partition("\n")[0].split()
        if len(fields) >= 8:
            done, _, _, sent, received, _, _, total_time = map(int, fields[:8])
            requests, time = requests + done, time + total_time
            size += received if name == "READ" else sent
    return Counters(requests, size, time)
