"""Finds the other guests of this host that use a file or a device."""

from __future__ import annotations

import os
from functools import cached_property

from vm_iopolicy.hypervisors.migration_driver import MigrationDriver


class DiskUsers:
    """Reads every domain once, when it is first asked. One instance serves one plan."""

    def __init__(self, driver: MigrationDriver) -> None:
        self._driver = driver

    @cached_property
    def by_real_path(self) -> dict[str, list[tuple[str, str]]]:
        """Each domain that uses a real path, with the path by which the domain names it."""
        found: dict[str, list[tuple[str, str]]] = {}
        for name, path in self._driver.named_disks():
            found.setdefault(os.path.realpath(path), []).append((name, path))
        return found

    def others(self, guest: str, path: str) -> list[str]:
        """Return the domains that use this path, apart from the guest."""
        users = self.by_real_path.get(os.path.realpath(path), [])
        return sorted({name for name, _ in users} - {guest})

    def paths_of_others(self, guest: str) -> set[str]:
        """Return the real paths that any domain but the guest uses."""
        return {path for path in self.by_real_path if self.others(guest, path)}
