"""Manages each domain's files in the state folder: its lock, revert mark and latest incident.

An incident is a refused start, or a failure to apply the domain's policy. `status` shows it.

Other modules write a domain's journal, and the records of its last start and its matches. Their
folders are named here, because `remove_stale_records` removes all the files of a deleted domain.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vm_iopolicy.state import disk_full_fallback
from vm_iopolicy.util import files, times
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.light_typing import Any
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.paths import file_name as file_name

VERSION = 1
REVERTED = "reverted"
INCIDENTS = "incidents"
JOURNALS = "journals"
MATCHES = "matches"
LOCKS = "locks/domains"
STARTED = "started"
# The records of a domain that no longer exists are kept for this many seconds.
KEEP_SECONDS = 7 * 24 * 3600
# A domain's key is its UUID. Xen makes up a new UUID at each start, so the key of a Xen domain is
# this prefix followed by its name.
XEN = "xen:"
# The key for host-wide settings, which belong to no guest.
HOST = "host"
# The phase of an incident in which the hypervisor could not start a guest that we had edited.
START = "start"


def lock(paths: Paths, key: str, deadline: float = files.LOCK_DEADLINE) -> files.Lock:
    """Return the domain's lock. It is held during hypervisor calls, so no hook may take it."""
    return files.Lock(paths.in_state(LOCKS, file_name(key)), deadline)


def remove_stale_records(paths: Paths, known: list[str], xen: bool, clear_marks: bool) -> None:
    """Remove the old records of one hypervisor's domains whose keys are not in `known`.

    Recent records are kept, because the domain may be defined again. With `clear_marks`, the
    reverted marks of such domains are removed at once.
    """
    kept = set(map(file_name, [*known, HOST]))
    ages = dict.fromkeys((JOURNALS, LOCKS, INCIDENTS, STARTED, MATCHES), KEEP_SECONDS)
    for name, age in (ages | ({REVERTED: 0} if clear_marks else {})).items():
        for path in disk_full_fallback.records(paths, name):
            stem = os.path.basename(path).removesuffix(".json")
            if stem in kept or stem.startswith(file_name(XEN)) != xen:
                continue
            with suppress(FileNotFoundError):
                if time.time() - os.path.getmtime(disk_full_fallback.locate(path)) >= age:
                    disk_full_fallback.remove(path)


def is_reverted(paths: Paths, key: str) -> bool:
    return disk_full_fallback.exists(paths.record(REVERTED, key))


def set_reverted(paths: Paths, key: str, reverted: bool) -> None:
    if not reverted:
        disk_full_fallback.remove(paths.record(REVERTED, key))
    elif not is_reverted(paths, key):
        disk_full_fallback.write_record(paths.record(REVERTED, key), VERSION, {"uuid": key})


@contextmanager
def marked_as_reverted(paths: Paths, key: str, reverted: bool) -> Iterator[None]:
    """Set or clear the reverted mark for a block of changes, and restore it if the block fails.

    The mark is set first, so that a guest that starts in between does not undo a revert.
    """
    was_reverted = is_reverted(paths, key)
    set_reverted(paths, key, reverted)
    try:
        yield
    except BaseException:
        set_reverted(paths, key, was_reverted)
        raise


def record_incident(
    paths: Paths, name: str, key: str, phase: str, message: str, refused: bool
) -> None:
    incident = {
        "domain": name,
        "uuid": None if key.startswith(XEN) else key,
        "time": times.timestamp(time.time()),
        "phase": phase,
    }
    path = paths.record(INCIDENTS, key)
    disk_full_fallback.write_record(
        path, VERSION, {**incident, "message": message, "refused": refused}
    )


def key_of(incident: dict[str, Any]) -> str:
    return str(incident["uuid"] or XEN + incident["domain"])


def clear_incident(paths: Paths, key: str, even_refusal: bool = True) -> None:
    """Remove the domain's incident.

    Unless `even_refusal` is set, keep a refused or failed start. Only another start can show that
    its cause is gone.
    """
    path = paths.record(INCIDENTS, key)
    incident = {} if even_refusal else _read_incident(path) or {}
    if not incident.get("refused") and incident.get("phase") != START:
        disk_full_fallback.remove(path)


def clear_failed_start(paths: Paths, key: str) -> None:
    path = paths.record(INCIDENTS, key)
    with suppress(OSError):
        if (_read_incident(path) or {}).get("phase") == START:
            disk_full_fallback.remove(path)


def was_refused(paths: Paths, key: str, since: float) -> bool:
    path = paths.record(INCIDENTS, key)
    is_refusal = (_read_incident(path) or {}).get("refused")
    return bool(is_refusal) and os.path.getmtime(disk_full_fallback.locate(path)) >= since


def incidents(paths: Paths) -> list[dict[str, Any]]:
    """Return the latest incident of each domain, oldest first."""
    found = map(_read_incident, disk_full_fallback.records(paths, INCIDENTS))
    return sorted(filter(None, found), key=lambda incident: incident["time"])


def _read_incident(path: str) -> dict[str, Any] | None:
    """A damaged record must not make `status` fail. The log has the incident too."""
    try:
        return disk_full_fallback.read_record(path, VERSION)
    except Refused:
        return None
