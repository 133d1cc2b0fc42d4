"""The governor's passing adjustments, laid over single lines of cgroup files.

Knobs read what lies beneath, so a trim is never drift and never becomes an original value. A trim
is void once anyone else has written its line. Every change needs the ledger's lock.
"""

from __future__ import annotations

import errno
from collections.abc import Iterable
from typing import Any

from vm_iopolicy.host import kernel
from vm_iopolicy.util import files
from vm_iopolicy.util.paths import RUN_DIR

VERSION = 1
RECORD = f"{RUN_DIR}/trims.json"
# What takes a device's line out of each file.
BLANK = {"io.weight": "default", "io.max": "rbps=max wbps=max riops=max wiops=max"}

Place = tuple[str, str]  # A file, and a device's number.

_cache: dict[str, Any] = {}


def lines(file: str) -> dict[str, str]:
    """As the kernel has them, by their first word."""
    parts = (line.partition(" ") for line in (kernel.read_optional(file) or "").splitlines())
    return {device: rest for device, _, rest in parts if rest}


def original_lines(file: str) -> dict[str, str]:
    found, trims = lines(file), _of_file(file)
    # For a reader without the lock: a trim that was lifted meanwhile is no longer on record.
    while (again := lines(file)) != found:
        found, trims = again, _of_file(file)
    for device, trim in trims.items():
        if found.get(device) in trim["written"]:
            found[device] = trim["beneath"]
    return {device: line for device, line in found.items() if line is not None}


def places() -> list[Place]:
    return [(file, device) for file, trims in _load().items() for device in trims]


def apply(file: str, device: str, line: str) -> None:
    """`line` must be spelled as the kernel prints it."""
    announce(file, device, line)
    write(file, device, line)


def announce(file: str, device: str, line: str) -> None:
    """Records a line that the caller is about to `write`."""
    found, record = lines(file).get(device), _load()
    trim = record.get(file, {}).get(device)
    is_trimmed = trim and found in trim["written"]
    # The record comes first and knows both lines, for readers without the lock and for a crash.
    record.setdefault(file, {})[device] = {
        "beneath": trim["beneath"] if trim and is_trimmed else found,
        "written": [found, line] if is_trimmed else [line],
    }
    _save(record)


def remove(chosen: Iterable[Place]) -> None:
    """One that the kernel refuses stays on record, and is raised after the rest are lifted."""
    record, refusals, has_changed = _load(), [], False
    for file, device in chosen:
        if not (trim := record.get(file, {}).get(device)):
            continue
        try:
            if lines(file).get(device) in trim["written"]:
                write(file, device, trim["beneath"] or BLANK[file.rpartition("/")[2]])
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
    """For a caller that has just written the line itself."""
    record = _load()
    if record.get(file, {}).pop(device, None):
        _save(record)


def write(file: str, device: str, line: str) -> None:
    try:
        kernel.write(file, f"{device} {line}")
    except OSError as error:
        # The cgroup or the disk can go at any moment.
        if error.errno not in (errno.ENOENT, errno.ENODEV):
            raise


def _of_file(file: str) -> dict[str, Any]:
    """The record is parsed only when it has changed, since a round asks for every member."""
    text = kernel.read_optional(RECORD)
    if text != _cache.get("text", ""):
        _cache.update(files=_load(), text=text)
    found: dict[str, Any] = _cache.get("files", {}).get(file, {})
    return found


def _load() -> dict[str, Any]:
    found: dict[str, Any] = (files.read_record(kernel.path(RECORD), VERSION) or {}).get("files", {})
    return found


def _save(record: dict[str, Any]) -> None:
    kept = {file: trims for file, trims in record.items() if trims}
    if kept:
        files.write_record(kernel.path(RECORD), VERSION, {"files": kept})
    else:
        files.remove(kernel.path(RECORD))
