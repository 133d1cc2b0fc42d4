"""Marks the libvirt domains that may have a cap in QEMU, so that a later process can remove it.

A mark is an empty file that has the domain's UUID as its name. Like a cap, it ends at a reboot.
"""

from __future__ import annotations

import os

from vm_iopolicy.host import kernel_files
from vm_iopolicy.util import files
from vm_iopolicy.util.paths import RUN_DIR

FOLDER = f"{RUN_DIR}/capped"


def uuids() -> list[str]:
    return kernel_files.entries(FOLDER)


def is_marked(uuid: str) -> bool:
    return kernel_files.exists(f"{FOLDER}/{uuid}")


def mark(uuid: str) -> None:
    if not is_marked(uuid):
        os.makedirs(kernel_files.path(FOLDER), exist_ok=True)
        os.close(os.open(kernel_files.path(f"{FOLDER}/{uuid}"), os.O_WRONLY | os.O_CREAT, 0o644))


def unmark(uuid: str) -> None:
    files.remove(kernel_files.path(f"{FOLDER}/{uuid}"))
