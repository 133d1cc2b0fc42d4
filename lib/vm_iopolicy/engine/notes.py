"""Small records about single domains: that one is reverted, and what last went wrong for it."""

from __future__ import annotations

import os
import time
from typing import Any

from vm_iopolicy import files
from vm_iopolicy.paths import Paths

VERSION = 1
REVERTED = "reverted"
INCIDENTS = "incidents"


def path_of(paths: Paths, folder: str, uuid: str) -> str:
    """Hex digits and dashes stand for themselves, and nothing else reaches the file's name."""
    name = "".join(c if c in "0123456789abcdef-" else f"%{ord(c):x}" for c in uuid.lower())
    return paths.in_state(folder, f"{name}.json")


def is_reverted(paths: Paths, uuid: str) -> bool:
    return os.path.exists(path_of(paths, REVERTED, uuid))


def set_reverted(paths: Paths, uuid: str, reverted: bool) -> None:
    if not reverted:
        files.remove(path_of(paths, REVERTED, uuid))
    elif not is_reverted(paths, uuid):
        files.write_record(path_of(paths, REVERTED, uuid), VERSION, {"uuid": uuid})


def record_incident(
    paths: Paths, name: str, uuid: str, phase: str, message: str, refused: bool
) -> None:
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    incident = {"domain": name, "uuid": uuid, "time": when, "phase": phase}
    incident_path = path_of(paths, INCIDENTS, uuid)
    files.write_record(incident_path, VERSION, {**incident, "message": message, "refused": refused})


def clear_incident(paths: Paths, uuid: str, even_refusal: bool = True) -> None:
    path = path_of(paths, INCIDENTS, uuid)
    if even_refusal or not (files.read_record(path, VERSION) or {}).get("refused"):
        files.remove(path)


def incidents(paths: Paths) -> list[dict[str, Any]]:
    """The latest for each domain, oldest first."""
    folder = paths.in_state(INCIDENTS)
    names = os.listdir(folder) if os.path.isdir(folder) else []
    found = [
        files.read_record(os.path.join(folder, name), VERSION)
        for name in names
        if not name.startswith(".")
    ]
    return sorted(filter(None, found), key=lambda incident: incident["time"])
