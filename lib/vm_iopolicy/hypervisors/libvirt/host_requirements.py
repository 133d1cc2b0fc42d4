"""Finds what the policy of a libvirt domain requires of the host, rather than of its definition."""

from __future__ import annotations

from vm_iopolicy.engine import requirements
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.engine.guest import Guest
    from vm_iopolicy.engine.settings.disk_controllers import HostDisks
    from vm_iopolicy.engine.settings.guest_images import Cap, Image
    from vm_iopolicy.engine.settings.requirement import Requirement
    from vm_iopolicy.host.block.disks import Disk
    from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
    from vm_iopolicy.policy.runtime.resolved import Policy


def requirements_on_host(
    definition: Definition, guest: Guest, policy: Policy | None, host: HostDisks
) -> list[Requirement]:
    # `limits` is slow to import, and most guests' `started` hook does not need it.
    by_qemu = False
    if policy and policy.settings.get("io", {}).get("limit"):
        from vm_iopolicy.hypervisors.libvirt.settings import limits

        by_qemu = limits.qemu_enforces_io_limit(definition, policy)

    def find_cap(image: Image, device: Disk | None) -> Cap:
        from vm_iopolicy.hypervisors.libvirt import cap_placement

        return cap_placement.find_cap(definition, by_qemu, image, device)

    return requirements.assess(guest, policy, host, find_cap, enforce_io_limit=not by_qemu)
