"""Works out what a domain's XML should contain under a policy.

Our earlier changes are undone first, so the result depends only on the administrator's own
definition and on today's policy. Rendering twice therefore changes nothing more, and removing a key
from the policy restores the original value.

In this package, `current` is the XML as it is, and `base` is that XML without our changes.
"""

from __future__ import annotations

from vm_iopolicy.host import hugepages
from vm_iopolicy.hypervisors import unhandled_keys
from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.settings.devices import (
    require_for_disks,
    require_for_nics,
)
from vm_iopolicy.hypervisors.libvirt.settings.hugepages import (
    conflict_with_hugepages,
    require_hugepages,
)
from vm_iopolicy.hypervisors.libvirt.settings.iothreads import require_iothreads, threads_in_use
from vm_iopolicy.hypervisors.libvirt.settings.limits import (
    edited,
    is_in_our_group,
    require_limits,
)
from vm_iopolicy.hypervisors.libvirt.settings.slot_requirements import (
    XmlRequirements,
)
from vm_iopolicy.hypervisors.libvirt.xml import guest_memory, originals
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, members, number, split
from vm_iopolicy.hypervisors.libvirt.xml.originals import Originals, SlotOriginal
from vm_iopolicy.hypervisors.libvirt.xml.tree import child
from vm_iopolicy.policy.runtime.setting_table import SLOTS, Slot
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.knob import Value
from vm_iopolicy.util.light_typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from collections.abc import Iterator

    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import HostSettings

# The values of `use`, which say what the XML describes.
STORED = "stored"  # A definition that this host will start.
ANYWHERE = "anywhere"  # A definition that may be meant for another host.
ARRIVING = "arriving"  # A running guest that arrives from a migration or a saved image.
RUNNING = "running"  # A guest that is running on this host.

WRITE_THROUGH = ("writethrough", "directsync")


class Revision(NamedTuple):
    """The changes that bring one definition in line with a policy."""

    required: XmlRequirements
    targets: dict[str, Value]  # The value of every slot that we set or restore now.
    originals: Originals  # The undo records after the targets are written.

    def changes(self, definition: Definition) -> dict[str, Value]:
        """Return the target values that the definition does not have yet."""
        return {slot: v for slot, v in self.targets.items() if definition.get(slot) != v}

    def alters(self, definition: Definition) -> bool:
        """Return whether writing this revision would change a slot or an undo record."""
        return bool(self.changes(definition)) or self.originals != originals.stored(definition)

    def write_to(self, definition: Definition) -> None:
        for slot, value in self.targets.items():
            definition.put(slot, value)
        originals.write(definition, self.originals)

    def check(self) -> None:
        """Raise Refused if the domain could not start with these settings on this host."""
        if self.required.refusals:
            raise Refused("; ".join(self.required.refusals))


def revise(
    current: Definition,
    policy: Policy | None,
    host: HostSettings,
    use: str,
    rejected: dict[str, str] | None = None,
) -> Revision:
    """Return the revision that `policy` requires. Without a policy, it undoes our changes.

    `use` is STORED, ANYWHERE, ARRIVING or RUNNING. `rejected` maps the keys that must be left out
    to the reasons.
    """
    recorded = originals.read(current)
    ours = still_ours(current)
    # A value that someone else wrote is drift in a running guest. In a stored definition it
    # becomes the new original.
    known = recorded if use == RUNNING else ours
    if policy and policy.has_overrides:
        from vm_iopolicy.hypervisors.libvirt.settings import manual_limits

        policy = policy.with_manual_limits(manual_limits.read(current, known))
    base, restored = _undo_our_changes(ours, current) if ours else (current, {})

    required = _requirements(base, current, policy, host, use) if policy else XmlRequirements()
    required.reject(rejected or {})
    targets = restored | required.slots()
    if use == RUNNING:
        threads = [f"iothread/{thread}/pin" for thread in current.iothread_ids()]
        targets = {
            slot: value
            for slot, value in targets.items()
            if is_live(slot) and (split(slot)[2] != "pin" or slot in threads)
        }
    elif use == ARRIVING:
        fixed = _fixed_on_arrival(current, targets)
        targets = {slot: value for slot, value in targets.items() if slot not in fixed}

    entries = {slot: entry for slot, entry in ours.items() if slot not in targets}
    for slot, value in targets.items():
        original = known[slot].original if slot in known else current.get(slot)
        # A disk that was copied from another disk's XML has our throttle group. It is not restored.
        if split(slot)[2] == "iotune" and is_in_our_group(original):
            original = None
        if value != original:
            entries[slot] = SlotOriginal(original, value)
    return Revision(required, targets, entries)


def still_ours(current: Definition) -> Originals:
    """Return the undo records of the slots that still hold what we wrote.

    A slot that someone has changed since then is theirs. The exception is a limit of which they
    changed only a part: the rest of it is still ours to undo.
    """
    ours = {}
    for slot, entry in originals.read(current).items():
        found, is_limit = current.get(slot), split(slot)[2] == "iotune"
        if found == entry.written or (is_limit and is_in_our_group(found)):
            ours[slot] = entry
        elif is_limit and (own := edited(entry.original, entry.written, found)) != found:
            ours[slot] = SlotOriginal(own, found)
    return ours


def own_iothreads(current: Definition) -> list[int]:
    """Return the ids of the iothreads that the definition would have without our changes."""
    return _undo_our_changes(still_ours(current), current)[0].iothread_ids()


def is_live(slot: str) -> bool:
    """Return whether libvirt can change the slot in a running guest."""
    return _in_table(slot).live


def _in_table(slot: str) -> Slot:
    kind, _, field = split(slot)
    return SLOTS[kind, field]


def _requirements(
    base: Definition, current: Definition, policy: Policy, host: HostSettings, use: str
) -> XmlRequirements:
    """Collect what every key of the policy requires of the XML."""
    required = XmlRequirements()
    if group := policy.settings.get("group"):
        required.require("group", group, {"partition": guest_description.partition_of(group)})
    if "hugepages" in policy.settings:
        require_hugepages(base, policy.settings["hugepages"], required, use != ANYWHERE)
    require_for_disks(base, current if use == RUNNING else None, policy, required)
    require_limits(base, policy, required)
    if any(setting.key.endswith(".per_gib") for setting in required.settings):
        from vm_iopolicy.hypervisors.libvirt.settings import sized_limits

        sized_limits.keep(current, required)
    threads = require_iothreads(
        base, current, policy, host, required, use == RUNNING, use != ANYWHERE
    )
    if any("queues" in entries for entries in policy.scopes.values()):
        from vm_iopolicy.hypervisors.libvirt.settings import queues

        queues.require_queues(base, policy, threads, required)
    require_for_nics(base, policy, required)
    nics = [guest_description.nic_names(*nic) for nic in base.nics.items()]
    required.leave_out_all(unhandled_keys.of_domain("libvirt", policy, nics))
    for setting in required.settings:
        for slot, value in setting.slots.items():
            own = base.get(slot)
            if current.get(slot) != value and _only_states_defaults(
                slot, own, value, use != ANYWHERE
            ):
                setting.slots[slot] = own
    return required


def _only_states_defaults(slot: str, own: Value, wanted: Value, for_this_host: bool) -> bool:
    """Return whether `wanted` differs from the administrator's value only by stating defaults."""
    if slot == "hugepages":
        return for_this_host and own == {} and wanted == {"": str(hugepages.default_size() >> 10)}
    if split(slot)[2] != "iotune" or not (own and wanted) or is_in_our_group(wanted):
        return False
    one_second = {f"{field}_length": "1" for field in own if field.endswith("_max")}
    return bool(one_second | own == wanted)


def _fixed_on_arrival(current: Definition, targets: dict[str, Value]) -> set[str]:
    """Return the slots that must not change for a guest that arrives while it is running."""
    fixed = {slot for slot in targets if not _in_table(slot).changes_on_arrival}
    needs_memfd = targets.get("memory-source") not in (None, current.get("memory-source"))
    # With guest NUMA, hugepages can change how QEMU names its memory in the stream.
    if needs_memfd or child(current.root, "cpu", "numa") is not None:
        fixed.add("hugepages")
    for name in current.disks:
        cache, io = f"disk/{name}/cache", f"disk/{name}/io"
        now = current.get(cache)
        # A guest that was told that its disk has no write cache sends no flushes.
        if (targets.get(cache, now) in WRITE_THROUGH) != (now in WRITE_THROUGH):
            fixed.add(cache)
            if targets.get(io) == "native" and now not in guest_description.DIRECT:
                fixed.add(io)
    return fixed


def _undo_our_changes(ours: Originals, current: Definition) -> tuple[Definition, dict[str, Value]]:
    """Return the definition without our changes, and the slot values that lead to it.

    The administrator's later edits may depend on a value that we wrote. Such a value stays, so that
    the guest can still start.
    """
    base = current.copy()
    for slot, entry in ours.items():
        base.put(slot, entry.original)
    for slot in [*_needed_by_disks(base, current), *_needed_by_memory(base, current)]:
        if slot in ours:
            base.put(slot, ours[slot].written)
    threads = _missing_iothreads(base)
    for slot, value in threads.items():
        base.put(slot, value)
    # libvirt would add these declarations again, so the XML would never read back as written.
    for thread in base.iothread_ids() if base.declared_iothreads() else ():
        slot = f"iothread/{thread}/declaration"
        if slot in ours and base.get(slot) is None:
            base.put(slot, ours[slot].written)
    return base, {slot: base.get(slot) for slot in [*ours, *threads]}


def _needed_by_disks(base: Definition, current: Definition) -> Iterator[str]:
    """Yield the disks' slots that libvirt or QEMU would refuse with their original values."""
    for name, disk in base.disks.items():
        cache, io, iotune = (f"disk/{name}/{field}" for field in ("cache", "io", "iotune"))
        if base.get(io) == "native" and base.get(cache) not in guest_description.DIRECT:
            yield cache if current.get(cache) in guest_description.DIRECT else io
        others = (base.get(f"disk/{other}/iotune") for other in base.throttle_group(name))
        if child(disk, "throttlefilters") is not None or any(
            other != base.get(iotune) for other in others
        ):
            yield iotune


def _needed_by_memory(base: Definition, current: Definition) -> Iterator[str]:
    """Yield the memory's slots that libvirt or QEMU would refuse with their original values."""
    sizes = base.get("hugepages")
    if sizes is None:
        return
    cells = {cell or 0 for cell, _ in guest_memory.memory_parts(base)}
    named = {cell for nodes in sizes for cell in members(nodes)}
    if conflict_with_hugepages(base) or not named <= cells:
        yield "hugepages"
    elif any(number(size) << 10 != hugepages.default_size() for size in sizes.values()):
        # Under `hugepages: off`, memfd only replaced the original pages, which did not need it.
        if current.get("hugepages") is not None:
            yield "memory-source"


def _missing_iothreads(base: Definition) -> dict[str, Value]:
    """Return the slot values that add the iothreads which the XML uses but no longer has."""
    threads = base.iothread_ids()
    missing = sorted(threads_in_use(base).difference(threads, [0]))
    if not missing:
        return {}
    if not base.declared_iothreads():
        return {"iothreads": str(missing[-1])}
    slots: dict[str, Value] = {
        f"iothread/{thread}/declaration": {"id": str(thread)} for thread in missing
    }
    return slots | {"iothreads": str(len(threads) + len(missing))}
