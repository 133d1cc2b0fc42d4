"""Advises on a guest's virtual devices: disk buses, cache modes, iothreads and interfaces."""

from __future__ import annotations

import os
from collections.abc import Iterator

from vm_iopolicy.doctor.checks.base import (
    ADVICE,
    NEXT_START,
    WARNING,
    Checks,
    Results,
    check_each_guest,
)
from vm_iopolicy.doctor.facts import (
    LIBVIRT,
    VIRTIO_BLK,
    VIRTIO_SCSI,
    XEN,
    XEN_PV,
    DiskFacts,
    Facts,
    GuestConfig,
    GuestFacts,
    HypervisorFacts,
    StorageFacts,
    known,
)
from vm_iopolicy.util.wording import count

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

CHECKS = Checks()


@CHECKS.add(
    "cache-unsafe", WARNING, "flushes are ignored, so a crash of the host corrupts the disk"
)
def cache_unsafe(facts: Facts) -> Results:
    def examine(_: GuestFacts, config: GuestConfig) -> Iterator[str]:
        for disk in config.disks:
            if disk.cache == "unsafe" and disk.writable:
                yield f"{disk.name} (btrfs)" if _must_be_cached(facts, disk) else disk.name

    disks = (disk for guest in facts.guests for config in guest.configs for disk in config.disks)
    on_btrfs = any(disk.cache == "unsafe" and _must_be_cached(facts, disk) for disk in disks)
    mode = "`cache: none`" + (", or on btrfs `cache: writeback`," if on_btrfs else "")
    remedy = (
        f"Unless its data can be thrown away, give the disk {mode} in the guest's policy. "
        f"{NEXT_START}"
    )
    return check_each_guest(facts, examine, remedy, only=LIBVIRT)


@CHECKS.add(
    "btrfs-direct", WARNING, "direct writes to btrfs can store wrong checksums on this kernel"
)
def btrfs_direct(facts: Facts) -> Results:
    def examine(_: GuestFacts, config: GuestConfig) -> Iterator[str]:
        direct = (disk for disk in config.disks if disk.cache in ("none", "directsync"))
        return (disk.name for disk in direct if disk.writable and _must_be_cached(facts, disk))

    remedy = (
        "Blocks with a wrong checksum can no longer be read. Give the disk `cache: writeback` and "
        "`aio: threads` in the guest's policy. Or shut the guest down, and copy the image into a "
        "folder that has had `chattr +C`. Linux 6.12.77 and 6.15 are safe."
    )
    return check_each_guest(facts, examine, remedy)


@CHECKS.add("cache-writeback", ADVICE, "unflushed writes are lost if the host crashes")
def cache_writeback(facts: Facts) -> Results:
    def examine(_: GuestFacts, config: GuestConfig) -> Iterator[str]:
        cached = (disk for disk in config.disks if disk.cache == "writeback")
        local = (disk for disk in cached if disk.path and disk.writable)
        able = (disk for disk in local if not _lacks_direct_io(facts, disk))
        return (disk.name for disk in able if not _must_be_cached(facts, disk))

    remedy = (
        "Keep the cache only with reliable power and backups. Otherwise give the disk "
        "`cache: none` in the guest's policy."
    )
    remedies = {LIBVIRT: f"{remedy} {NEXT_START}", XEN: f"{remedy} It needs no restart."}
    return check_each_guest(facts, examine, remedies)


@CHECKS.add("vhost-user", WARNING, "another process serves the disk, so no weight or limit applies")
def vhost_user(facts: Facts) -> Results:
    def examine(_: GuestFacts, config: GuestConfig) -> Iterator[str]:
        return (disk.name for disk in config.disks if disk.is_vhost_user)

    remedy = (
        "Set its limits in the process that serves it, such as SPDK. Or shut the guest down, stop "
        "serving the disk, and attach the data as an ordinary virtio disk with `virsh edit`. The "
        "guest needs no other driver."
    )
    return check_each_guest(facts, examine, remedy, only=LIBVIRT)


@CHECKS.add(
    "emulated-disk", ADVICE, "an emulated disk controller is much slower than a paravirtual one"
)
def emulated_disk(facts: Facts) -> Results:
    def examine(_: GuestFacts, config: GuestConfig) -> Iterator[str]:
        slow = (disk for disk in config.disks if disk.bus not in (*VIRTIO, XEN_PV))
        return (f"{disk.name} ({disk.bus})" for disk in slow if not disk.is_lun)

    on_xen = (
        "Install Xen's PV drivers in the guest (Linux: xen-blkfront in the initramfs), and mount "
        "by UUID, since the disks' names change. Remove any `xen_platform_pci=0` from its config, "
        "then shut it down and create it again. A guest that is still booting has none loaded yet."
    )
    return check_each_guest(facts, examine, {LIBVIRT: TO_VIRTIO_BLK, XEN: on_xen})


@CHECKS.add(
    "virtio-scsi", ADVICE, "for a few disks, virtio-blk has a shorter path than virtio-scsi"
)
def virtio_scsi(facts: Facts) -> Results:
    def examine(_: GuestFacts, config: GuestConfig) -> Iterator[str]:
        on_scsi = [disk for disk in config.disks if disk.bus == VIRTIO_SCSI]
        if len(config.disks) <= FEW_DISKS and not any(d.is_lun or d.shared for d in on_scsi):
            yield from (disk.name for disk in on_scsi)

    return check_each_guest(facts, examine, TO_VIRTIO_BLK, only=LIBVIRT)


@CHECKS.add("no-iothread", ADVICE, "a disk has no iothread, so its I/O waits in QEMU's main loop")
def no_iothread(facts: Facts) -> Results:
    def examine(_: GuestFacts, config: GuestConfig) -> Iterator[str]:
        capable = (disk for disk in config.disks if disk.bus in VIRTIO and not disk.is_vhost_user)
        return (disk.name for disk in capable if not disk.has_iothread)

    remedy = (
        "Put `iothreads: {count: 1}` in the guest's policy. `profile: general` has it too, but "
        "also has a weight, which makes the service steer any storage that is not calibrated. "
        f"{NEXT_START}"
    )
    return check_each_guest(facts, examine, remedy, only=LIBVIRT)


@CHECKS.add("few-vcpus", ADVICE, "a guest may have too few vCPUs for its I/O")
def few_vcpus(facts: Facts) -> Results:
    def examine(guest: GuestFacts, config: GuestConfig) -> Iterator[str]:
        # xen-tools gives every guest a second disk, for swap.
        data = [
            d for d in config.disks if d.writable and "swap" not in os.path.basename(d.path or "")
        ]
        tasks, evidence = max(
            (len(data), f"it has {len(data)} data disks"),
            (config.iothreads, f"it has {config.iothreads} iothreads"),
            (2 * guest.has_io_priority, "its policy gives it a high weight or a minimum"),
            key=lambda pair: pair[0],
        )
        if config.vcpus < min(tasks, ENOUGH_VCPUS):
            yield f"only {count(config.vcpus, 'vCPU')}, though {evidence}"

    remedy = (
        "If the guest is short of CPU under load and the host has some to spare, give it a vCPU "
        f"for each task that does much I/O, up to about {ENOUGH_VCPUS}:"
    )
    remedies = {
        LIBVIRT: f"{remedy} raise `<vcpu>`, and any `<topology>`, in `virsh edit`. {NEXT_START}",
        XEN: f"{remedy} raise `vcpus` in its config. {NEXT_START}",
    }
    return check_each_guest(facts, examine, remedies)


@CHECKS.add("bridge-missing", WARNING, "a guest's bridge or network is missing, so it cannot start")
def bridge_missing(facts: Facts) -> Results:
    interfaces = known(facts.interfaces)
    libvirt = facts.hypervisors.get(LIBVIRT)
    present = {
        "bridge": interfaces.bridges,
        "interface": interfaces.names,
        "network": libvirt.networks if isinstance(libvirt, HypervisorFacts) else frozenset(),
    }

    def examine(_: GuestFacts, config: GuestConfig) -> Iterator[str]:
        return (
            f"the {kind} {name}" for kind, name in config.attachments if name not in present[kind]
        )

    remedy = (
        "Correct the name in the guest's definition, or make the bridge; see "
        "bridge-utils-interfaces(5). Do that from a console: moving the host's own interface into "
        "a bridge cuts its connections."
    )
    network = "Start a network with `virsh net-start`, and at boot with `virsh net-autostart`."
    return check_each_guest(facts, examine, {LIBVIRT: f"{remedy} {network}", XEN: remedy})


def _must_be_cached(facts: Facts, disk: DiskFacts) -> bool:
    backing = facts.backings.get(disk.path or "")
    return isinstance(backing, StorageFacts) and not backing.direct_writes_are_safe


def _lacks_direct_io(facts: Facts, disk: DiskFacts) -> bool:
    backing = facts.backings.get(disk.path or "")
    return isinstance(backing, StorageFacts) and not backing.has_direct_io
