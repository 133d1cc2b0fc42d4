"""Reads and writes the kernel's files in /sys, /proc and /dev."""

from __future__ import annotations

import os

# Tests point this at a folder that imitates /sys, /proc and /run.
ROOT = ""


def path(name: str) -> str:
    """Return the path to open. Files under /run use this too, so that tests can redirect them."""
    return ROOT + name


def read(name: str) -> str:
    with open(path(name), "rb", buffering=0) as file:
        return file.read().decode(errors="surrogateescape").strip()


def read_optional(name: str) -> str | None:
    try:
        return read(name)
    except OSError:
        return None


def write(name: str, text: str) -> None:
    """Write the text in a single call, as the kernel expects. An error names the file."""
    descriptor = os.open(path(name), os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None
    finally:
        os.close(descriptor)


def control(device: str, request: int, argument: int) -> None:
    """Send an ioctl. The device is opened read-only, or closing it would make udev read it."""
    import fcntl

    descriptor = os.open(path(device), os.O_RDONLY | os.O_NONBLOCK)
    try:
        fcntl.ioctl(descriptor, request, argument)
    finally:
        os.close(descriptor)


def make_folder(name: str) -> None:
    if not exists(name):
        os.mkdir(path(name))


def remove_folder(name: str) -> None:
    os.rmdir(path(name))


def exists(name: str) -> bool:
    return os.path.exists(path(name))


def entries(name: str) -> list[str]:
    """Return the sorted names in a folder, or none if the folder does not exist."""
    try:
        return sorted(os.listdir(path(name)))
    except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
        return []


def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id")


def release() -> tuple[tuple[int, int], int]:
    """Return the kernel's series and patch level, such as ((6, 12), 63), or zeroes if unknown."""
    import re  # It is slow to import, and every hook imports this module.

    found = re.match(r"(\d+)\.(\d+)\.?(\d*)", read_optional("/proc/sys/kernel/osrelease") or "")
    return ((int(found[1]), int(found[2])), int(found[3] or 0)) if found else ((0, 0), 0)
