"""Advice on the devices that a guest is given."""

from __future__ import annotations

import os
from collections.abc import Iterator

from vm_iopolicy.doctor.checks.base import ADVICE, NEXT_START, WARNING, Results, check, of_guests
from vm_iopolicy.doctor.facts import (
    LIBVIRT,
    VIRTIO_BLK,
    VIRTIO_SCSI,
    XEN,
    XEN_PV,
    Backing,
    Disk,
    Facts,
    Guest,
    Hypervisor,
    Shape,
    known,
)

VIRTIO = (VIRTIO_BLK, VIRTIO_SCSI)
# Each virtio-blk disk takes a PCI slot, and a SCSI controller only one for all of its disks.
FEW_DISKS = 8
ENOUGH_VCPUS = 4
TO_VIRTIO_BLK = (
    "First, in the guest: have the virtio-blk driver load at boot (Linux: in the initramfs; "
    "Windows: viostor, tried on a spare virtio disk), and mount by UUID, or it will not boot. Then "
    "shut it down, and in `virsh edit` give the disk `<target dev='vdX' bus='virtio'/>` and no "
    "`<address>`, `<wwn>`, `<vendor>` or `<product>`. Rename the disk in its policy too."
)


@check("cache-unsafe", WARNING, "flushes are ignored, so a crash of the host corrupts the disk")
def cache_unsafe(facts: Facts) -> Results:
    def look(_: Guest, shape: Shape) -> Iterator[str]:
        for disk in shape.disks:
            if disk.cache == "unsafe" and disk.writable:
                yield f"{disk.name} (btrfs)" if _must_be_cached(facts, disk) else disk.name

    disks = (disk for guest in facts.guests for shape in guest.shapes for disk in shape.disks)
    on_btrfs = any(disk.cache == "unsafe" and _must_be_cached(facts, disk) for disk in disks)
    mode = "`cache: none`" + (", or on btrfs `cache: writeback`," if on_btrfs else "")
    remedy = (
        f"Unless its data can be thrown away, give the disk {mode} in the guest's policy. "
        f"{NEXT_START}"
    )
    return of_guests(facts, look, remedy, only=LIBVIRT)


@check("btrfs-direct", WARNING, "direct writes to btrfs can store wrong checksums on this kernel")
def btrfs_direct(facts: Facts) -> Results:
    def look(_: Guest, shape: Shape) -> Iterator[str]:
        direct = (disk for disk in shape.disks if disk.cache in ("none", "directsync"))
        return (disk.name for disk in direct if disk.writable and _must_be_cached(facts, disk))

    remedy = (
        "Blocks with a wrong checksum can no longer be read. Give the disk `cache: writeback` and "
        "`aio: threads` in the guest's policy. Or shut the guest down, and copy the image into a "
        "folder that has had `chattr +C`. Linux 6.12.77 and 6.15 are safe."
    )
    return of_guests(facts, look, remedy)


@check("cache-writeback", ADVICE, "unflushed writes wait in the host's memory, and die with it")
def cache_writeback(facts: Facts) -> Results:
    def look(_: Guest, shape: Shape) -> Iterator[str]:
        cached = (disk for disk in shape.disks if disk.cache == "writeback")
        local = (disk for disk in cached if disk.path and disk.writable)
        return (disk.name for disk in local if not _must_be_cached(facts, disk))

    remedy = (
        "Keep the cache only with reliable power and backups. Otherwise give the disk "
        "`cache: none` in the guest's policy."
    )
    remedies = {LIBVIRT: f"{remedy} {NEXT_START}", XEN: f"{remedy} It needs no restart."}
    return of_guests(facts, look, remedies)


@check("vhost-user", WARNING, "another process serves the disk, so no weight or limit holds on it")
def vhost_user(facts: Facts) -> Results:
    def look(_: Guest, shape: Shape) -> Iterator[str]:
        return (disk.name for disk in shape.disks if disk.is_vhost_user)

    remedy = (
        "Set its limits in the process that serves it, such as SPDK. Or shut the guest down, stop "
        "serving the disk, and attach the data as an ordinary virtio disk with `virsh edit`. The "
        "guest needs no other driver."
    )
    return of_guests(facts, look, remedy, only=LIBVIRT)


@check("emulated-disk", ADVICE, "an emulated disk controller is much slower than a paravirtual one")
def emulated_disk(facts: Facts) -> Results:
    def look(_: Guest, shape: Shape) -> Iterator[str]:
        slow = (disk for disk in shape.disks if disk.bus not in (*VIRTIO, XEN_PV))
        return (f"{disk.name} ({disk.bus})" for disk in slow if not disk.is_lun)

    on_xen = (
        "Install Xen's PV drivers in the guest (Linux: xen-blkfront in the initramfs), and mount "
        "by UUID, since the disks' names change. Remove any `xen_platform_pci=0` from its config, "
        "then shut it down and create it again. A guest that is still booting has none loaded yet."
    )
    return of_guests(facts, look, {LIBVIRT: TO_VIRTIO_BLK, XEN: on_xen})


@check("virtio-scsi", ADVICE, "for a few disks, virtio-blk has a shorter path than virtio-scsi")
def virtio_scsi(facts: Facts) -> Results:
    def look(_: Guest, shape: Shape) -> Iterator[str]:
        on_scsi = [disk for disk in shape.disks if disk.bus == VIRTIO_SCSI]
        if len(shape.disks) <= FEW_DISKS and not any(d.is_lun or d.shared for d in on_scsi):
            yield from (disk.name for disk in on_scsi)

    return of_guests(facts, look, TO_VIRTIO_BLK, only=LIBVIRT)


@check("no-iothread", ADVICE, "a disk's I/O waits its turn in QEMU's main loop")
def no_iothread(facts: Facts) -> Results:
    def look(_: Guest, shape: Shape) -> Iterator[str]:
        able = (disk for disk in shape.disks if disk.bus in VIRTIO and not disk.is_vhost_user)
        return (disk.name for disk in able if not disk.has_iothread)

    remedy = (
        "Put `iothreads: {count: 1}` in the guest's policy, or `profile: general`, which has it. "
        f"{NEXT_START}"
    )
    return of_guests(facts, look, remedy, only=LIBVIRT)


@check("few-vcpus", ADVICE, "a guest may have fewer vCPUs than tasks that are heavy on I/O")
def few_vcpus(facts: Facts) -> Results:
    def look(guest: Guest, shape: Shape) -> Iterator[str]:
        # xen-tools gives every guest a second disk, for swap.
        data = [
            d for d in shape.disks if d.writable and "swap" not in os.path.basename(d.path or "")
        ]
        tasks, sign = max(
            (len(data), f"{len(data)} disks"),
            (shape.iothreads, f"{shape.iothreads} iothreads"),
            (2 * guest.is_favoured, "a raised share"),
            key=lambda pair: pair[0],
        )
        if shape.vcpus < min(tasks, ENOUGH_VCPUS):
            yield f"{shape.vcpus} for {sign}"

    remedy = (
        "If it is short of CPU under load and the host has some to spare, give it a vCPU for each "
        f"such task, up to about {ENOUGH_VCPUS}:"
    )
    remedies = {
        LIBVIRT: f"{remedy} raise `<vcpu>`, and any `<topology>`, in `virsh edit`. {NEXT_START}",
        XEN: f"{remedy} raise `vcpus` in its config. {NEXT_START}",
    }
    return of_guests(facts, look, remedies)


@check("bridge-missing", WARNING, "a guest cannot start without what its interface is to join")
def bridge_missing(facts: Facts) -> Results:
    interfaces = known(facts.interfaces)
    libvirt = facts.hypervisors.get(LIBVIRT)
    present = {
        "bridge": interfaces.bridges,
        "interface": interfaces.names,
        "network": libvirt.networks if isinstance(libvirt, Hypervisor) else frozenset(),
    }

    def look(_: Guest, shape: Shape) -> Iterator[str]:
        return (
            f"the {kind} {name}" for kind, name in shape.attachments if name not in present[kind]
        )

    remedy = (
        "Correct the name in the guest's definition, or make the bridge; see "
        "bridge-utils-interfaces(5). Do that from a console: moving the host's own interface into "
        "a bridge cuts its connections."
    )
    network = "Start a network with `virsh net-start`, and at boot with `virsh net-autostart`."
    return of_guests(facts, look, {LIBVIRT: f"{remedy} {network}", XEN: remedy})


def _must_be_cached(facts: Facts, disk: Disk) -> bool:
    backing = facts.backings.get(disk.path or "")
    return isinstance(backing, Backing) and not backing.direct_writes_are_safe
