"""Lets only one process on each host change a domain's volumes. Hooks never take these locks.

On the destination, a claim also lets a newer connection take a migration over from an older one.
"""

from __future__ import annotations

import fcntl
import os

from vm_iopolicy.host import kernel_files
from vm_iopolicy.util import files
from vm_iopolicy.util.paths import RUN_DIR, Paths, file_name


def of_domain(paths: Paths, name: str, deadline: float = files.LOCK_DEADLINE) -> files.Lock:
    return files.Lock(paths.in_state("locks", "volumes", file_name(name)), deadline)


def claim(name: str) -> str:
    """Return a new token. Requests that still arrive with an earlier token are then refused."""
    token = os.urandom(8).hex()
    files.write_atomically(kernel_files.path(_path(name)), token.encode())
    return token


def is_current(name: str, token: str | None) -> bool:
    return token is not None and kernel_files.read_optional(_path(name)) == token


def hold_as_channel(name: str) -> None:
    """Make `wait_for_channels` wait until this process has ended."""
    path = _channels_path(name)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    fcntl.flock(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_SH)


def wait_for_channels(name: str) -> None:
    """Wait until no channel can write to the domain's disks. They end soon after a new claim."""
    with files.Lock(_channels_path(name)):
        pass


def _channels_path(name: str) -> str:
    return kernel_files.path(f"{_path(name)}.channels")


def _path(name: str) -> str:
    return f"{RUN_DIR}/claims/{file_name(name)}"
