"""Passes events from any process to the service, which keeps them in the history.

Each event is a small file in /run. The folder exists only while the history is recorded.
"""

from __future__ import annotations

import os
import time

from vm_iopolicy.host import kernel_files
from vm_iopolicy.util.paths import RUN_DIR

# The number is the format's version. A file has the kind, the domain, the group and the text, each
# followed by a zero byte. Its name begins with the time in nanoseconds.
FOLDER = f"{RUN_DIR}/events-1"


def add(kind: str, text: str, domain: str | None, group: str | None) -> None:
    """This never fails."""
    folder, name = kernel_files.path(FOLDER), f"{time.time_ns()}-{os.getpid()}"
    fields = (kind, domain or "", group or "", text.replace("\0", ""))
    try:
        with open(f"{folder}/.{name}", "wb") as file:
            file.write("".join(f"{each}\0" for each in fields).encode(errors="backslashreplace"))
        os.rename(f"{folder}/.{name}", f"{folder}/{name}")
    except OSError:
        return


def take() -> list[tuple[float, list[str]]]:
    """Remove the events, and return the time and the four fields of each."""
    folder, found = kernel_files.path(FOLDER), []
    os.makedirs(folder, 0o700, exist_ok=True)
    for name in sorted(name for name in os.listdir(folder) if name[0].isdigit()):
        with open(f"{folder}/{name}", encoding="utf-8") as file:
            found.append((int(name.partition("-")[0]) / 1e9, file.read().split("\0")[:4]))
        os.unlink(f"{folder}/{name}")
    return found


def close() -> None:
    if kernel_files.exists(FOLDER):
        take()
        os.rmdir(kernel_files.path(FOLDER))
