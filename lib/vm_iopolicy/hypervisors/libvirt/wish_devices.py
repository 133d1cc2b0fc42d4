"""A policy's disk and network keys, as slots."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vm_iopolicy.engine.findings import NOT_APPLICABLE, UNENFORCEABLE
from vm_iopolicy.engine.guest import LOWEST_SAFE_WEIGHT, GuestDisk
from vm_iopolicy.host.disks import opens_direct
from vm_iopolicy.hypervisors.libvirt import describe, stalls
from vm_iopolicy.hypervisors.libvirt.definition import Definition, number
from vm_iopolicy.hypervisors.libvirt.describe import DIRECT
from vm_iopolicy.hypervisors.libvirt.wishes import Wishes
from vm_iopolicy.hypervisors.libvirt.xmltree import attribute, child
from vm_iopolicy.policy import spelling

if TYPE_CHECKING:
    from vm_iopolicy.policy.resolved import Policy
    from vm_iopolicy.policy.settings import DiskSettings

IOTUNE = {
    "bandwidth": "total_bytes_sec",
    "read_bandwidth": "read_bytes_sec",
    "write_bandwidth": "write_bytes_sec",
    "iops": "total_iops_sec",
    "read_iops": "read_iops_sec",
    "write_iops": "write_iops_sec",
}
SHAPED_NICS = ("network", "bridge", "direct", "ethernet")
# libvirt counts in units of 1000 bytes a second.
BITS_A_UNIT = 8000
NOT_SERVED_BY_QEMU = "another process serves this disk, not QEMU"


def wish_disks(base: Definition, policy: Policy, wishes: Wishes) -> None:
    for disk in describe.disks_of(base):
        settings = policy.disk(disk.name, disk.removable)
        if not disk.removable and disk.kind in ("file", "block", "volume"):
            _avoid_stall(base, disk.name, policy, settings, wishes)
        _driver(base, disk, settings, wishes)
        if "limit" in settings:
            _limits(base, disk, settings, wishes)


def wish_nics(base: Definition, policy: Policy, wishes: Wishes) -> None:
    for name, nic in base.nics.items():
        names = describe.nic_names(name, nic)
        settings = policy.nic(names)
        rates = {"egress": settings.get("egress"), "ingress": settings.get("ingress")}
        for direction, bits in rates.items():
            if bits is None:
                continue
            key, wanted = f"network.{names[0]}.{direction}", spelling.rate(bits)
            if nic.get("type") not in SHAPED_NICS:
                why = f"libvirt cannot shape an interface of type {nic.get('type')}"
                wishes.forgo(key, wanted, UNENFORCEABLE, why)
                continue
            slot = f"nic/{name}/{'outbound' if direction == 'egress' else 'inbound'}"
            # An old peak and burst belong to the old rate. A floor is a setting of its own.
            kept = {k: v for k, v in (base.get(slot) or {}).items() if k == "floor"}
            wishes.want(key, wanted, {slot: {"average": str(max(1, bits // BITS_A_UNIT)), **kept}})


def spell_limit(iotune: dict[str, str] | None, burst: bool) -> str:
    """An <iotune> in the policy's words."""
    parts, seconds = [], 1
    for key, field in IOTUNE.items():
        if value := number((iotune or {}).get(f"{field}_max" if burst else field)):
            parts.append(f"{key}={spelling.bandwidth(value) if 'bandwidth' in key else value}")
            seconds = max(seconds, number((iotune or {}).get(f"{field}_max_length")))
    return " ".join([*parts, f"for={seconds}s"] if burst and parts else parts) or "none"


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
    verdicts: dict[str, tuple[str, str]] = {}
    # libvirt demands a direct cache beside native even where QEMU ignores it.
    leaves_native = base.get(f"{place}/io") == "native" and aio != "native"
    if disk.kind in ("network", "nvme") and not leaves_native:
        verdicts["aio"] = NOT_APPLICABLE, f"QEMU has no choice of AIO for {disk.kind} storage"
        aio = None
    if cache in DIRECT and not disk.direct and not opens_direct(disk.path):
        verdicts["cache"] = UNENFORCEABLE, f"the filesystem of {disk.path} has no direct I/O"
    elif cache and cache not in DIRECT:
        if child(base.disks[disk.name], "shareable") is not None:
            verdicts["cache"] = UNENFORCEABLE, "a host cache would corrupt a disk that is shared"
        elif (aio or base.get(f"{place}/io")) == "native":
            verdicts["cache"] = UNENFORCEABLE, "the disk has native AIO; set aio: threads as well"
    resulting_cache = cache if cache and "cache" not in verdicts else base.get(f"{place}/cache")
    if aio == "native" and resulting_cache not in DIRECT:
        verdicts["aio"] = UNENFORCEABLE, "native AIO needs cache: none or directsync"

    named = {"cache": cache, "aio": settings.get("aio"), "discard": settings.get("discard")}
    for name, value in named.items():
        key = f"disks.{disk.name}.{name}"
        if value is None:
            continue
        if disk.kind in ("vhostuser", "vhostvdpa"):
            wishes.forgo(key, value, NOT_APPLICABLE, NOT_SERVED_BY_QEMU)
        elif name in verdicts:
            wishes.forgo(key, value, *verdicts[name])
        else:
            wishes.want(key, value, {f"{place}/{'io' if name == 'aio' else name}": value})


def _limits(base: Definition, disk: GuestDisk, settings: DiskSettings, wishes: Wishes) -> None:
    slot = f"disk/{disk.name}/iotune"
    limit, burst = settings["limit"], settings.get("burst", {})
    iotune = {field: str(limit[key]) for key, field in IOTUNE.items() if limit.get(key)}
    for key, field in IOTUNE.items():
        if burst.get(key):
            iotune |= {f"{field}_max": str(burst[key]), f"{field}_max_length": str(burst["for"])}
    before = base.get(slot) or {}
    # QEMU refuses a request size without a limit on requests.
    if "size_iops_sec" in before and any("iops" in field for field in iotune):
        iotune["size_iops_sec"] = before["size_iops_sec"]
    group = before.get("group_name")
    if iotune and group:
        iotune["group_name"] = group

    element = base.disks[disk.name]
    bus = attribute(element, "target", "bus")
    obstacle = None
    if disk.kind in ("vhostuser", "vhostvdpa"):
        obstacle = NOT_SERVED_BY_QEMU
    elif bus == "sd":
        obstacle = "QEMU cannot limit an SD card"
    elif element.get("device") == "lun" and bus != "virtio":
        obstacle = "a LUN's SCSI commands pass by QEMU's limits"
    elif child(element, "throttlefilters") is not None:
        obstacle = "the disk has <throttlefilters>, which exclude a limit of its own"
    elif base.throttle_group(disk.name):
        obstacle = f"the disk shares the throttle group {group} with others"
    for name in ("limit", "burst") if burst else ("limit",):
        key, wanted = f"disks.{disk.name}.{name}", spell_limit(iotune, name == "burst")
        if obstacle:
            wishes.forgo(key, wanted, UNENFORCEABLE, obstacle)
        else:
            wishes.want(key, wanted, {slot: iotune or None})
