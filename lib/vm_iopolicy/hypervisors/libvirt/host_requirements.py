"""Finds what the policy of a libvirt domain requires of the host, rather than of its definition."""

from __future__ import annotations

import functools

from vm_iopolicy.engine import requirements
from vm_iopolicy.hypervisors.libvirt.settings import limits
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.engine.guest import Guest
    from vm_iopolicy.engine.settings.disk_controllers import HostDisks
    from vm_iopolicy.engine.settings.requirement import Requirement
    from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
    from vm_iopolicy.policy.runtime.resolved import Policy


def requirements_on_host(
    definition: Definition, guest: Guest, policy: Policy | None, host: HostDisks
) -> list[Requirement]:
    by_qemu = bool(policy and limits.qemu_enforces_io_limit(definition, policy))
    find_cap = functools.partial(limits.find_cap, definition, by_qemu)
    return requirements.assess(guest, policy, host, find_cap, enforce_io_limit=not by_qemu)
