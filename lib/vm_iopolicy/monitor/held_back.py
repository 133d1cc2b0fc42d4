"""Passes on what only the history's recorder sees: how guests are held back between two readings.

The recorder writes it to /run after each reading, for `metrics` and `status`.
"""

from __future__ import annotations

import time
from contextlib import suppress
from typing import TypedDict

from vm_iopolicy.host import kernel_files
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import RUN_DIR

VERSION = 1
FILE = f"{RUN_DIR}/held-back.json"
OLDEST_SECONDS = 180
CAUSES = ("limit", "cap", "weight")


class HeldBack(TypedDict):
    # Since the guest or the service started: the seconds for each of CAUSES, and under "missed"
    # those in which it got less than its minimum.
    seconds: dict[str, float]
    missed_with: float | None  # Its IOPS in the last reading, if they missed its minimum.


def publish(by_name: dict[str, HeldBack]) -> None:
    record = {"at": time.monotonic(), "guests": by_name}
    files.write_record(kernel_files.path(FILE), VERSION, record)


def read() -> dict[str, HeldBack]:
    """Return nothing if the recorder has stopped."""
    with suppress(Refused, OSError):
        record = files.read_record(kernel_files.path(FILE), VERSION)
        if record and time.monotonic() - record["at"] < OLDEST_SECONDS:
            return dict(record["guests"])
    return {}
