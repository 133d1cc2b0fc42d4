"""Applies --map, which says what has another name on the destination."""

from __future__ import annotations

import os
from collections.abc import Mapping

from vm_iopolicy.storage import lvm


class NameMap:
    def __init__(self, pairs: Mapping[str, str]) -> None:
        self._pairs = pairs
        self.used: dict[str, str] = {}

    def name(self, name: str) -> str:
        if name in self._pairs:
            self.used[name] = self._pairs[name]
        return self._pairs.get(name, name)

    def path(self, path: str) -> str:
        """The longest folder that is mapped counts. A file can be mapped too."""
        above = [each for each in self._pairs if f"{path}/".startswith(f"{each.rstrip('/')}/")]
        if not above:
            return path
        folder = max(above, key=len)
        return os.path.normpath(os.path.join(self.name(folder), os.path.relpath(path, folder)))

    def volume(self, volume: lvm.Volume) -> tuple[str, str | None]:
        """Return the volume group there, and the thin pool if the copy is to be thin."""
        own = f"{volume.group}/{volume.pool}"
        if volume.pool and own in self._pairs:
            group, _, pool = self.name(own).partition("/")
            return group, pool or None
        group, _, pool = self.name(volume.group).partition("/")
        return group, pool or volume.pool or None
