"""Reads the disks and interfaces of a Xen domain from the XML of libvirt's libxl driver."""

from __future__ import annotations

from vm_iopolicy.hypervisors.libvirt.xml import tree
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, children, text
from vm_iopolicy.hypervisors.xen import guest_devices

# The names of the disk drivers that QEMU serves, rather than blkback.
BY_QEMU = ("qemu", "file")


def devices_of(xml: bytes) -> guest_devices.GuestDevices:
    root = child(tree.parse(xml, "the domain's XML"), "domain")
    devices = child(root, "devices")
    disks = []
    for disk in children(devices, "disk"):
        target = attribute(disk, "source", "file") or attribute(disk, "source", "dev") or ""
        form = attribute(disk, "driver", "type") or "raw"
        by_qemu = form != "raw" or attribute(disk, "driver", "name") in BY_QEMU
        disks.append(
            guest_devices.XenDisk(
                attribute(disk, "target", "dev") or "",
                target,
                guest_devices.TAP if by_qemu else guest_devices.blkback_backing(target),
                form,
                removable=disk.get("device") == "cdrom",
                writable=child(disk, "readonly") is None,
                discard=attribute(disk, "driver", "discard") != "ignore",
            )
        )
    nics = [
        guest_devices.XenNic(
            guest_devices.nic_names(
                n, attribute(nic, "mac", "address"), attribute(nic, "source", "bridge")
            )
        )
        for n, nic in enumerate(children(devices, "interface"))
    ]
    is_hvm = text(child(root, "os", "type")) == "hvm"
    return guest_devices.GuestDevices(
        text(child(root, "name")) or "", is_hvm, disks, nics, has_fixed_backends=True
    )
