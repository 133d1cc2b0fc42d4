"""Wakes the service when something in a set of folders changes."""

from __future__ import annotations

import ctypes
import os

# From <sys/inotify.h>: modify, attrib, close_write, moved_from, moved_to, create, delete,
# delete_self and move_self. The service reads the files again, so it never decodes an event.
CHANGES = 0x002 | 0x004 | 0x008 | 0x040 | 0x080 | 0x100 | 0x200 | 0x400 | 0x800
MODIFY = 0x002


class FileWatcher:
    def __init__(self, each_write: bool = True) -> None:
        """Turn `each_write` off for folders that may also hold guests' disk images."""
        self._mask = CHANGES if each_write else CHANGES & ~MODIFY
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "inotify")
        self._watches: set[int] = set()

    def fileno(self) -> int:
        return self._descriptor

    def watch(self, folders: list[str]) -> None:
        """Watch exactly these folders. For a missing one, watch the nearest folder above it."""
        watches = set()
        for wanted in folders:
            folder = wanted
            while not os.path.isdir(folder):
                folder = os.path.dirname(folder)
            watches.add(
                self._libc.inotify_add_watch(self.fileno(), os.fsencode(folder), self._mask)
            )
        for stale in self._watches - watches:
            self._libc.inotify_rm_watch(self.fileno(), stale)
        self._watches = watches

    def drain(self) -> None:
        try:
            while os.read(self._descriptor, 65536):
                continue
        except BlockingIOError:
            return
