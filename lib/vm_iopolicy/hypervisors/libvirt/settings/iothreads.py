"""Translates a policy's `iothreads` keys into slots of the XML.

It decides how many iothreads there are, which devices each one serves, and where they run.
"""

from __future__ import annotations

from collections import Counter

from vm_iopolicy.engine.findings import NOT_APPLICABLE, UNENFORCEABLE
from vm_iopolicy.host import cpus
from vm_iopolicy.host.block import disks
from vm_iopolicy.hypervisors.libvirt import guest_description, low_weight_freeze
from vm_iopolicy.hypervisors.libvirt.settings.slot_requirements import XmlRequirements
from vm_iopolicy.hypervisors.libvirt.xml import guest_memory, iothread_devices
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, members, number, split
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, children
from vm_iopolicy.util import cpulist
from vm_iopolicy.util.knob import Value
from vm_iopolicy.util.light_typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import HostSettings

# Tuning of QEMU's main loop that we do not copy to an iothread, and the equivalent for an iothread.
MAIN_LOOP_TUNING = {
    "cputune/emulatorsched": "<iothreadsched>",
    "cputune/emulator_quota": "<iothread_quota>",
    "defaultiothread": "thread_pool_min and thread_pool_max",
}


def require_iothreads(
    base: Definition,
    current: Definition,
    policy: Policy,
    host: HostSettings,
    required: XmlRequirements,
    running: bool,
    for_this_host: bool,
) -> list[int]:
    """Return the ids of the iothreads that the guest will have."""
    settings = policy.settings.get("iothreads", {})
    threads = base.iothread_ids()
    chosen = settings.get("cpus", [])
    if chosen == "emulator":
        listed = main_loop_cpus(base, for_this_host)
    else:
        listed = _choose_cpus(base, host) if chosen == "auto" else chosen
    on_main_loop = _devices_on_main_loop(base, required) if policy.is_weighted else []
    if "count" in settings:
        threads = _require_count(
            base, current, settings["count"], _capable_devices(base), required, "", running
        )
    elif listed and not threads:
        threads = _require_count(
            base, current, 1, _capable_devices(base), required, "for iothreads.cpus"
        )
    elif on_main_loop:
        why = "a weight puts the thread that submits native or io_uring I/O to sleep"
        threads = _require_count(base, current, len(threads) or 1, on_main_loop, required, why)
    if set(on_main_loop).difference(required.slots()):
        required.warnings.append(
            "no disk is given an iothread while iothreads.count cannot hold, "
            "so QEMU pauses when the weight holds one back"
        )
    if chosen == "emulator" and not listed:
        why = "the definition has no <emulatorpin>"
        required.leave_out("iothreads.cpus", chosen, NOT_APPLICABLE, why)
    elif chosen:
        # In a running guest, pin the threads that it has now, whatever its next start will have.
        _require_pins(
            base, (running and current.iothread_ids()) or threads, listed, required, for_this_host
        )
    if added := sorted(set(threads).difference(base.iothread_ids())):
        _follow_main_loop(base, added, required, for_this_host)
    return threads


def main_loop_cpus(definition: Definition, for_this_host: bool = True) -> list[int]:
    """Return the CPUs of <emulatorpin>, which do the I/O of disks that have no iothread.

    The list is empty if there is no such pin.
    """
    pinned = members(attribute(child(definition.root, "cputune"), "emulatorpin", "cpuset"))
    if not (pinned and for_this_host):
        return pinned
    # The kernel drops the other CPUs from a thread's affinity, which would then read as drift.
    return sorted(set(pinned).intersection(cpus.for_guests())) or pinned


def threads_in_use(definition: Definition) -> set[int]:
    """Return the iothreads that a device, a pin or another setting refers to."""
    pins = children(child(definition.root, "cputune"), "iothreadpin")
    devices = [*definition.disks.values(), *definition.scsi.values()]
    named = [pin.get("iothread") for pin in pins]
    named += [attribute(device, "driver", "iothread") for device in devices]
    return {number(thread) for thread in named if thread} | _threads_with_own_settings(definition)


def _require_count(
    base: Definition,
    current: Definition,
    count: int,
    devices: list[str],
    required: XmlRequirements,
    reason: str,
    running: bool = False,
) -> list[int]:
    """Require `count` iothreads, and spread `devices` over them. Return the threads' ids."""
    before = sorted(base.iothread_ids())
    added = sorted(set(range(1, count + 1)).difference(before))[: max(0, count - len(before))]
    threads = sorted(before[:count] + added)
    dropped = before[count:]
    if still_needed := sorted(_threads_with_own_settings(base).intersection(dropped)):
        why = f"the definition has settings of its own for iothread {cpulist.to_text(still_needed)}"
        required.leave_out("iothreads.count", str(count), UNENFORCEABLE, why)
        return before
    if taken := sorted(iothread_devices.on_command_line(base).intersection(added)):
        why = f"<qemu:commandline> has an object of its own called iothread{taken[0]}"
        required.leave_out("iothreads.count", str(count), UNENFORCEABLE, why)
        return before

    slots: dict[str, Value] = {"iothreads": str(count) if count else None}
    for thread in dropped:
        slots[f"iothread/{thread}/declaration"] = None
        # A running guest keeps the thread until it stops, so it keeps the pin too.
        if not running:
            slots[f"iothread/{thread}/pin"] = None
    # Otherwise libvirt would declare the new threads, and they would look like the administrator's.
    if set(base.declared_iothreads()).intersection(threads):
        slots |= {f"iothread/{thread}/declaration": {"id": str(thread)} for thread in added}
    load: Counter[int] = Counter(dict.fromkeys(threads, 0))
    device_slots = [f"disk/{name}/iothread" for name in base.disks]
    device_slots += [f"scsi/{index}/iothread" for index in base.scsi]
    capable = set(devices)
    same_threads = sorted(current.iothread_ids()) == threads
    unassigned = []
    for slot in device_slots:
        thread = number(base.get(slot))
        # Our own earlier choice is kept too, so that a new disk does not move the others.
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
    others = [name for name in _hard_disks(base) if not iothread_devices.of_disk(base, name)]
    if others and not reason:
        reason = f"only virtio disks with ioeventfd use them, and not {', '.join(others)}"
    required.require("iothreads.count", str(count), slots, reason)
    return threads


def _follow_main_loop(
    base: Definition, added: list[int], required: XmlRequirements, for_this_host: bool
) -> None:
    """Pin the added threads where the guest's I/O ran before, unless the policy pins them."""
    if pinned := main_loop_cpus(base, for_this_host):
        count = next(setting for setting in required.settings if setting.key == "iothreads.count")
        chosen = required.slots()
        for slot in (f"iothread/{thread}/pin" for thread in added):
            if slot not in chosen:
                count.slots[slot] = cpulist.to_text(pinned)
    has_quota = child(base.root, "cputune", "iothread_quota") is not None
    for path, counterpart in MAIN_LOOP_TUNING.items():
        if base.root.find(path) is not None and not (has_quota and path.endswith("quota")):
            required.warnings.append(
                f"<{path.rpartition('/')[2]}> does not reach the added iothread "
                f"{cpulist.to_text(added)}; define the thread yourself, with {counterpart}"
            )


def _require_pins(
    base: Definition,
    threads: list[int],
    listed: list[int],
    required: XmlRequirements,
    for_this_host: bool,
) -> None:
    cpu_list = cpulist.to_text(listed)
    if not threads:
        required.leave_out("iothreads.cpus", cpu_list, NOT_APPLICABLE, "the guest has no iothreads")
        return
    if complaint := cpus.offline_reason(listed):
        required.refusals.append(complaint)
    elif for_this_host and not set(listed) <= set(allowed := cpus.for_guests()):
        why = f"machine.slice allows guests only CPU {cpulist.to_text(allowed)}"
        required.leave_out("iothreads.cpus", cpu_list, UNENFORCEABLE, why)
        return
    if shared := _vcpu_cpus(base).intersection(listed):
        required.warnings.append(f"iothreads share CPU {cpulist.to_text(shared)} with pinned vCPUs")
    required.require(
        "iothreads.cpus", cpu_list, {f"iothread/{thread}/pin": cpu_list for thread in threads}
    )


def _choose_cpus(base: Definition, host: HostSettings) -> list[int]:
    """Return the CPUs for `cpus: auto`."""
    paths = [
        disk.path for disk in guest_description.disks_of(base) if disk.path and not disk.removable
    ]
    nodes = {disk.numa_node for path in paths for disk in disks.locate(path).disks}
    return cpus.choose(host.get("io_cpus"), nodes, _vcpu_cpus(base), cpus.for_guests())


def _vcpu_cpus(base: Definition) -> set[int]:
    return {cpu for pinned in guest_memory.pinned_cpus(base) for cpu in pinned}


def _hard_disks(base: Definition) -> list[str]:
    return [disk.name for disk in guest_description.disks_of(base) if not disk.removable]


def _capable_devices(base: Definition) -> list[str]:
    """Return the slots of all devices that can take an iothread.

    A controller without disks is included, because disks may be plugged into it later.
    """
    slots = [iothread_devices.of_disk(base, name) for name in base.disks]
    slots += [iothread_devices.of_controller(base, index) for index in base.scsi]
    return [slot for slot in dict.fromkeys(slots) if slot and not _has_queue_map(base, slot)]


def _devices_on_main_loop(base: Definition, required: XmlRequirements) -> list[str]:
    """Return the slots of the devices that would submit I/O from QEMU's main loop.

    A weight can put the submitting thread to sleep, and QEMU's monitor then stops answering.
    """
    wanted = required.slots()
    found = []
    for name in _hard_disks(base):
        slot = f"disk/{name}/io"
        if wanted.get(slot, base.get(slot)) not in low_weight_freeze.AIO_WITHOUT_THREAD_POOL:
            continue
        device_slot = iothread_devices.of_disk(base, name)
        if not device_slot:
            required.warnings.append(
                f"{name} cannot have an iothread, so QEMU pauses while its weight holds it back; "
                "aio: threads avoids that"
            )
        elif not base.get(device_slot) and not _has_queue_map(base, device_slot):
            found.append(device_slot)
    return found


def _has_queue_map(base: Definition, slot: str) -> bool:
    """Return whether the device maps its queues to iothreads, which excludes a single iothread."""
    kind, name, _ = split(slot)
    device = base.disks[name] if kind == "disk" else base.scsi[name]
    return child(device, "driver", "iothreads") is not None


def _threads_with_own_settings(base: Definition) -> set[int]:
    """Return the iothreads that have settings for which there is no slot.

    These threads must stay, because their settings could not be restored.
    """
    mapped = [] if base.devices is None else list(base.devices.iter("iothread"))
    declared = children(child(base.root, "iothreadids"), "iothread")
    named = {number(element.get("id")) for element in mapped + [d for d in declared if children(d)]}
    for scheduling in children(child(base.root, "cputune"), "iothreadsched"):
        named.update(members(scheduling.get("iothreads")))
    return named
