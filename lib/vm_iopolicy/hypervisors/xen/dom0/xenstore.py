"""Reads and writes xenstore through libxenstore, so that hotplug scripts start no process."""

from __future__ import annotations

import ctypes
import errno
import os

from vm_iopolicy.util.errors import Unreachable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LIBRARY = "libxenstore.so.4"
HANDLE, TEXT, NUMBER = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint
TEXTS, LENGTH = ctypes.POINTER(TEXT), ctypes.POINTER(NUMBER)
# For each function, the type of its result and then the types of its arguments.
CALLS: dict[str, tuple[Any, ...]] = {
    "xs_open": (HANDLE, ctypes.c_ulong),
    "xs_close": (None, HANDLE),
    "xs_read": (HANDLE, HANDLE, NUMBER, TEXT, LENGTH),
    "xs_directory": (TEXTS, HANDLE, NUMBER, TEXT, LENGTH),
    "xs_write": (ctypes.c_bool, HANDLE, NUMBER, TEXT, TEXT, NUMBER),
    "xs_rm": (ctypes.c_bool, HANDLE, NUMBER, TEXT),
    "xs_transaction_start": (NUMBER, HANDLE),
    "xs_transaction_end": (ctypes.c_bool, HANDLE, NUMBER, ctypes.c_bool),
    "xs_watch": (ctypes.c_bool, HANDLE, TEXT, TEXT),
    "xs_read_watch": (TEXTS, HANDLE, LENGTH),
    "xs_check_watch": (TEXTS, HANDLE),
    "free": (None, HANDLE),
}
TRIES = 20

_libraries: list[Any] = []


def connect() -> Store:
    return Store()


class Store:
    """A connection to xenstore. A path that does not start with / is relative to dom0's folder."""

    def __init__(self) -> None:
        self._library = _library()
        self._transaction = 0
        self._handle = self._library.xs_open(0)
        if not self._handle:
            hint = "run it as root" if os.geteuid() else "systemctl status xen"
            raise Unreachable(f"cannot open xenstore: {os.strerror(ctypes.get_errno())}", hint)

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self._library.xs_close(self._handle)

    def read(self, path: str) -> str | None:
        length = NUMBER()
        found = self._call("xs_read", path, length)
        if not found:
            return None
        value = os.fsdecode(ctypes.string_at(found, length.value))
        self._library.free(found)
        return value

    def entries(self, path: str) -> list[str]:
        count = NUMBER()
        found = self._call("xs_directory", path, count)
        return self._take(found, count.value) if found else []

    def write(self, path: str, value: str) -> None:
        data = value.encode(errors="backslashreplace")
        self._call("xs_write", path, data, len(data))

    def write_into(self, folder: str, key: str, value: str) -> bool:
        """Write a key only if its folder exists, and return whether it does.

        A plain write would create the folder of a removed device again.
        """
        for _ in range(TRIES):
            self._transaction = self._library.xs_transaction_start(self._handle)
            if not self._transaction:
                break
            try:
                if exists := self.read(folder) is not None:
                    self.write(f"{folder}/{key}", value)
            finally:
                done = self._library.xs_transaction_end(self._handle, self._transaction, False)
                self._transaction = 0
            if done:
                return exists
        raise _failure(folder)

    def remove(self, path: str) -> None:
        self._call("xs_rm", path)

    def watch(self, path: str) -> None:
        if not self._library.xs_watch(self._handle, os.fsencode(path), b"vm-iopolicy"):
            raise _failure(path)

    def changes(self, wait: bool) -> list[str]:
        """Return the watched paths that have changed. With `wait`, block until there is one."""
        changed = []
        if wait:
            if not (event := self._library.xs_read_watch(self._handle, NUMBER())):
                raise _failure("its events")
            changed += self._take(event, 1)
        while event := self._library.xs_check_watch(self._handle):
            changed += self._take(event, 1)
        return changed

    def _call(self, name: str, path: str, *more: Any) -> Any:
        """Raise for every error except a missing node.

        A lost connection must not look like a guest that has stopped.
        """
        call = getattr(self._library, name)
        result = call(self._handle, self._transaction, os.fsencode(path), *more)
        if not result and ctypes.get_errno() != errno.ENOENT:
            raise _failure(path)
        return result

    def _take(self, texts: Any, count: int) -> list[str]:
        """Decode an array of strings that the library allocated, and free it."""
        taken = [os.fsdecode(texts[position]) for position in range(count)]
        self._library.free(texts)
        return taken


def _failure(what: str) -> Unreachable:
    return Unreachable(f"xenstore failed on {what}: {os.strerror(ctypes.get_errno())}")


def _library() -> Any:
    if not _libraries:
        try:
            library = ctypes.CDLL(LIBRARY, use_errno=True)
        except OSError:
            raise Unreachable(f"{LIBRARY} is not installed", "apt install xenstore-utils") from None
        for name, (result, *arguments) in CALLS.items():
            call = getattr(library, name)
            call.restype, call.argtypes = result, arguments
        _libraries.append(library)
    return _libraries[0]
