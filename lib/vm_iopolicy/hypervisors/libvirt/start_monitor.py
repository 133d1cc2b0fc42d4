"""Follows the start of a domain whose definition we have edited, through the hook's phases.

libvirt 9.0 does not tell a hook that a start has failed: `release` then follows `prepare` with no
`started` between them. Every stop of such a domain runs this module, so it imports lazily.
"""

from __future__ import annotations

import os
import sys
import time
import zlib

from vm_iopolicy.hypervisors.libvirt import NAMESPACE
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths, file_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VERSION = 1
STARTING = "starting"
# In seconds. If libvirt gives up after `migrate`, no other phase follows.
MIGRATE_TO_PREPARE = 60


def follow(paths: Paths, name: str, uuid: str, phase: str, xml: bytes) -> None:
    """A failure to keep these records must not stop the guest."""
    mark = paths.in_state(STARTING, file_name(uuid))
    try:
        if phase in ("migrate", "prepare"):
            _mark(mark, is_migration=phase == "migrate" or _is_migration(mark))
        elif phase in ("started", "release") and os.path.exists(mark):
            began, is_migration = os.path.getmtime(mark), os.path.getsize(mark) > 0
            os.unlink(mark)
            if phase == "started":
                _remember(paths, uuid, xml)
            elif edits := _edits(xml):
                if is_migration:
                    _log_migration(name, edits)
                else:
                    _report(paths, name, uuid, began, edits)
    except Exception as error:
        print(f"vm-iopolicy: {name}: cannot follow this start: {error}", file=sys.stderr)


def _mark(path: str, is_migration: bool) -> None:
    """Note that a start has begun. This is not synced: no `release` follows a host crash."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w") as file:
        file.write("migration\n" if is_migration else "")


def _is_migration(mark: str) -> bool:
    try:
        found = os.stat(mark)
    except FileNotFoundError:
        return False
    return found.st_size > 0 and time.time() - found.st_mtime < MIGRATE_TO_PREPARE


def _log_migration(name: str, edits: list[str]) -> None:
    """This is no incident: the migration may have been cancelled, and the source runs on."""
    from vm_iopolicy.host import log

    message = f"an incoming migration did not finish; our edits were: {'; '.join(edits)}"
    log.emit("migration", message, log.WARNING, name)


def _edits(xml: bytes) -> list[str]:
    """Describe our edits of the definition, as `plan` and the log do."""
    from vm_iopolicy.hypervisors.libvirt.settings import render, slot_text
    from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition

    return [
        f"{slot}: {slot_text.format_whole_slot(slot, original)} "
        f"-> {slot_text.format_whole_slot(slot, written)}"
        for slot, (original, written) in sorted(render.still_ours(Definition(xml)).items())
    ]


def _remember(paths: Paths, uuid: str, xml: bytes) -> None:
    """Describing the edits is slow, so it is done only when our metadata has changed."""
    checksum = zlib.crc32(xml.partition(NAMESPACE.encode())[2].partition(b"</metadata>")[0])
    if checksum != _remembered(paths, uuid).get("metadata_crc"):
        record = {"edits": _edits(xml), "metadata_crc": checksum}
        files.write_record(_record(paths, uuid), VERSION, record)


def _remembered(paths: Paths, uuid: str) -> dict[str, Any]:
    """Return the record of the edits with which the domain last started."""
    try:
        return files.read_record(_record(paths, uuid), VERSION) or {}
    except Refused:
        return {}


def _record(paths: Paths, uuid: str) -> str:
    from vm_iopolicy.state import domain_files

    return paths.record(domain_files.STARTED, uuid)


def _report(paths: Paths, name: str, uuid: str, began: float, edits: list[str]) -> None:
    from vm_iopolicy.hypervisors import failed_starts

    known = _remembered(paths, uuid).get("edits", ())
    if new := [edit for edit in edits if edit not in known]:
        what = f"the start failed after these edits of ours: {'; '.join(new)}"
    else:
        what = f"the start failed, though it worked before with our edits: {'; '.join(edits)}"
    failed_starts.report(paths, name, uuid, began, what)
