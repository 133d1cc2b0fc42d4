"""Notices when a running guest's disk moves to another file or device.

libvirt has no event for a disk-only snapshot. It does rewrite the guest's status file, as it does
after a pivot or a change of medium.
"""

from __future__ import annotations

import os
import re
import select
import time
from collections.abc import Callable
from typing import NamedTuple

from vm_iopolicy.host import kernel_files, log
from vm_iopolicy.hypervisors.libvirt.daemon import STATUS_FILES
from vm_iopolicy.hypervisors.libvirt.xml import tree
from vm_iopolicy.hypervisors.libvirt.xml.tree import child, children, text
from vm_iopolicy.service import error_text
from vm_iopolicy.service.file_watcher import FileWatcher
from vm_iopolicy.util.errors import Refused

# libvirt rewrites a status file many times in one operation. In seconds.
QUIET_TIME = 0.5
SOURCE = re.compile(r"<source\b[^>]*>")


class _StatusFile(NamedTuple):
    version: tuple[int, int]  # The file's inode and its time of change.
    uuid: str
    sources: list[dict[str, str]]
    source_tags: list[str]  # The text of all <source> tags, including those of other devices.


class DiskChanges:
    def __init__(self, notify: Callable[[str], None]) -> None:
        """`notify` is called with the UUID of each domain whose disks have changed."""
        self._notify = notify
        self._seen: dict[str, _StatusFile] = {}

    def follow(self) -> None:
        """Run for as long as the process lives."""
        try:
            self._follow()
        except Exception as error:
            message = f"moved disks will be noticed late: {error_text.describe(error)}"
            log.emit("failed", message, log.ERROR)

    def _follow(self) -> None:
        watcher = FileWatcher(each_write=False)
        while True:
            watcher.watch([kernel_files.path(STATUS_FILES)])
            watcher.drain()
            self.look()
            select.select([watcher], [], [])
            time.sleep(QUIET_TIME)

    def look(self) -> None:
        earlier, self._seen = self._seen, {}
        for name in kernel_files.entries(STATUS_FILES):
            before = earlier.get(name)
            if name.endswith(".xml") and (now := _read(f"{STATUS_FILES}/{name}", before)):
                self._seen[name] = now
                if before and before.sources != now.sources:
                    self._notify(now.uuid)


def _read(path: str, before: _StatusFile | None) -> _StatusFile | None:
    try:
        found = os.stat(kernel_files.path(path))
        version = found.st_ino, found.st_mtime_ns
        if before and before.version == version:
            return before
        xml = kernel_files.read(path)
        tags = SOURCE.findall(xml)
        # Each cap that steering writes rewrites the file, and parsing it is slow.
        if before and before.source_tags == tags and before.uuid in xml:
            return before._replace(version=version)
        domain = child(tree.parse(xml, path), "domstatus", "domain")
    except (OSError, Refused):
        return before
    disks = children(child(domain, "devices"), "disk")
    sources = [
        {key: value for key, value in source.attrib.items() if key != "index"}
        for disk in disks
        for source in children(disk, "source")
    ]
    return _StatusFile(version, text(child(domain, "uuid")) or "", sources, tags)
