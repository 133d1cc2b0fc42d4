"""The hook of libvirt's libxl driver. It never calls libvirt.

Such a domain runs Xen's stock scripts and has its threads adopted like any other. The hook adds a
check before anything is built, and covers guests that run no script of ours.
"""

from __future__ import annotations

import sys

from vm_iopolicy.hooks.guard import Guard, uuid_in
from vm_iopolicy.util.paths import Paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.xen.guest_devices import Machine
    from vm_iopolicy.policy.store import PolicySet

CHECKING, STARTED, RELEASE = ("prepare", "migrate"), "started", "release"
BY_QEMU = ("qemu", "file")


def main(paths: Paths, name: str, phase: str) -> int:
    if phase not in (*CHECKING, STARTED, RELEASE):
        return 0
    guard = Guard()
    try:
        xml = sys.stdin.buffer.read()
        if phase == RELEASE:
            from vm_iopolicy.hypervisors.xen import enforce
            from vm_iopolicy.hypervisors.xen.dom0 import xenstore

            with xenstore.connect() as store:
                enforce.release_vanished(store, paths)
            return 0
        from vm_iopolicy.policy import store as policy_store

        uuid = uuid_in(xml)
        policies = policy_store.load(paths)
        if policies.concerns(name, uuid):
            return _act(paths, policies, name, uuid, phase, xml, guard)
    except Exception as error:
        print(f"vm-iopolicy: {type(error).__name__}: {error}", file=sys.stderr)
    return int(guard.raised)


def _act(
    paths: Paths, policies: PolicySet, name: str, uuid: str, phase: str, xml: bytes, guard: Guard
) -> int:
    import contextlib

    from vm_iopolicy.actions.start_record import Admission
    from vm_iopolicy.hooks import xen_phases
    from vm_iopolicy.hooks.guard import report_failure
    from vm_iopolicy.hypervisors.xen import enforce
    from vm_iopolicy.hypervisors.xen.dom0 import identity, xenstore
    from vm_iopolicy.hypervisors.xen.requirements import Requirements
    from vm_iopolicy.state import domain_state, pause

    key = enforce.key_of(name)
    reverted, lenient = domain_state.is_reverted(paths, key), pause.current(paths) is not None
    admission = Admission(paths, policies, name, key)
    if phase == STARTED and not admission.was_strict():
        lenient = True
    try:
        # At `started` the guest is already running, and a failure would kill it.
        policy = guard.resolve(
            lambda: policies.resolve(name, uuid, reverted), phase != STARTED, lenient
        )
        if phase == "prepare":
            admission.record(bool(policy and policy.settings.get("strict") and not lenient))
        if reverted and not policy:
            return 0
        if phase != STARTED:
            xen_phases.vet(Requirements(_machine(xml), policy, policies.host, paths, False))
            return 0
        vet = enforce.check_unless_paused if lenient else xen_phases.vet
        with xenstore.connect() as store:
            for who in identity.everyone(store):
                if who.uuid == uuid:
                    enforce.apply(store, who, policy, policies.host, paths, vet)
        with contextlib.suppress(OSError):
            domain_state.clear_incident(paths, key)
    except Exception as error:
        report_failure(paths, name, key, phase, error, guard.raised)
        return int(guard.raised)
    return 0


def _machine(xml: bytes) -> Machine:
    from vm_iopolicy.hypervisors.libvirt.xml import tree
    from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, children, text
    from vm_iopolicy.hypervisors.xen import guest_devices

    root = child(tree.parse(xml, "the domain's XML"), "domain")
    devices = child(root, "devices")
    disks = []
    for disk in children(devices, "disk"):
        target = attribute(disk, "source", "file") or attribute(disk, "source", "dev") or ""
        form = attribute(disk, "driver", "type") or "raw"
        by_qemu = form != "raw" or attribute(disk, "driver", "name") in BY_QEMU
        disks.append(
            guest_devices.Disk(
                attribute(disk, "target", "dev") or "",
                target,
                guest_devices.TAP if by_qemu else guest_devices.blkback_on(target),
                form,
                removable=disk.get("device") == "cdrom",
                writable=child(disk, "readonly") is None,
                discard=attribute(disk, "driver", "discard") != "ignore",
            )
        )
    nics = [
        guest_devices.Nic(
            guest_devices.nic_names(
                n, attribute(nic, "mac", "address"), attribute(nic, "source", "bridge")
            )
        )
        for n, nic in enumerate(children(devices, "interface"))
    ]
    is_hvm = text(child(root, "os", "type")) == "hvm"
    return guest_devices.Machine(
        text(child(root, "name")) or "", is_hvm, disks, nics, is_final=True
    )
