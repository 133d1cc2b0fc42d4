"""Translates a policy's disk driver keys and network rates into slots of the XML."""

from __future__ import annotations

from vm_iopolicy.engine.findings import (
    AT_NEXT_START,
    NOT_APPLICABLE,
    PENDING,
    UNENFORCEABLE,
    ReasonCode,
    State,
)
from vm_iopolicy.engine.guest import LOWEST_SAFE_WEIGHT, GuestDisk
from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors import unhandled_keys
from vm_iopolicy.hypervisors.libvirt import guest_description, low_weight_freeze, networks
from vm_iopolicy.hypervisors.libvirt.guest_description import DIRECT
from vm_iopolicy.hypervisors.libvirt.settings import cache_mode
from vm_iopolicy.hypervisors.libvirt.settings.limits import KINDS_OUTSIDE_QEMU, NOT_SERVED_BY_QEMU
from vm_iopolicy.hypervisors.libvirt.settings.slot_requirements import (
    SlotRequirement,
    XmlRequirements,
)
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime.setting_table import DRIVER_ATTRIBUTES
from vm_iopolicy.util.knob import Value
from vm_iopolicy.util.light_typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import DiskSettings, NicSettings

DIRECTIONS = {"egress": "outbound", "ingress": "inbound"}
# libvirt counts network rates in units of 1000 bytes per second.
BITS_PER_UNIT = 8000
DEFAULT_PEAK = 10**10
NATIVE_NEEDS_DIRECT = "the disk has native AIO; set aio: threads as well"

# By the name of a disk's key: the state that it gets instead of being written, and the reason.
Obstacles = dict[str, tuple[State, str]]


def require_for_disks(
    base: Definition, live: Definition | None, policy: Policy, required: XmlRequirements
) -> None:
    """`live` is the XML of the running guest, if the requirements are for that guest."""
    for disk in guest_description.disks_of(base):
        settings = policy.disk(disk.name, disk.removable)
        if not disk.removable and disk.kind in ("file", "block", "volume"):
            _avoid_stall(base, disk.name, policy, settings, required)
        _require_driver_attributes(base, live, disk, settings, required)
        required.leave_out_all(unhandled_keys.of_disk("libvirt", disk.name, settings))


def require_for_nics(base: Definition, policy: Policy, required: XmlRequirements) -> None:
    """Add the requirements for the rates and the burst of each interface."""
    for name, nic in base.nics.items():
        names = guest_description.nic_names(name, nic)
        settings = policy.nic(names)
        rates = {"egress": settings.get("egress"), "ingress": settings.get("ingress")}
        shaped: dict[str, Value] = {}
        for direction, bits in rates.items():
            if bits is None:
                continue
            key, wanted = f"network.{names[0]}.{direction}", spelling.rate(bits)
            if obstacle := networks.shaping_obstacle(nic):
                required.leave_out(key, wanted, UNENFORCEABLE, obstacle)
                continue
            slot = f"nic/{name}/{DIRECTIONS[direction]}"
            # The old peak and burst are dropped with the old rate. The floor is independent of it.
            kept = {k: v for k, v in (base.get(slot) or {}).items() if k == "floor"}
            # Open vSwitch takes the average as a minimum, and only the peak as a limit.
            is_switched = networks.is_on_open_vswitch(nic)
            fields = _bandwidth(direction, bits, {"peak": bits} if is_switched else settings)
            slots: dict[str, Value] = {slot: fields | kept}
            shaped |= slots
            inherited = networks.inherited_rates(nic)
            for other, field in DIRECTIONS.items():
                if rates[other] is None and field in inherited:
                    slots[f"nic/{name}/{field}"] = inherited[field]
            required.require(key, wanted, slots)
        received = {slot: value for slot, value in shaped.items() if slot.endswith("/inbound")}
        for part, value, held_in, needed in (
            ("burst", settings.get("burst"), shaped, "egress or ingress"),
            ("peak", settings.get("peak"), received, "ingress"),
        ):
            if value:
                key, wanted = f"network.{names[0]}.{part}", spelling.setting(part, value)
                if networks.is_on_open_vswitch(nic):
                    why = "it is not supported on Open vSwitch"
                    required.leave_out(key, wanted, UNENFORCEABLE, why)
                elif held_in:
                    required.require(key, wanted, held_in)
                else:
                    required.leave_out(key, wanted, NOT_APPLICABLE, f"no {needed} is in force")


def _bandwidth(direction: str, bits: int, settings: NicSettings) -> dict[str, str]:
    """Without a peak, libvirt would let the guest receive a burst only at the average rate."""
    fields = {"average": max(1, bits // BITS_PER_UNIT), "burst": settings.get("burst", 0) >> 10}
    peak = settings.get("peak", DEFAULT_PEAK if "burst" in settings else 0)
    if peak and direction == "ingress":
        fields["peak"] = max(peak, bits) // BITS_PER_UNIT
    return {field: str(value) for field, value in fields.items() if value}


def _avoid_stall(
    base: Definition, name: str, policy: Policy, settings: DiskSettings, required: XmlRequirements
) -> None:
    """Require the thread pool if a low weight would freeze QEMU with another kind of AIO.

    In that case `aio` is removed from `settings`.
    """
    slot = f"disk/{name}/io"
    aio = settings.get("aio") or base.get(slot)
    has_no_pool = aio in low_weight_freeze.AIO_WITHOUT_THREAD_POOL
    if not (has_no_pool and low_weight_freeze.needs_threads(base, name, policy)):
        return
    why = f"with {aio} AIO, a weight under {LOWEST_SAFE_WEIGHT} would freeze this QEMU"
    if settings.pop("aio", None):
        required.leave_out(f"disks.{name}.aio", aio, UNENFORCEABLE, f"{why}; set aio: threads")
    if base.get(slot) in low_weight_freeze.AIO_WITHOUT_THREAD_POOL:
        required.require(f"disks.{name}.aio_for_weight", "threads", {slot: "threads"}, why)


def _require_driver_attributes(
    base: Definition,
    live: Definition | None,
    disk: GuestDisk,
    settings: DiskSettings,
    required: XmlRequirements,
) -> None:
    """Handle every key that the table of settings maps to an attribute of the <driver>."""
    everything: dict[str, Any] = {**settings}
    values = {name: everything[name] for name in DRIVER_ATTRIBUTES if name in everything}
    obstacles = _driver_obstacles(base, disk, values)
    for name, value in values.items():
        key, row = f"disks.{disk.name}.{name}", DRIVER_ATTRIBUTES[name]
        if name in obstacles:
            required.leave_out(key, value, *obstacles[name])
            continue
        setting = SlotRequirement(key, value, {f"disk/{disk.name}/{row.attribute}": value})
        if name == "cache" and value in DIRECT:
            element = base.disks[disk.name]
            setting = setting._replace(reason=cache_mode.direct_remark(element, disk))
            if disk.direct and (risk := cache_mode.checksum_risk(element, disk)):
                required.warnings.append(f"{disk.name} has direct I/O of its own, and {risk}")
        needed = row.prerequisite
        # libvirt may show a value in a running guest's XML although QEMU was not given it.
        if (
            live
            and needed
            and live.get(f"disk/{disk.name}/{row.attribute}") == value == needed.value
            and live.get(f"disk/{disk.name}/{needed.attribute}") not in needed.accepted
        ):
            why = f"{needed.reason}, which {AT_NEXT_START}"
            setting = setting._replace(state=PENDING, reason=why, code=ReasonCode.NEEDS_RESTART)
        required.settings.append(setting)


def _driver_obstacles(base: Definition, disk: GuestDisk, values: dict[str, str]) -> Obstacles:
    """Return the keys among `values` that must not be written to this disk's <driver>."""
    if disk.kind in KINDS_OUTSIDE_QEMU:
        return dict.fromkeys(values, (NOT_APPLICABLE, NOT_SERVED_BY_QEMU))
    obstacles = _cache_and_aio_obstacles(base, disk, values.get("cache"), values.get("aio"))
    for name in values:
        if disk.passthrough and not DRIVER_ATTRIBUTES[name].applies_to_luns:
            obstacles[name] = NOT_APPLICABLE, "QEMU passes a LUN's SCSI commands on unchanged"
    accepted = {name: value for name, value in values.items() if name not in obstacles}
    written = {DRIVER_ATTRIBUTES[name].attribute: value for name, value in accepted.items()}
    for name, value in accepted.items():
        needed = DRIVER_ATTRIBUTES[name].prerequisite
        if needed and value == needed.value:
            own = base.get(f"disk/{disk.name}/{needed.attribute}")
            if written.get(needed.attribute, own) not in needed.accepted:
                obstacles[name] = UNENFORCEABLE, needed.reason
    return obstacles


def _cache_and_aio_obstacles(
    base: Definition, disk: GuestDisk, cache: str | None, aio: str | None
) -> Obstacles:
    """Check these two keys against the disk's storage and the host, which no row can describe."""
    obstacles: Obstacles = {}
    has_native = base.get(f"disk/{disk.name}/io") == "native"
    # libvirt requires a direct cache mode with native AIO, even where QEMU ignores the AIO mode.
    # So a change away from native is written even for such storage.
    if disk.kind in ("network", "nvme") and not (has_native and aio != "native"):
        obstacles["aio"] = NOT_APPLICABLE, f"QEMU has no choice of AIO for {disk.kind} storage"
        aio = None
    if cache and (obstacle := _cache_obstacle(base, disk, cache, aio)):
        obstacles["cache"] = UNENFORCEABLE, obstacle
    if aio == "io_uring" and _io_uring_is_disabled():
        obstacles["aio"] = UNENFORCEABLE, "the sysctl kernel.io_uring_disabled forbids it"
        if cache not in (None, *DIRECT) and has_native:
            obstacles["cache"] = UNENFORCEABLE, NATIVE_NEEDS_DIRECT
    return obstacles


def _cache_obstacle(base: Definition, disk: GuestDisk, cache: str, aio: str | None) -> str | None:
    """Return why the disk cannot have this cache mode, or None if it can."""
    element = base.disks[disk.name]
    if cache in DIRECT:
        return None if disk.direct else cache_mode.direct_obstacle(element, disk)
    is_native = (aio or base.get(f"disk/{disk.name}/io")) == "native"
    return cache_mode.cached_obstacle(element, disk) or (NATIVE_NEEDS_DIRECT if is_native else None)


def _io_uring_is_disabled() -> bool:
    """With the sysctl at 1, only privileged processes and one group's members may use io_uring."""
    disabled, group = (
        kernel_files.read_optional(f"/proc/sys/kernel/io_uring_{name}")
        for name in ("disabled", "group")
    )
    return disabled == "2" or (disabled == "1" and group == "-1")
