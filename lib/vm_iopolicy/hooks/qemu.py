"""The qemu hook's way in: decides cheaply whether this call concerns us, and what a failure means.

Most domains of a host may have no policy, so this module imports next to nothing.
"""

from __future__ import annotations

import sys

from vm_iopolicy.hooks.guard import Guard, has_business, inhibit_reason, uuid_in
from vm_iopolicy.hypervisors.libvirt import NAMESPACE
from vm_iopolicy.util.paths import Paths

BEFORE_START = ("prepare", "migrate", "restore")
PHASES = (*BEFORE_START, "started", "release")


def main(paths: Paths, name: str, phase: str) -> int:
    if phase not in PHASES:
        return 0
    guard = Guard()
    try:
        xml = sys.stdin.buffer.read()
        uuid = uuid_in(xml)
        is_edited = NAMESPACE.encode() in xml
        if phase in BEFORE_START and (why := inhibit_reason(paths, name, guard)):
            print(f"vm-iopolicy: {name} cannot start here: {why}", file=sys.stderr)
            return 1
        if is_edited and phase != "migrate":
            _follow_start(paths, name, uuid, phase, xml)
        if phase == "release":
            if has_business(paths, uuid):
                from vm_iopolicy.hooks import qemu_phases

                qemu_phases.release(paths, name, uuid)
            return 0
        from vm_iopolicy.policy import store

        policies = store.load(paths)
        if not policies.concerns(name, uuid) and not is_edited:
            return 0
        if phase == "migrate":
            _follow_start(paths, name, uuid, phase, xml)
        from vm_iopolicy.hooks import qemu_phases

        return qemu_phases.Call(paths, policies, name, uuid, phase, guard).run(xml)
    except Exception as error:
        print(f"vm-iopolicy: {type(error).__name__}: {error}", file=sys.stderr)
        return int(guard.raised)


def _follow_start(paths: Paths, name: str, uuid: str, phase: str, xml: bytes) -> None:
    from vm_iopolicy.hypervisors.libvirt import start_monitor

    start_monitor.follow(paths, name, uuid, phase, xml)
