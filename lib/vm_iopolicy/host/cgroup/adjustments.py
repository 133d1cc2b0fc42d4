"""Applies and removes the governor's temporary adjustments of single lines in cgroup files.

Knobs read the line that an adjustment has replaced, so an adjustment never counts as drift and
never becomes an original value. An adjustment ends where anyone else overwrites it. To change
adjustments, a caller must hold the ledger's lock.
"""

from __future__ import annotations

import errno
from collections.abc import Iterable

from vm_iopolicy.host import kernel_files
from vm_iopolicy.util import files
from vm_iopolicy.util.light_typing import Any
from vm_iopolicy.util.paths import RUN_DIR

VERSION = 1
RECORD = f"{RUN_DIR}/trims.json"
# The text that removes a device's line from each file.
BLANK = {"io.weight": "default", "io.max": "rbps=max wbps=max riops=max wiops=max"}

Place = tuple[str, str]  # A file, and a device's number.

_cache: dict[str, Any] = {}


def lines(file: str) -> dict[str, str]:
    """Return the lines that the kernel has now, by their first word."""
    parts = (line.partition(" ") for line in (kernel_files.read_optional(file) or "").splitlines())
    return {device: rest for device, _, rest in parts if rest}


def original_lines(file: str) -> dict[str, str]:
    """Return the lines that the file would have without any adjustment."""
    found, adjusted = lines(file), _of_file(file)
    # This reader may hold no lock, and an adjustment that was removed meanwhile is no longer
    # recorded. So read until the file has stayed the same.
    while (again := lines(file)) != found:
        found, adjusted = again, _of_file(file)
    for device, adjustment in adjusted.items():
        found[device] = _without(adjustment, found.get(device)) or ""
    return {device: line for device, line in found.items() if line}


def places() -> list[Place]:
    """Return the place of every recorded adjustment."""
    return [(file, device) for file, adjusted in _load().items() for device in adjusted]


def apply(file: str, device: str, line: str) -> None:
    """Record and write an adjustment. `line` must be formatted as the kernel prints it."""
    announce({(file, device): line})
    write(file, device, line)


def announce(due: dict[Place, str]) -> None:
    """Record the lines that the caller is about to `write`."""
    record = _load()
    for (file, device), line in due.items():
        found, adjustment = lines(file).get(device), record.get(file, {}).get(device)
        beneath = _without(adjustment, found) if adjustment else found
        # The record is written first, and has both the old and the new line. It is then correct
        # for readers that hold no lock, and after a crash.
        record.setdefault(file, {})[device] = {
            "beneath": beneath,
            "written": [line] if found == beneath else [found, line],
        }
    _save(record)


def remove(chosen: Iterable[Place]) -> None:
    """Restore the original lines.

    If the kernel refuses one, that adjustment stays recorded, and the error is raised after the
    others have been removed.
    """
    record, refusals, has_changed = _load(), [], False
    for file, device in chosen:
        if not (adjustment := record.get(file, {}).get(device)):
            continue
        try:
            found = lines(file).get(device)
            if (original := _without(adjustment, found)) != found:
                write(file, device, original or BLANK[file.rpartition("/")[2]])
        except OSError as error:
            refusals.append(error)
            continue
        del record[file][device]
        has_changed = True
    # The record is saved last, so that a full filesystem keeps no adjustment in force.
    if has_changed:
        _save(record)
    if refusals:
        raise refusals[0]


def forget(file: str, device: str) -> None:
    """Drop the record of an adjustment whose line the caller has just overwritten."""
    record = _load()
    if record.get(file, {}).pop(device, None):
        _save(record)


def write(file: str, device: str, line: str) -> None:
    try:
        kernel_files.write(file, f"{device} {line}")
    except OSError as error:
        # The cgroup or the disk can disappear at any moment.
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise


def _without(adjustment: dict[str, Any], found: str | None) -> str | None:
    """Return what the line would be without the adjustment.

    A write to io.max keeps the fields that it does not name, so the rest of a cap can still be
    there. Only its bandwidth shows that, because a limit could have the same IOPS by chance.
    """
    beneath: str | None = adjustment["beneath"]
    if found in adjustment["written"]:
        return beneath
    if not found or "riops=" not in found:
        return found
    original = (beneath or BLANK["io.max"]).split()
    ours = {field for line in adjustment["written"] for field in line.split()} - set(original)
    if not any("bps=" in field for field in ours.intersection(found.split())):
        return found
    fields = zip(found.split(), original, strict=True)
    line = " ".join(earlier if field in ours else field for field, earlier in fields)
    return None if line == BLANK["io.max"] else line


def _of_file(file: str) -> dict[str, Any]:
    """Return a file's adjustments. They are cached, because each cycle asks for every cgroup."""
    text = kernel_files.read_optional(RECORD)
    if text != _cache.get("text", ""):
        _cache.update(files=_load(), text=text)
    found: dict[str, Any] = _cache.get("files", {}).get(file, {})
    return found


def _load() -> dict[str, Any]:
    found: dict[str, Any] = (files.read_record(kernel_files.path(RECORD), VERSION) or {}).get(
        "files", {}
    )
    return found


def _save(record: dict[str, Any]) -> None:
    kept = {file: adjusted for file, adjusted in record.items() if adjusted}
    if kept:
        files.write_record(kernel_files.path(RECORD), VERSION, {"files": kept})
    else:
        files.remove(kernel_files.path(RECORD))
