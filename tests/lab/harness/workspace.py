"""Directories for hosts' disks and sockets."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.lab.harness import cache

PREFIX = "vm-iopolicy-lab-"


def kept(release: int, xen: bool = False) -> Path:
    return cache.directory() / f"kept-{'xen-' if xen else ''}{release}"


def kept_cluster(release: int, xen: bool = False) -> Path:
    return cache.directory() / f"kept-{'xen-' if xen else ''}cluster-{release}"


@contextmanager
def temporary() -> Iterator[Path]:
    """Yield a directory and delete it. If this process is killed, a later call deletes it."""
    _remove_abandoned()
    path = Path(tempfile.mkdtemp(prefix=PREFIX))
    with open(path / "new", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.rename(lock.name, path / "lock")
        try:
            yield path
        finally:
            shutil.rmtree(path)


def _remove_abandoned() -> None:
    for path in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError), open(path / "lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)
