"""Lets libvirt try an edited definition before it is stored.

libvirt validates the XML and builds QEMU's command line from it, and starts nothing. That finds
faults which `define` accepts, such as hugepages without a hugetlbfs mount.
"""

from __future__ import annotations

from collections.abc import Callable

from vm_iopolicy.hypervisors.libvirt.connection import DomainHandle, api
from vm_iopolicy.hypervisors.libvirt.settings.render import Revision
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.hypervisors.libvirt.xml.tree import children

# For other devices libvirt may act on the host even in a trial: 9.0 creates an interface's tap.
TRIED_DEVICES = ("emulator", "disk", "controller", "memory", "iommu")


def rejections(
    domain: DomainHandle,
    stored: Definition,
    revision: Revision,
    revise_without: Callable[[dict[str, str]], Revision],
) -> dict[str, str]:
    """Return libvirt's reason for each key of `revision` that it does not accept."""

    def error_without(keys: list[str]) -> str | None:
        return _trial_error(domain, stored, revise_without(dict.fromkeys(keys, "")))

    if not _trial_error(domain, stored, revision):
        return {}
    left_out = [setting.key for setting in revision.required.settings if setting.slots]
    # The trial says nothing about our edits if the administrator's own definition fails it too.
    if error_without(left_out):
        return {}
    reasons: dict[str, str] = {}
    # Each key is tried twice, because a setting may be acceptable only together with a later one.
    for key in left_out * 2:
        if key not in left_out:
            continue
        others = [other for other in left_out if other != key]
        if error := error_without(others):
            reasons[key] = f"libvirt could not start the guest with it: {error}"
        else:
            left_out = others
    return {key: reasons[key] for key in left_out}


def _trial_error(domain: DomainHandle, stored: Definition, revision: Revision) -> str | None:
    edited = stored.copy()
    revision.write_to(edited)
    for device in children(edited.devices):
        if device.tag not in TRIED_DEVICES:
            edited.editor.remove(device)
    # A trial does not ask numad, and fails wherever it would need its answer.
    for tuning in children(edited.root, "numatune"):
        edited.editor.remove(tuning)
    for vcpus in children(edited.root, "vcpu"):
        vcpus.attrib.pop("placement", None)
    try:
        domain.connection.handle.domainXMLToNative("qemu-argv", edited.xml())
    except api.libvirtError as error:
        return str(error)
    return None
