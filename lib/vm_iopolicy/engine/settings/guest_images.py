"""Lists a guest's images, with the storage beneath each and the place where it can be capped."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from vm_iopolicy.engine.guest import Guest, GuestDisk, Layer
from vm_iopolicy.host.block import disks
from vm_iopolicy.host.block.disks import Disk, Storage
from vm_iopolicy.util.light_typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vm_iopolicy.engine.settings.disk_controllers import HostDisks, SharedStorage
    from vm_iopolicy.host.datastores import Datastore


def physical_disks(guest: Guest, with_backing: bool = True) -> tuple[list[Disk], list[str]]:
    """Return the physical disks beneath the guest's images, and why some disks have none."""
    found: dict[str, Disk] = {}
    obstacles = []
    for image in images_of(guest.disks):
        if image.obstacle:
            obstacles += [] if image.depth else [image.obstacle]
        elif image.storage and (with_backing or not image.depth):
            found |= {each.number: each for each in image.storage.disks}
    return list(found.values()), obstacles


class Image(NamedTuple):
    """One layer of a guest's disk, with what lies beneath it on this host."""

    disk: GuestDisk
    depth: int  # 0 for the top of the backing chain.
    layer: Layer
    storage: Storage | None  # None for storage that this kernel does not see.
    steering: SteeredImage | None = None

    @property
    def title(self) -> str:
        return f"the backing image of {self.disk.name}" if self.depth else self.disk.name

    @property
    def obstacle(self) -> str | None:
        """Why the controllers of the physical disks have no effect on it."""
        if not self.storage:
            return f"{self.title} is {self.layer.kind} storage, which bypasses this host's disks"
        if self.disk.passthrough:
            return f"{self.title} is a LUN, whose commands no controller sees"
        # An image's header can name a path with any bytes in it.
        cause = "".join(c if c.isprintable() else "?" for c in self.storage.obstacle or "")
        return f"{self.title}: {cause}" if cause else None

    def lacks_controller(self, host: HostDisks) -> bool:
        """Return whether `controller: auto` has only steering for it. This finds no datastore."""
        if self.disk.passthrough or (self.storage and self.storage.kind == "missing"):
            return False
        beneath = self.storage.disks if self.storage else ()
        return host.lacks_controller(beneath, bool(self.obstacle))

    def may_leave_iocost(self, host: HostDisks, has_weight: bool) -> bool:
        """Return whether it may be steered on a calibrated disk. This finds no datastore.

        That is for its own weight on LUKS or a thin pool, or for that of a neighbour.
        """
        if self.obstacle or not (self.storage and self.storage.device):
            return False
        beneath, ids = self.storage.disks, host.steered_ids
        has_cause = (
            any(each.startswith("md:") for each in ids)
            or (ids and any(f"disk:{disks.cached_identity(disk)}" in ids for disk in beneath))
            or (has_weight and disks.is_encrypted_or_thin(self.storage.device.name))
        )
        return bool(has_cause) and host.may_leave_iocost(beneath)


def images_of(guest_disks: Sequence[GuestDisk]) -> list[Image]:
    return [
        Image(disk, depth, layer, disks.locate(layer.path) if layer.path else None)
        for disk in guest_disks
        if not disk.removable
        for depth, layer in enumerate(disk.layers())
    ]


class Cap(NamedTuple):
    """Where steering can cap one disk of a guest. Disks with equal caps have one between them.

    It is empty for a disk that will get its device only when the guest starts.
    """

    device: Disk | None = None  # The block device for io.max.
    throttle: str | None = None  # The name of QEMU's throttle.
    obstacle: str | None = None  # Why it has neither.


# A hypervisor's choice of cap for an image. The block device is the one on which io.max would work.
CapFinder = Callable[[Image, Disk | None], Cap]


class SteeredImage(NamedTuple):
    shared: list[SharedStorage]
    cap: Cap
    others: list[Datastore]  # An LV can also span datastores that are not steered.
