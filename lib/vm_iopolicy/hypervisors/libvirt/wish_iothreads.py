"""A policy's iothreads, as slots: how many, which device each serves, and where they run."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

from vm_iopolicy import cpulist
from vm_iopolicy.engine.controls import is_weighted
from vm_iopolicy.engine.findings import NOT_APPLICABLE, UNENFORCEABLE
from vm_iopolicy.host import cpus, disks
from vm_iopolicy.hypervisors.libvirt import describe, stalls
from vm_iopolicy.hypervisors.libvirt.definition import Definition, members, number, split
from vm_iopolicy.hypervisors.libvirt.wishes import Wishes
from vm_iopolicy.hypervisors.libvirt.xmltree import attribute, child, children
from vm_iopolicy.knob import Value

if TYPE_CHECKING:
    from vm_iopolicy.policy.resolved import Policy
    from vm_iopolicy.policy.settings import HostSettings

VIRTIO_SCSI = ("virtio-scsi", "virtio-transitional", "virtio-non-transitional")
DISKS_A_CONTROLLER = 7


def wish_iothreads(
    base: Definition,
    current: Definition,
    policy: Policy,
    host: HostSettings,
    wishes: Wishes,
    running: bool,
) -> None:
    settings = policy.settings.get("iothreads", {})
    threads = base.iothread_ids()
    sleepers = _sleepers(base, wishes) if is_weighted(policy) else []
    if "count" in settings:
        threads = _count(base, current, settings["count"], _devices(base), wishes, "", running)
    elif "cpus" in settings and not threads:
        threads = _count(base, current, 1, _devices(base), wishes, "for iothreads.cpus")
    elif sleepers:
        why = "a weight puts the thread that submits native or io_uring I/O to sleep"
        threads = _count(base, current, len(threads) or 1, sleepers, wishes, why)
    if set(sleepers).difference(wishes.slots()):
        wishes.warnings.append(
            "no disk is given an iothread while iothreads.count cannot hold, "
            "so QEMU pauses when the weight holds one back"
        )
    if "cpus" in settings:
        chosen = settings["cpus"]
        listed = _choose_cpus(base, host) if chosen == "auto" else chosen
        # A running guest's threads are the ones to pin, however many it will have next time.
        _pin(base, (running and current.iothread_ids()) or threads, listed, wishes)


def threads_in_use(definition: Definition) -> set[int]:
    """Those that a device, a pin or another setting names."""
    pins = children(child(definition.root, "cputune"), "iothreadpin")
    devices = [*definition.disks.values(), *definition.scsi.values()]
    named = [pin.get("iothread") for pin in pins]
    named += [attribute(device, "driver", "iothread") for device in devices]
    return {number(thread) for thread in named if thread} | _named_elsewhere(definition)


def _count(
    base: Definition,
    current: Definition,
    count: int,
    devices: list[str],
    wishes: Wishes,
    reason: str,
    running: bool = False,
) -> list[int]:
    before = sorted(base.iothread_ids())
    added = sorted(set(range(1, count + 1)).difference(before))[: max(0, count - len(before))]
    threads = sorted(before[:count] + added)
    dropped = before[count:]
    if tied := sorted(_named_elsewhere(base).intersection(dropped)):
        why = f"the definition has settings of its own for iothread {cpulist.spell(tied)}"
        wishes.forgo("iothreads.count", str(count), UNENFORCEABLE, why)
        return before

    slots: dict[str, Value] = {"iothreads": str(count) if count else None}
    for thread in dropped:
        slots[f"iothread/{thread}/declaration"] = None
        # A running guest keeps the thread until it stops, and so its pin.
        if not running:
            slots[f"iothread/{thread}/pin"] = None
    # Otherwise libvirt would declare them, and they could not be told from the administrator's.
    if set(base.declared_iothreads()).intersection(threads):
        slots |= {f"iothread/{thread}/declaration": {"id": str(thread)} for thread in added}
    load: Counter[int] = Counter(dict.fromkeys(threads, 0))
    everything = [f"disk/{name}/iothread" for name in base.disks]
    everything += [f"scsi/{index}/iothread" for index in base.scsi]
    capable = set(devices)
    same_threads = sorted(current.iothread_ids()) == threads
    unassigned = []
    for slot in everything:
        thread = number(base.get(slot))
        # Our own earlier choice stands too, so that a new disk does not move the others.
        if thread not in threads and slot in capable and same_threads:
            thread = number(current.get(slot))
        if thread in threads:
            load[thread] += 1
            slots[slot] = str(thread)
        elif slot in capable or thread in dropped:
            unassigned.append(slot)
    for slot in unassigned:
        thread = min(threads, key=load.__getitem__, default=0)
        load[thread] += 1
        slots[slot] = str(thread) if thread else None
    if not reason and (others := [d for d in _hard_disks(base) if not _carrier(base, d)]):
        reason = f"only virtio disks use them, and not {', '.join(others)}"
    wishes.want("iothreads.count", str(count), slots, reason)
    return threads


def _pin(base: Definition, threads: list[int], listed: list[int], wishes: Wishes) -> None:
    spelled = cpulist.spell(listed)
    if not threads:
        wishes.forgo("iothreads.cpus", spelled, NOT_APPLICABLE, "the guest has no iothreads")
        return
    if complaint := cpus.complaint(listed):
        wishes.refusals.append(complaint)
    if shared := describe.pinned_vcpus(base).intersection(listed):
        wishes.warnings.append(f"iothreads share CPU {cpulist.spell(shared)} with pinned vCPUs")
    wishes.want("iothreads.cpus", spelled, {f"iothread/{each}/pin": spelled for each in threads})


def _choose_cpus(base: Definition, host: HostSettings) -> list[int]:
    paths = [disk.path for disk in describe.disks_of(base) if disk.path and not disk.removable]
    nodes = {disk.numa_node for path in paths for disk in disks.locate(path).disks}
    return cpus.choose(host.get("io_cpus"), nodes, describe.pinned_vcpus(base))


def _hard_disks(base: Definition) -> list[str]:
    return [disk.name for disk in describe.disks_of(base) if not disk.removable]


def _devices(base: Definition) -> list[str]:
    """The slots of all that can take an iothread. An empty controller counts, for hot-plug."""
    carriers = [_carrier(base, name) for name in base.disks]
    carriers += [f"scsi/{i}/iothread" for i, each in base.scsi.items() if _is_virtio_scsi(each)]
    return [slot for slot in dict.fromkeys(carriers) if slot and not _has_map(base, slot)]


def _sleepers(base: Definition, wishes: Wishes) -> list[str]:
    """The slots of devices that would submit I/O from QEMU's main loop, and stall its monitor."""
    wanted = wishes.slots()
    found = []
    for name in _hard_disks(base):
        slot = f"disk/{name}/io"
        if wanted.get(slot, base.get(slot)) not in stalls.SUBMITS_ITSELF:
            continue
        carrier = _carrier(base, name)
        if not carrier:
            wishes.warnings.append(
                f"{name} cannot have an iothread, so QEMU pauses while its weight holds it back; "
                "aio: threads avoids that"
            )
        elif not base.get(carrier) and not _has_map(base, carrier):
            found.append(carrier)
    return found


def _carrier(base: Definition, name: str) -> str | None:
    """The slot that gives this disk its iothread."""
    disk = base.disks[name]
    bus = base.bus(name)
    if bus == "virtio" and disk.get("type") != "vhostuser" and _on_capable_bus(disk):
        return f"disk/{name}/iothread"
    if bus != "scsi":
        return None
    position = 0
    for letter in name[2:].rstrip("0123456789"):
        position = position * 26 + ord(letter) - ord("a") + 1
    address = child(disk, "address")
    by_name = str((position - 1) // DISKS_A_CONTROLLER)
    index = by_name if address is None else address.get("controller", "0")
    usable = index in base.scsi and _is_virtio_scsi(base.scsi[index])
    return f"scsi/{index}/iothread" if usable else None


def _is_virtio_scsi(controller: Element) -> bool:
    return controller.get("model") in VIRTIO_SCSI and _on_capable_bus(controller)


def _on_capable_bus(device: Element) -> bool:
    return attribute(device, "address", "type") in (None, "pci", "ccw")


def _has_map(base: Definition, slot: str) -> bool:
    """Whether the device spreads its queues over iothreads, which excludes having a single one."""
    kind, name, _ = split(slot)
    device = base.disks[name] if kind == "disk" else base.scsi[name]
    return child(device, "driver", "iothreads") is not None


def _named_elsewhere(base: Definition) -> set[int]:
    """Threads that cannot go without losing a setting for which there is no slot."""
    mapped = [] if base.devices is None else list(base.devices.iter("iothread"))
    declared = children(child(base.root, "iothreadids"), "iothread")
    named = {number(each.get("id")) for each in mapped + [d for d in declared if children(d)]}
    for scheduling in children(child(base.root, "cputune"), "iothreadsched"):
        named.update(members(scheduling.get("iothreads")))
    return named
