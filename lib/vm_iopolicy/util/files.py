"""Writes files atomically, reads and writes versioned JSON records, and locks files.

Every hook imports this module, so json is imported only where it is used.
"""

from __future__ import annotations

import os
import time

from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import RUN_DIR

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LOCK_DEADLINE = 120.0
# Locks and state files go here while their own filesystem is full.
OVERFLOW = f"{RUN_DIR}/overflow"


def is_full(error: OSError) -> bool:
    import errno

    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def write_atomically(path: str, data: bytes, mode: int = 0o666) -> None:
    """After a crash or power cut, `path` holds all of the old content or all of the new."""
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{name}.{os.getpid()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        remove(draft)
        # The error from a write or a sync has no file name, so add one for the message.
        error.filename = error.filename or path
        raise
    flush_folder(folder)


def flush_folder(folder: str) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        os.fdatasync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        return


def remove_durably(path: str) -> None:
    if os.path.lexists(path):
        remove(path)
        flush_folder(os.path.dirname(path))


def remove_drafts(path: str) -> None:
    """Remove the temporary files of killed writers. The caller must hold the writers' lock."""
    folder, name = os.path.split(path)
    for entry in os.listdir(folder):
        if entry.startswith(f".{name}."):
            remove(os.path.join(folder, entry))


def write_record(path: str, version: int, record: dict[str, Any], mode: int = 0o666) -> None:
    write_atomically(path, encode_record(version, record), mode)


def encode_record(version: int, record: dict[str, Any]) -> bytes:
    import json

    return json.dumps({"version": version, **record}).encode() + b"\n"


def read_record(path: str, version: int, oldest: int = 0) -> dict[str, Any] | None:
    """Return the JSON record at `path`, or None. With `oldest`, earlier versions are read too."""
    import json

    try:
        with open(path, "rb") as file:
            record = json.load(file)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise Refused(f"{path} is damaged: {error}", "move the file away") from error
    found = record.pop("version", None) if isinstance(record, dict) else None
    if found not in range(oldest or version, version + 1):
        raise Refused(
            f"{path} has format version {found}, and this release reads version {version}",
            "install the release that wrote it, or move the file away",
        )
    return dict(record)


class Lock:
    """An exclusive lock that the kernel releases when its holder dies.

    Raises Refused if the lock is not free within `deadline` seconds.
    """

    def __init__(self, path: str, deadline: float = LOCK_DEADLINE) -> None:
        self.path = path
        self.deadline = deadline

    def __enter__(self) -> None:
        """A full filesystem may have no room for a new lock file, so /run can have a second one.

        Each process creates one of the two, and then locks all that exist. So any two processes
        have at least one file in common.
        """
        second = f"{OVERFLOW}/locks{self.path}"
        try:
            _create_lock_file(self.path)
        except OSError as error:
            if not is_full(error):
                raise
            _create_lock_file(second)
        self._descriptors: list[int] = []
        give_up = time.monotonic() + self.deadline
        try:
            for path in filter(os.path.exists, (second, self.path)):
                self._descriptors.append(os.open(path, os.O_RDWR))
                self._wait_for(self._descriptors[-1], give_up)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _wait_for(self, descriptor: int, give_up: float) -> None:
        import fcntl

        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if time.monotonic() >= give_up:
                    raise Refused(
                        f"another process has held {self.path} for {self.deadline:g} s",
                        "lslocks shows which one",
                    ) from None
                time.sleep(0.03)


def _create_lock_file(path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    # Whoever can open the file can take the lock, and so block every guest's start.
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
