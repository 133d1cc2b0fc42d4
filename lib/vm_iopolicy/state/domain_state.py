"""Small records about single domains: that one is reverted, and what last went wrong for it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from vm_iopolicy.state import overflow
from vm_iopolicy.util import files, times
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.paths import file_name as file_name

VERSION = 1
REVERTED = "reverted"
INCIDENTS = "incidents"
JOURNALS = "journals"
LOCKS = "locks/domains"
STARTED = "started"
REMEMBERED = 7 * 24 * 3600
# A domain's key is its UUID. Xen invents one at each start, so there it is this and the name.
XEN = "xen:"
# The key of what the host holds for no guest in particular.
HOST = "host"
# The phase of an incident in which the hypervisor could not start a guest that we had edited.
START = "start"


def lock(paths: Paths, key: str) -> files.Lock:
    """Held across calls to the hypervisor, so no hook may ever take it."""
    return files.Lock(paths.in_state(LOCKS, file_name(key)))


def forget_others(paths: Paths, known: list[str], xen: bool, clear_marks: bool) -> None:
    """Drops what is noted of one hypervisor's vanished domains, after a while: they may return."""
    kept = set(map(file_name, [*known, HOST]))
    ages = dict.fromkeys((JOURNALS, LOCKS, INCIDENTS, STARTED), REMEMBERED)
    for name, age in (ages | ({REVERTED: 0} if clear_marks else {})).items():
        for path in overflow.records(paths, name):
            stem = os.path.basename(path).removesuffix(".json")
            if stem in kept or stem.startswith(file_name(XEN)) != xen:
                continue
            with suppress(FileNotFoundError):
                if time.time() - os.path.getmtime(overflow.locate(path)) >= age:
                    overflow.remove(path)


def is_reverted(paths: Paths, key: str) -> bool:
    return overflow.exists(paths.record(REVERTED, key))


def set_reverted(paths: Paths, key: str, reverted: bool) -> None:
    if not reverted:
        overflow.remove(paths.record(REVERTED, key))
    elif not is_reverted(paths, key):
        overflow.write_record(paths.record(REVERTED, key), VERSION, {"uuid": key})


@contextmanager
def marking(paths: Paths, key: str, reverted: bool) -> Iterator[None]:
    """The mark comes before the changes: a start in between must not undo a revert."""
    was = is_reverted(paths, key)
    set_reverted(paths, key, reverted)
    try:
        yield
    except BaseException:
        set_reverted(paths, key, was)
        raise


def record_incident(
    paths: Paths, name: str, key: str, phase: str, message: str, refused: bool
) -> None:
    incident = {
        "domain": name,
        "uuid": None if key.startswith(XEN) else key,
        "time": times.moment(time.time()),
        "phase": phase,
    }
    path = paths.record(INCIDENTS, key)
    overflow.write_record(path, VERSION, {**incident, "message": message, "refused": refused})


def key_of(incident: dict[str, Any]) -> str:
    return str(incident["uuid"] or XEN + incident["domain"])


def clear_incident(paths: Paths, key: str, even_refusal: bool = True) -> None:
    """A failed start is kept as a refusal is, since only another start can show it to be over."""
    path = paths.record(INCIDENTS, key)
    incident = {} if even_refusal else _read_incident(path) or {}
    if not incident.get("refused") and incident.get("phase") != START:
        overflow.remove(path)


def clear_failed_start(paths: Paths, key: str) -> None:
    path = paths.record(INCIDENTS, key)
    with suppress(OSError):
        if (_read_incident(path) or {}).get("phase") == START:
            overflow.remove(path)


def was_refused(paths: Paths, key: str, since: float) -> bool:
    path = paths.record(INCIDENTS, key)
    is_refusal = (_read_incident(path) or {}).get("refused")
    return bool(is_refusal) and os.path.getmtime(overflow.locate(path)) >= since


def incidents(paths: Paths) -> list[dict[str, Any]]:
    """The latest for each domain, oldest first."""
    found = map(_read_incident, overflow.records(paths, INCIDENTS))
    return sorted(filter(None, found), key=lambda incident: incident["time"])


def _read_incident(path: str) -> dict[str, Any] | None:
    """A damaged record must not make `status` fail. The log has the incident too."""
    try:
        return overflow.read_record(path, VERSION)
    except Refused:
        return None
