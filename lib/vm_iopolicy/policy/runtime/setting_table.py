"""The table of settings says how each hypervisor enforces each key of a domain's policy.

Rendering, undo data, import, the rules for a migration and the reference are all derived from
this table. A key that has no row, or whose row has nothing for the guest's hypervisor, is reported
as unenforceable. docs/adding-a-setting.md explains how to add a row.

Hooks read the table, so this module imports no third-party module and no driver.
"""

from __future__ import annotations

from vm_iopolicy.policy.runtime.limit_rates import RATES
from vm_iopolicy.util.light_typing import Literal, NamedTuple

Hypervisor = Literal["libvirt", "xen"]

# When a change to a key takes effect, in the words of the reference.
LIVE = "live"
NEXT_START = "next start"
CHECKED_ONLY = "checked only"
NOT_APPLICABLE = "not applicable"


class Slot(NamedTuple):
    """A place in libvirt's domain XML that we may write. Its original value is saved for undo.

    The names are stored in domains' metadata, as KIND/DEVICE/FIELD, so they must never change.
    """

    kind: str
    field: str = ""
    holds: Literal["word", "number", "cpus", "mapping"] = "word"
    # Whether libvirt can change it in a running guest. That needs a knob in libvirt/knobs.py.
    live: bool = False
    # Whether it may be rewritten when a guest arrives from a migration or from a saved image.
    changes_on_arrival: bool = False


class Prerequisite(NamedTuple):
    """One value of a key works only if another attribute of the <driver> has certain values."""

    value: str
    attribute: str
    accepted: tuple[str, ...]
    reason: str


class DriverAttribute(NamedTuple):
    """The key's value is written unchanged to an attribute of the disk's <driver> element."""

    attribute: str
    changes_on_arrival: bool = False
    # A SCSI LUN's commands bypass QEMU's block layer, where most of these attributes act.
    applies_to_luns: bool = False
    prerequisite: Prerequisite | None = None

    @property
    def takes_effect(self) -> str:
        return NEXT_START

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("disk", self.attribute, changes_on_arrival=self.changes_on_arrival),)


class DiskSpecFlag(NamedTuple):
    """The key turns one flag of an xl disk spec on or off."""

    field: str  # The flag's name in xen.guest_devices.XenDisk and in the undo comment.
    on: str  # The key's value that turns the flag on.
    off: str
    default: bool  # What xl does when the spec does not have the flag.
    needs_writable_disk: bool = False

    @property
    def takes_effect(self) -> str:
        return NEXT_START


class HandledBy(NamedTuple):
    """The key needs code of its own, and this module has it and reports the key's finding."""

    module: str  # Relative to the package. It is for readers and tests, and is never imported.
    takes_effect: str
    slots: tuple[Slot, ...] = ()


class NotApplicable(NamedTuple):
    """The key has no meaning on this hypervisor, so it does not block a strict start."""

    reason: str

    @property
    def takes_effect(self) -> str:
        return NOT_APPLICABLE


class Row(NamedTuple):
    libvirt: DriverAttribute | HandledBy | NotApplicable | None = None
    xen: DiskSpecFlag | HandledBy | NotApplicable | None = None
    # For a key whose value is a mapping: the keys inside it that the drivers handle.
    members: tuple[str, ...] = ()

    def on(
        self, hypervisor: Hypervisor
    ) -> DriverAttribute | DiskSpecFlag | HandledBy | NotApplicable | None:
        return self.xen if hypervisor == "xen" else self.libvirt


def _on_the_host(module: str, members: tuple[str, ...] = ()) -> Row:
    """Return the row of a key that the host's kernel enforces, whatever the hypervisor."""
    return Row(HandledBy(module, LIVE), HandledBy(module, LIVE), members)


def _live_slot(kind: str, field: str, holds: Literal["cpus", "mapping"]) -> Slot:
    return Slot(kind, field, holds, live=True, changes_on_arrival=True)


_WEIGHTS = "engine.settings.weights"
_SHARED_LIMITS = "engine.settings.shared_limits"
_LIBVIRT = "hypervisors.libvirt.settings"
_XEN = "hypervisors.xen.requirements"
_XEN_BACKING = "hypervisors.xen.disk_requirements"
_XEN_LIMITS = "hypervisors.xen.dom0.disk_limits"

_FIXED_LIMIT = (*RATES, "request_size")
_LIMIT = (*_FIXED_LIMIT, *(f"{part}.{rate}" for part in ("per_gib", "floor") for rate in RATES))
_BURST = (*RATES, "for")
_IOTUNE = HandledBy(f"{_LIBVIRT}.limits", LIVE, (_live_slot("disk", "iotune", "mapping"),))

# These keys say which policy applies and what a failure does. They set nothing on a guest.
CONTROL_KEYS = ("match", "version", "description", "profile", "strict", "on_failure")

# The keys are named as in findings: a group's io.weight is group.weight.
ROWS: dict[str, Row] = {
    "group": Row(
        libvirt=HandledBy(
            "hypervisors.libvirt.settings.render",
            NEXT_START,
            (Slot("partition", changes_on_arrival=True),),
        ),
        xen=HandledBy(_XEN, LIVE),
    ),
    "group.weight": _on_the_host(_WEIGHTS),
    "group.limit": _on_the_host(_SHARED_LIMITS, _FIXED_LIMIT),
    "io.weight": _on_the_host(_WEIGHTS),
    "io.class": _on_the_host("engine.settings.io_class"),
    "io.priority": _on_the_host("engine.settings.io_class"),
    "io.minimum": _on_the_host("engine.settings.minimums", ("iops",)),
    "io.limit": Row(_IOTUNE, HandledBy(_SHARED_LIMITS, LIVE), _LIMIT),
    "io.burst": Row(_IOTUNE, HandledBy(_SHARED_LIMITS, NOT_APPLICABLE), _BURST),
    "iothreads.count": Row(
        libvirt=HandledBy(
            f"{_LIBVIRT}.iothreads",
            NEXT_START,
            (
                Slot("iothreads", "", "number", changes_on_arrival=True),
                Slot("iothread", "declaration", "mapping", changes_on_arrival=True),
                Slot("disk", "iothread", "number", changes_on_arrival=True),
                Slot("scsi", "iothread", "number", changes_on_arrival=True),
            ),
        ),
        xen=NotApplicable("Xen has a thread for each ring, and the guest chooses how many rings"),
    ),
    "iothreads.cpus": Row(
        libvirt=HandledBy(f"{_LIBVIRT}.iothreads", LIVE, (_live_slot("iothread", "pin", "cpus"),)),
        xen=HandledBy(_XEN, LIVE),
    ),
    "jobs.bandwidth": Row(
        libvirt=HandledBy("hypervisors.libvirt.block_jobs", LIVE),
        xen=NotApplicable("Xen has no such jobs; use vm-iopolicy run for a backup"),
    ),
    "hugepages": Row(
        libvirt=HandledBy(
            f"{_LIBVIRT}.hugepages",
            NEXT_START,
            (Slot("hugepages", "", "mapping", changes_on_arrival=True), Slot("memory-source")),
        ),
        xen=NotApplicable("Xen has no page size for each domain: it uses the largest that it can"),
    ),
    "disks.DISK.weight": _on_the_host(_WEIGHTS),
    "disks.DISK.cache": Row(
        libvirt=DriverAttribute("cache", changes_on_arrival=True, applies_to_luns=True),
        xen=HandledBy(_XEN_BACKING, LIVE),
    ),
    "disks.DISK.aio": Row(
        libvirt=DriverAttribute(
            "io",
            changes_on_arrival=True,
            applies_to_luns=True,
            prerequisite=Prerequisite(
                "native",
                "cache",
                ("none", "directsync"),
                "native AIO needs cache: none or directsync",
            ),
        ),
        xen=NotApplicable("Xen offers no choice of AIO"),
    ),
    "disks.DISK.discard": Row(
        libvirt=DriverAttribute("discard", changes_on_arrival=True, applies_to_luns=True),
        xen=DiskSpecFlag("discard", "unmap", "ignore", default=True, needs_writable_disk=True),
    ),
    "disks.DISK.detect_zeroes": Row(
        libvirt=DriverAttribute(
            "detect_zeroes",
            # Otherwise libvirt gives QEMU `on`, and still shows `unmap` in the XML.
            prerequisite=Prerequisite(
                "unmap", "discard", ("unmap",), "detect_zeroes: unmap needs discard: unmap"
            ),
        ),
    ),
    "disks.DISK.queues": Row(
        libvirt=HandledBy(
            f"{_LIBVIRT}.queues",
            NEXT_START,
            (
                *(Slot(kind, "queues", "number") for kind in ("disk", "scsi")),
                Slot("disk", "iothreads", "cpus", changes_on_arrival=True),
                Slot("scsi", "iothreads", "cpus", changes_on_arrival=True),
            ),
        ),
        xen=NotApplicable("a Xen guest chooses how many rings it has"),
    ),
    "disks.DISK.on_error": Row(
        libvirt=DriverAttribute("error_policy", changes_on_arrival=True, applies_to_luns=True)
    ),
    "disks.DISK.read_ahead": _on_the_host("engine.requirements"),
    "disks.DISK.backing": Row(
        libvirt=HandledBy("engine.requirements", CHECKED_ONLY),
        xen=HandledBy(_XEN_BACKING, NEXT_START),
    ),
    "disks.DISK.limit": Row(_IOTUNE, HandledBy(_XEN_LIMITS, LIVE), _LIMIT),
    "disks.DISK.burst": Row(_IOTUNE, HandledBy(_XEN_LIMITS, NOT_APPLICABLE), _BURST),
    "network.NIC.egress": Row(
        libvirt=HandledBy(f"{_LIBVIRT}.devices", LIVE, (_live_slot("nic", "outbound", "mapping"),)),
        xen=HandledBy(_XEN, LIVE),
    ),
    "network.NIC.ingress": Row(
        libvirt=HandledBy(f"{_LIBVIRT}.devices", LIVE, (_live_slot("nic", "inbound", "mapping"),)),
        xen=HandledBy(_XEN, LIVE),
    ),
    "network.NIC.burst": Row(HandledBy(f"{_LIBVIRT}.devices", LIVE), HandledBy(_XEN, LIVE)),
    "network.NIC.peak": Row(libvirt=HandledBy(f"{_LIBVIRT}.devices", LIVE)),
}

# Every slot, by the first and the last part of its name.
SLOTS: dict[tuple[str, str], Slot] = {
    (slot.kind, slot.field): slot
    for row in ROWS.values()
    if isinstance(row.libvirt, DriverAttribute | HandledBy)
    for slot in row.libvirt.slots
}
# The keys that need no code of their own, by their names inside `disks.DISK`.
DRIVER_ATTRIBUTES: dict[str, DriverAttribute] = {
    key.removeprefix("disks.DISK."): row.libvirt
    for key, row in ROWS.items()
    if isinstance(row.libvirt, DriverAttribute)
}
DISK_SPEC_FLAGS: dict[str, DiskSpecFlag] = {
    key.removeprefix("disks.DISK."): row.xen
    for key, row in ROWS.items()
    if isinstance(row.xen, DiskSpecFlag)
}
