"""The hook of libvirt's libxl driver. It never calls libvirt.

Such a domain runs Xen's stock scripts, and the service adopts its threads like any other's. The
hook adds a check before the domain is built, and covers guests that run no script of ours.
"""

from __future__ import annotations

import sys
from contextlib import suppress

from vm_iopolicy.hooks.early_checks import tags_in, uuid_in
from vm_iopolicy.hooks.guard import Guard
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.policy.store import PolicySet

BEFORE_START = ("prepare", "migrate")
PHASES = (*BEFORE_START, "started", "release")


def main(paths: Paths, name: str, phase: str) -> int:
    if phase not in PHASES:
        return 0
    guard = Guard()
    try:
        xml = sys.stdin.buffer.read()
        if phase == "release":
            from vm_iopolicy.hypervisors.xen import enforce
            from vm_iopolicy.hypervisors.xen.dom0 import xenstore

            with xenstore.connect() as store:
                enforce.release_vanished(store, paths)
            return 0
        if phase in BEFORE_START and (reason := guard.check_inhibit(paths, name)):
            print(f"vm-iopolicy: {name} cannot start here: {reason}", file=sys.stderr)
            return 1
        from vm_iopolicy.policy import store as policy_store

        domain = DomainId(name, uuid_in(xml), lambda: tags_in(xml))
        if phase in BEFORE_START:
            from vm_iopolicy.hypervisors.xen import tags as xen_tags

            # The service finds Xen's guests without libvirt, and so cannot read their XML.
            with suppress(Refused, OSError):
                xen_tags.remember(domain.uuid, domain.tags())
        policies = policy_store.load(paths)
        if not policies.concerns(domain):
            return 0
        return _admit(paths, policies, guard, domain, phase, xml)
    except Exception as error:
        return guard.crashed(error)


def _admit(
    paths: Paths, policies: PolicySet, guard: Guard, domain: DomainId, phase: str, xml: bytes
) -> int:
    from vm_iopolicy.actions.admit import Admission
    from vm_iopolicy.hypervisors.xen import enforce, libxl_xml
    from vm_iopolicy.hypervisors.xen.dom0 import identity, xenstore
    from vm_iopolicy.hypervisors.xen.requirements import Requirements
    from vm_iopolicy.hypervisors.xen.start_check import XenStart

    admission = Admission(paths, policies, guard, domain, enforce.key_of(domain.name), phase)

    def check(requirements: Requirements) -> None:
        admission.check(XenStart(requirements))

    try:
        policy = admission.resolve()
        if admission.is_reverted and not policy:
            return 0
        if phase in BEFORE_START:
            check(Requirements(libxl_xml.devices_of(xml), policy, policies.host, paths))
            return 0
        # The guest runs by now, so only a strict policy needs the checks of a start again.
        recheck = check if admission.is_strict else None
        with xenstore.connect() as store:
            for running in identity.running_domains(store):
                if running.uuid == domain.uuid:
                    enforce.apply(store, running, policy, policies.host, paths, recheck)
    except Exception as error:
        admission.report(error)
        return int(guard.is_armed)
    admission.succeeded()
    return 0
