"""Chooses where steering caps a guest's disk: in io.max, or in one of QEMU's throttles."""

from __future__ import annotations

from vm_iopolicy.engine.settings.guest_images import Cap, Image
from vm_iopolicy.hypervisors.libvirt.settings.limits import GROUP, throttle_obstacle
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.host.block.disks import Disk
    from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition


def find_cap(definition: Definition, has_io_limit: bool, image: Image, device: Disk | None) -> Cap:
    """Choose where steering caps a disk. `has_io_limit` says that all disks share one throttle.

    io.max needs no call to libvirt, so it comes first where it counts exactly the disk's requests.
    """
    disk, storage = image.disk, image.storage
    is_own_device = storage and storage.kind == "block" and not storage.is_partition
    is_exact = is_own_device and disk.direct and disk.format == "raw" and not disk.backing
    obstacle = throttle_obstacle(definition, disk)
    if device and not disk.passthrough and (is_exact or obstacle):
        return Cap(device)
    if obstacle:
        return Cap(obstacle=obstacle)
    sharing = [disk.name, *definition.throttle_group(disk.name)]
    return Cap(throttle=GROUP if has_io_limit else min(sharing))
