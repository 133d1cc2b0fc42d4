"""The qemu hook's way in: decides cheaply whether this call concerns us, and what a failure means.

Most domains of a host may have no policy, so this module imports next to nothing.
"""

from __future__ import annotations

import sys

from vm_iopolicy.hypervisors.guard import Guard
from vm_iopolicy.hypervisors.libvirt import NAMESPACE
from vm_iopolicy.paths import LEDGER, Paths

PHASES = ("prepare", "started", "migrate", "restore", "release")


def main(paths: Paths, name: str, phase: str) -> int:
    if phase not in PHASES:
        return 0
    guard = Guard()
    try:
        xml = sys.stdin.buffer.read()
        uuid = xml.partition(b"<uuid>")[2].partition(b"</uuid>")[0].decode().strip().lower()
        if phase == "release":
            if _has_business(paths, uuid):
                from vm_iopolicy.hypervisors.libvirt import phases

                phases.release(paths, name, uuid)
            return 0
        from vm_iopolicy.policy import store

        policies = store.load(paths)
        if not policies.concerns(name, uuid) and NAMESPACE.encode() not in xml:
            return 0
        from vm_iopolicy.hypervisors.libvirt import phases

        return phases.Call(paths, policies, name, uuid, phase, guard).run(xml)
    except Exception as error:
        print(f"vm-iopolicy: {type(error).__name__}: {error}", file=sys.stderr)
        return int(guard.raised)


def _has_business(paths: Paths, uuid: str) -> bool:
    """Whether the ledger names the domain or has an open journal, found without importing json."""
    try:
        with open(paths.in_state(LEDGER), "rb") as file:
            ledger = file.read()
    except FileNotFoundError:
        return False
    return f'"{uuid}"'.encode() in ledger or b'"journal": []' not in ledger
