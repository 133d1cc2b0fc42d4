"""A policy's disk and network keys, as slots."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vm_iopolicy.engine.findings import NOT_APPLICABLE, UNENFORCEABLE, State
from vm_iopolicy.engine.guest import LOWEST_SAFE_WEIGHT, GuestDisk
from vm_iopolicy.host import kernel
from vm_iopolicy.hypervisors.libvirt import guest_description, networks
from vm_iopolicy.hypervisors.libvirt.guest_description import DIRECT
from vm_iopolicy.hypervisors.libvirt.settings import cache_mode, stalls
from vm_iopolicy.hypervisors.libvirt.settings.limits import NOT_SERVED_BY_QEMU, PAST_QEMU
from vm_iopolicy.hypervisors.libvirt.settings.slot_values import Wishes
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.policy import spelling
from vm_iopolicy.util.knob import Value

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.settings import DiskSettings

DIRECTIONS = {"egress": "outbound", "ingress": "inbound"}
# libvirt counts in units of 1000 bytes a second.
BITS_A_UNIT = 8000
NATIVE_NEEDS_DIRECT = "the disk has native AIO; set aio: threads as well"


def wish_disks(base: Definition, policy: Policy, wishes: Wishes) -> None:
    for disk in guest_description.disks_of(base):
        settings = policy.disk(disk.name, disk.removable)
        if not disk.removable and disk.kind in ("file", "block", "volume"):
            _avoid_stall(base, disk.name, policy, settings, wishes)
        _driver(base, disk, settings, wishes)


def wish_nics(base: Definition, policy: Policy, wishes: Wishes) -> None:
    for name, nic in base.nics.items():
        names = guest_description.nic_names(name, nic)
        settings = policy.nic(names)
        rates = {"egress": settings.get("egress"), "ingress": settings.get("ingress")}
        for direction, bits in rates.items():
            if bits is None:
                continue
            key, wanted = f"network.{names[0]}.{direction}", spelling.rate(bits)
            if obstacle := networks.shaping_obstacle(nic):
                wishes.forgo(key, wanted, UNENFORCEABLE, obstacle)
                continue
            slot = f"nic/{name}/{DIRECTIONS[direction]}"
            # An old peak and burst belong to the old rate. A floor is a setting of its own.
            kept = {k: v for k, v in (base.get(slot) or {}).items() if k == "floor"}
            slots: dict[str, Value] = {slot: {"average": str(max(1, bits // BITS_A_UNIT)), **kept}}
            inherited = networks.inherited_rates(nic)
            for other, field in DIRECTIONS.items():
                if rates[other] is None and field in inherited:
                    slots[f"nic/{name}/{field}"] = inherited[field]
            wishes.want(key, wanted, slots)


def _avoid_stall(
    base: Definition, name: str, policy: Policy, settings: DiskSettings, wishes: Wishes
) -> None:
    """Takes `aio` out of `settings` where the weight rules it out."""
    slot = f"disk/{name}/io"
    aio = settings.get("aio") or base.get(slot)
    if aio not in stalls.SUBMITS_ITSELF or not stalls.needs_threads(base, name, policy):
        return
    why = f"with {aio} AIO, a weight under {LOWEST_SAFE_WEIGHT} would freeze this QEMU"
    if settings.pop("aio", None):
        wishes.forgo(f"disks.{name}.aio", aio, UNENFORCEABLE, f"{why}; set aio: threads")
    if base.get(slot) in stalls.SUBMITS_ITSELF:
        wishes.want(f"disks.{name}.aio_for_weight", "threads", {slot: "threads"}, why)


def _driver(base: Definition, disk: GuestDisk, settings: DiskSettings, wishes: Wishes) -> None:
    place = f"disk/{disk.name}"
    cache, aio = settings.get("cache"), settings.get("aio")
    verdicts: dict[str, tuple[State, str]] = {}
    # libvirt demands a direct cache beside native even where QEMU ignores it.
    leaves_native = base.get(f"{place}/io") == "native" and aio != "native"
    if disk.kind in ("network", "nvme") and not leaves_native:
        verdicts["aio"] = NOT_APPLICABLE, f"QEMU has no choice of AIO for {disk.kind} storage"
        aio = None
    if cache and (obstacle := _cache_obstacle(base, disk, cache, aio)):
        verdicts["cache"] = UNENFORCEABLE, obstacle
    if aio == "io_uring" and _io_uring_is_disabled():
        verdicts["aio"] = UNENFORCEABLE, "the sysctl kernel.io_uring_disabled forbids it"
        if cache not in (None, *DIRECT) and base.get(f"{place}/io") == "native":
            verdicts["cache"] = UNENFORCEABLE, NATIVE_NEEDS_DIRECT
    resulting_cache = cache if cache and "cache" not in verdicts else base.get(f"{place}/cache")
    if aio == "native" and resulting_cache not in DIRECT:
        verdicts["aio"] = UNENFORCEABLE, "native AIO needs cache: none or directsync"

    named = {"cache": cache, "aio": settings.get("aio"), "discard": settings.get("discard")}
    for name, value in named.items():
        key = f"disks.{disk.name}.{name}"
        if value is None:
            continue
        if disk.kind in PAST_QEMU:
            wishes.forgo(key, value, NOT_APPLICABLE, NOT_SERVED_BY_QEMU)
        elif name in verdicts:
            wishes.forgo(key, value, *verdicts[name])
        elif name == "cache" and value in DIRECT:
            element = base.disks[disk.name]
            wishes.want(
                key, value, {f"{place}/cache": value}, cache_mode.direct_remark(element, disk)
            )
            if disk.direct and (risk := cache_mode.checksum_risk(element, disk)):
                wishes.warnings.append(f"{disk.name} has direct I/O of its own, and {risk}")
        else:
            wishes.want(key, value, {f"{place}/{'io' if name == 'aio' else name}": value})


def _cache_obstacle(base: Definition, disk: GuestDisk, cache: str, aio: str | None) -> str | None:
    element = base.disks[disk.name]
    if cache in DIRECT:
        return None if disk.direct else cache_mode.direct_obstacle(element, disk)
    is_native = (aio or base.get(f"disk/{disk.name}/io")) == "native"
    return cache_mode.cached_obstacle(element, disk) or (NATIVE_NEEDS_DIRECT if is_native else None)


def _io_uring_is_disabled() -> bool:
    """With the value 1, only privileged processes and the members of one group may use it."""
    disabled, group = (
        kernel.read_optional(f"/proc/sys/kernel/io_uring_{name}") for name in ("disabled", "group")
    )
    return disabled == "2" or (disabled == "1" and group == "-1")
