"""Moves an active inner volume group from one physical volume to another, on one host.

It uses the kernel's mirror, as pvmove does, but writes the tables itself. pvmove's mirror
acknowledges a write that has reached only one leg, and forgets a failed flush. This one keeps
every acknowledged write on the original, whichever disk fails:

- With `handle_errors`, a write that fails on either leg is held until `bypass`.
- Reads go to the original directly, since after one error the mirror fails other reads.
- So do flushes, and the commit flushes the copy. After a failed flush, the mirror can wait for
  ever for a region that it is about to copy, and can then be neither suspended nor removed.
"""

from __future__ import annotations

from collections.abc import Callable

from vm_iopolicy.storage import device_mapper, lvm
from vm_iopolicy.storage.lvm_metadata import Layout
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.units import MIB, SECTOR

# The kernel copies one region at a time, and a guest's write to that one waits for it.
REGION, THROTTLED_REGION = 32 * MIB, 2 * MIB


def extend(layout: Layout, old: str, new: str) -> None:
    lvm.InnerLvm(old, new, moving=True).run("vgextend", layout.name, new)


def start(layout: Layout, old: str, new: str, uuid: str, throttled: bool) -> Layout:
    """Start the copy, and return the group's future layout on `new`, whose PV has `uuid`."""
    moved = lvm.InnerLvm(old, new, moving=True).layout(layout.name).packed_on(uuid)
    original = device_mapper.create_hidden(_leg(layout, 0), _leg_table(layout, old))
    copy = device_mapper.create_hidden(_leg(layout, 1), _leg_table(moved, new))

    # The copy may begin only once every write goes through this device, so it is linear at first.
    name, length = device_mapper.name_of(layout.name, device_mapper.MIRROR), layout.used // SECTOR
    _redirect(
        layout, original, device_mapper.create_hidden(name, f"0 {length} linear {original} 0\n")
    )

    region = _region(THROTTLED_REGION if throttled else REGION, length)
    table = f"0 {length} mirror core 1 {region} 2 {original} 0 {copy} 0 1 handle_errors\n"
    device_mapper.load(name, table, writable=True)
    device_mapper.resume([name])
    return moved


def duplicate_writes(layout: Layout, old: str, new: str) -> None:
    """Send each of the guest's writes to the same place on `new` too. Nothing is copied."""
    original = device_mapper.create_hidden(_leg(layout, 0), _leg_table(layout, old))
    copy = device_mapper.create_hidden(_leg(layout, 1), _leg_table(layout, new))
    name, length = device_mapper.name_of(layout.name, device_mapper.MIRROR), layout.used // SECTOR
    log = f"core 2 {_region(REGION, length)} nosync"
    table = f"0 {length} mirror {log} 2 {original} 0 {copy} 0 1 handle_errors\n"
    _redirect(layout, original, device_mapper.create_hidden(name, table))


def drain(layout: Layout) -> None:
    """Wait until the guest's writes in flight have reached both legs.

    Loading the same tables again does that within one call to the kernel. With a suspend and a
    resume, the guest's disks would stay frozen if this process were killed between the two.
    """
    mirror = device_mapper.name_of(layout.name, device_mapper.MIRROR)
    _redirect(layout, device_mapper.number(_leg(layout, 0)), device_mapper.number(mirror))


def is_live(layout: Layout) -> bool:
    """Whether each of the guest's writes goes through the mirror."""
    mirror = device_mapper.devices().get(device_mapper.name_of(layout.name, device_mapper.MIRROR))
    return (
        mirror is not None
        and all(mirror in device_mapper.beneath(name) for name in _mappings(layout))
        and not any(map(device_mapper.is_suspended, device_mapper.of_group(layout.name)))
    )


def progress(layout: Layout) -> float:
    """Return the progress from 0 to 1. Raise Error if the copy cannot be trusted."""
    mirror = device_mapper.mirror(layout.name)
    if not mirror:
        raise Error("the mirror has gone")
    if mirror.fault:
        raise Error(mirror.fault)
    return mirror.synced / mirror.regions


def bypass(layout: Layout) -> None:
    """End the copy. The requests that the mirror holds are sent again, to the original alone."""
    name, original = device_mapper.name_of(layout.name, device_mapper.MIRROR), _leg(layout, 0)
    table = f"0 {device_mapper.sectors(original)} linear {device_mapper.number(original)} 0\n"
    device_mapper.load(name, table, writable=True)
    device_mapper.suspend([name], requeue=True)
    device_mapper.resume([name])


def switch(layout: Layout, moved: Layout, new: str, commit: Callable[[], None]) -> None:
    """Block the guest's requests during `commit`, and then send them to `new` unless it raises.

    The caller must call `map_directly` afterwards in every case.
    """
    names = _mappings(layout)
    _load(moved, new)
    device_mapper.suspend(names)
    commit()
    device_mapper.resume(names)


def map_directly(layout: Layout, device: str, writes_metadata: bool = True) -> None:
    """Map the group's volumes directly to this device.

    If a mirror is running, call `bypass` first.
    """
    active = device_mapper.of_group(layout.name)
    names = [name for name in _mappings(layout) if name in active]
    helpers = [
        name for name in active if name.startswith(device_mapper.name_of(layout.name, "pvmove"))
    ]
    for name in filter(device_mapper.is_suspended, reversed(helpers)):
        device_mapper.resume([name])
    own = [device_mapper.kernel_name(device)]
    if any(
        device_mapper.is_suspended(name) or device_mapper.beneath(name) != own for name in names
    ):
        _load(layout, device)
        device_mapper.resume(names)
    device_mapper.remove(helpers)
    group = lvm.InnerLvm(device, moving=True)
    if writes_metadata:
        group.restore(layout)
    if len(names) < len(layout.names):
        group.activate(layout.name)


def _region(size: int, sectors: int) -> int:
    """Return a region's sectors. They must be a power of two, and no more than the mirror has."""
    return min(size // SECTOR, 1 << (sectors.bit_length() - 1))


def _leg(layout: Layout, index: int) -> str:
    """Return the name of the mapping for the original (0) or for the copy (1)."""
    return device_mapper.name_of(layout.name, f"{device_mapper.MIRROR}_mimage_{index}")


def _starts(layout: Layout) -> dict[str, int]:
    """Return the byte at which each volume begins in the mirror, where they lie end to end."""
    starts, end = {}, 0
    for volume in sorted(layout.names):
        starts[volume], end = end, end + layout.size(volume)
    return starts


def _leg_table(layout: Layout, device: str) -> str:
    number = device_mapper.number_of(device)
    return "".join(layout.table(volume, number, at) for volume, at in _starts(layout).items())


def _redirect(layout: Layout, original: str, mirror: str) -> None:
    """Send writes to the mirror, and reads and flushes to the original.

    This uses dm-delay with no delay, because it takes a separate device for each of the three.
    """
    for volume, start in _starts(layout).items():
        at, length = start // SECTOR, layout.size(volume) // SECTOR
        table = f"0 {length} delay {original} {at} 0 {mirror} {at} 0 {original} {at} 0\n"
        device_mapper.load(
            device_mapper.name_of(layout.name, volume), table, layout.is_writable(volume)
        )
    device_mapper.resume(_mappings(layout))


def _load(layout: Layout, device: str) -> None:
    """Load tables that map each active volume directly to the device."""
    number, active = device_mapper.number_of(device), device_mapper.devices()
    for volume, name in zip(layout.names, _mappings(layout), strict=True):
        if name in active:
            device_mapper.load(name, layout.table(volume, number), layout.is_writable(volume))


def _mappings(layout: Layout) -> list[str]:
    return [device_mapper.name_of(layout.name, name) for name in layout.names]
