"""Runs the qemu hook's phases for a domain that has, or had, a policy. It never calls libvirt.

Only the phases before a start check the definition, so they import the modules for that themselves.
"""

from __future__ import annotations

import sys

from vm_iopolicy.engine import ledger, requirements
from vm_iopolicy.engine.findings import unmet
from vm_iopolicy.engine.guest import Guest, PageRequirement
from vm_iopolicy.engine.settings.disk_controllers import HostDisks
from vm_iopolicy.engine.settings.requirement import Requirement
from vm_iopolicy.engine.transaction import log_changes
from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.host_requirements import requirements_on_host
from vm_iopolicy.hypervisors.libvirt.start_check import QemuStart
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.util.errors import Error, Refused
from vm_iopolicy.util.light_typing import TYPE_CHECKING
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.actions.admit import Admission
    from vm_iopolicy.hypervisors.libvirt.settings.render import Revision


def run(admission: Admission, xml: bytes) -> int:
    """Handle any phase but `release`, and return the hook's exit status."""
    handle = {"prepare": _prepare, "started": _started}.get(admission.phase, _rewrite)
    try:
        # A rewrite with only the valid files would take the other files' settings out of the XML.
        admission.resolve(may_fall_back=lambda: handle is not _rewrite)
        handle(admission, Definition(xml))
    except Exception as error:
        admission.report(error)
        return int(admission.guard.is_armed)
    return 0


def release(paths: Paths, name: str, uuid: str) -> None:
    with ledger.locked(paths) as locked:
        changes = locked.release(uuid)
    log_changes(name, changes)


def _rewrite(admission: Admission, definition: Definition) -> None:
    """Print the XML that a migrated or restored guest is to have on this host.

    This must change nothing else: if libvirt gives up after this phase, no `release` follows.
    """
    from vm_iopolicy.hypervisors.libvirt.settings import render

    revision = _checked_revision(admission, definition, render.ARRIVING)
    if revision.alters(definition) or definition.has_cap_record:
        revision.write_to(definition)
        sys.stdout.buffer.write(definition.xml().encode())
        sys.stdout.buffer.flush()


def _prepare(admission: Admission, definition: Definition) -> None:
    from vm_iopolicy.hypervisors.libvirt.settings import native_aio, render
    from vm_iopolicy.hypervisors.libvirt.xml import guest_memory, originals

    native_aio.make_room(definition)
    policy = admission.policy
    guest = guest_description.guest_of(definition, running=False)
    policy_has_pages = policy and policy.settings.get("hugepages")
    pages_are_ours = policy_has_pages or "hugepages" in originals.read(definition)
    pages = guest_memory.page_requirements(definition) if pages_are_ours else []
    try:
        on_host = _host_requirements(admission, definition, guest)
        if policy:
            revision = _checked_revision(admission, definition, render.STORED)
            start = QemuStart(admission.name, policy, on_host, definition, revision)
            admission.check(start)
            for finding in unmet(start.expectations()):
                log.emit(finding.state, finding.describe(), log.WARNING, admission.name)
        _apply(admission, guest, on_host, pages)
    except Exception as error:
        if pages and not admission.guard.is_armed:
            _reserve_only_pages(admission, guest, pages, error)
        raise


def _reserve_only_pages(
    admission: Admission, guest: Guest, pages: list[PageRequirement], first_error: Exception
) -> None:
    """The guest starts without its policy, but its definition already asks for hugepages."""
    try:
        _apply(admission, guest, [], pages)
    except Error as error:
        # The same cause is not reported twice.
        if str(error) != str(first_error):
            admission.report(first_error)
        if not admission.is_paused:
            admission.guard.arm()
        raise


def _started(admission: Admission, definition: Definition) -> None:
    guest = guest_description.guest_of(definition, running=True)
    if not guest.process:
        raise Error(f"cannot find QEMU's process in {guest.pid_file}")
    on_host = _host_requirements(admission, definition, guest)
    admission.check(QemuStart(admission.name, admission.policy, on_host, definition, None))
    _apply(admission, guest, on_host, [])
    admission.succeeded()


def _checked_revision(admission: Admission, definition: Definition, use: str) -> Revision:
    from vm_iopolicy.hypervisors.libvirt.settings import render

    revision = render.revise(definition, admission.policy, admission.policies.host, use)
    revision.check()
    return revision


def _host_requirements(
    admission: Admission, definition: Definition, guest: Guest
) -> list[Requirement]:
    # The service, and not the hook, adds a guest without a weight to its neighbours' steering. One
    # with a weight would meanwhile turn iocost on for a calibrated disk that is being steered.
    policy, paths = admission.policy, admission.paths
    steered = ledger.steered_ids(paths, guest.uuid) if policy and policy.is_weighted else ()
    host = HostDisks(admission.policies.host if policy else {}, paths, steered)
    return requirements_on_host(definition, guest, policy, host)


def _apply(
    admission: Admission, guest: Guest, on_host: list[Requirement], pages: list[PageRequirement]
) -> None:
    targets = requirements.targets_of(on_host)
    if not (targets or pages or _ledger_needs_update(admission)):
        return
    with ledger.locked(admission.paths) as locked:
        if admission.is_paused:
            from vm_iopolicy.engine import manual_changes

            targets = manual_changes.keep(locked, targets)
        elif not guest.running:
            locked.refuse_overbooking(targets)
        changes = locked.apply(guest, targets, pages)
    log_changes(admission.name, changes)


def _ledger_needs_update(admission: Admission) -> bool:
    """Whether the ledger has an older claim of this domain, or an unfinished transaction."""
    try:
        current = ledger.Ledger(admission.paths)
    except Refused as error:
        # A damaged ledger is no reason to stop a guest that requires nothing of the host.
        log.emit("failed", error.message, log.ERROR, admission.name)
        return False
    return admission.key in current.claims or current.is_open()
