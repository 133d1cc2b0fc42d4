"""The entry point of libvirt's qemu hook. It decides cheaply whether a call concerns us.

Most domains of a host may have no policy, so this module imports very little.
"""

from __future__ import annotations

import os
import sys

from vm_iopolicy.hooks.early_checks import may_hold_resources, tags_in, uuid_in
from vm_iopolicy.hooks.guard import Guard
from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.libvirt import CAPS_NAMESPACE, NAMESPACE
from vm_iopolicy.util.paths import RUN_DIR, Paths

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
        if phase in BEFORE_START and (reason := guard.check_inhibit(paths, name)):
            print(f"vm-iopolicy: {name} cannot start here: {reason}", file=sys.stderr)
            return 1
        if is_edited and phase != "migrate":
            _follow_start(paths, name, uuid, phase, xml)
        if phase == "release":
            if may_hold_resources(paths, uuid):
                from vm_iopolicy.hooks.qemu_phases import release

                release(paths, name, uuid)
            return 0
        from vm_iopolicy.policy import store
        from vm_iopolicy.policy.runtime.domain_id import DomainId

        policies, domain = store.load(paths), DomainId(name, uuid, lambda: tags_in(xml))
        if not (policies.concerns(domain) or is_edited or CAPS_NAMESPACE.encode() in xml):
            if phase == "prepare":
                _mark_as_unmanaged(name)
            return 0
        if phase == "migrate":
            _follow_start(paths, name, uuid, phase, xml)
        from vm_iopolicy.actions.admit import Admission
        from vm_iopolicy.hooks.qemu_phases import run

        return run(Admission(paths, policies, guard, domain, uuid, phase), xml)
    except Exception as error:
        return guard.crashed(error)


def _mark_as_unmanaged(name: str) -> None:
    """Tell the shell stub that the `started` phase has nothing to do. The stub removes the mark.

    If the domain gets a policy in between, the service applies it when the guest has started.
    """
    folder = kernel_files.path(f"{RUN_DIR}/unmanaged")
    try:
        os.makedirs(folder, exist_ok=True)
        os.close(os.open(f"{folder}/qemu-{name}", os.O_WRONLY | os.O_CREAT, 0o644))
    except OSError:
        return  # Without the mark, `started` runs this program again.


def _follow_start(paths: Paths, name: str, uuid: str, phase: str, xml: bytes) -> None:
    from vm_iopolicy.hypervisors.libvirt import start_monitor

    start_monitor.follow(paths, name, uuid, phase, xml)
