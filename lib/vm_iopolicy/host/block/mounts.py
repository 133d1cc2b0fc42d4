"""Reads the mount table, and finds a path's mount without waiting for a server that has hung."""

from __future__ import annotations

import functools
import os

from vm_iopolicy.host import hung_storage, kernel_files
from vm_iopolicy.util.light_typing import NamedTuple

# The starts of the types of filesystem on which any access can wait for a server.
SERVED_FILESYSTEMS = ("nfs", "cifs", "smb3", "ceph", "fuse.", "9p", "lustre", "beegfs", "gpfs")
MOST_LINKS = 40


class Mount(NamedTuple):
    point: str
    filesystem: str
    source: str
    number: str  # The superblock's device number, such as 0:53.
    options: str

    def option(self, name: str) -> str:
        return f",{self.options}".partition(f",{name}=")[2].partition(",")[0]


def table() -> list[Mount]:
    return list(_parse_mounts(kernel_files.read_optional("/proc/self/mountinfo") or ""))


# A hook asks for the mounts several times for each disk, and they seldom change in between.
@functools.lru_cache(maxsize=1)
def _parse_mounts(mountinfo: str) -> list[Mount]:
    found = []
    for line in mountinfo.split("\n"):
        before, _, after = line.partition(" - ")
        if after:
            filesystem, source, options = (*after.split(" "), "")[:3]
            _, _, number, _, point = before.split(" ")[:5]
            found.append(Mount(unescape(point), filesystem, unescape(source), number, options))
    return found


def hung_mount(path: str) -> Mount | None:
    """Return the network filesystem on the way to this path whose server does not answer, if any.

    Links are followed one by one, because os.path.realpath would itself wait for the server.
    """
    every = () if path.startswith("/dev/") else table()
    served = {each.point: each for each in every if each.filesystem.startswith(SERVED_FILESYSTEMS)}
    reached, links, ahead = "", 0, os.path.abspath(path).split("/") if served else []
    while ahead and links <= MOST_LINKS:
        reached = os.path.normpath(f"{reached}/{ahead.pop(0)}").rstrip("/")
        try:
            if reached in served:
                hung_storage.check_mount(reached)
            target = os.readlink(reached)
        except hung_storage.Hung:
            return served[reached]
        except (OSError, ValueError):
            continue
        reached = "" if target.startswith("/") else reached.rpartition("/")[0]
        links, ahead = links + 1, target.split("/") + ahead
    return None


def mount_of(path: str) -> Mount | None:
    if hung := hung_mount(path):
        return hung
    real = os.path.realpath(path) + "/"
    above = [mount for mount in table() if real.startswith(mount.point.rstrip("/") + "/")]
    # Of two mounts on one point, the later hides the earlier.
    return max(reversed(above), key=lambda mount: len(mount.point), default=None)


def is_served(path: str) -> bool:
    """Return whether the path is on a network filesystem."""
    mount = mount_of(path)
    return bool(mount and mount.filesystem.startswith(SERVED_FILESYSTEMS))


def unescape(field: str) -> str:
    for code, character in (("040", " "), ("011", "\t"), ("012", "\n"), ("134", "\\")):
        field = field.replace("\\" + code, character)
    return field
