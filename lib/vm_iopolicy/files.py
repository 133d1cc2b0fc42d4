"""Durable writes, versioned records and locks with a deadline.

Every hook imports this module, so json is imported only where it is used.
"""

from __future__ import annotations

import os
import time

from vm_iopolicy.errors import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LOCK_DEADLINE = 120.0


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
    except OSError:
        remove(draft)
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
    """Those that killed writers have left. Only for a caller that has locked out the living."""
    folder, name = os.path.split(path)
    for entry in os.listdir(folder):
        if entry.startswith(f".{name}."):
            remove(os.path.join(folder, entry))


def write_record(path: str, version: int, record: dict[str, Any], mode: int = 0o666) -> None:
    import json

    write_atomically(path, json.dumps({"version": version, **record}).encode() + b"\n", mode)


def read_record(path: str, version: int) -> dict[str, Any] | None:
    """The JSON record at `path`, or None if there is none."""
    import json

    try:
        with open(path, "rb") as file:
            record = json.load(file)
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise Refused(f"{path} is damaged: {error}", "move the file away") from error
    found = record.pop("version", None) if isinstance(record, dict) else None
    if found != version:
        raise Refused(
            f"{path} has format version {found}, and this release reads version {version}",
            "install the release that wrote it, or move the file away",
        )
    return dict(record)


class Lock:
    """An exclusive lock that the kernel drops when its holder dies."""

    def __init__(self, path: str, deadline: float = LOCK_DEADLINE) -> None:
        self.path = path
        self.deadline = deadline

    def __enter__(self) -> None:
        import fcntl

        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        # Whoever can open the file can hold the lock, and so hold up every start.
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        give_up = time.monotonic() + self.deadline
        while True:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if time.monotonic() >= give_up:
                    os.close(self._descriptor)
                    raise Refused(
                        f"another process has held {self.path} for {self.deadline:g} s",
                        "lslocks shows which one",
                    ) from None
                time.sleep(0.03)

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)
