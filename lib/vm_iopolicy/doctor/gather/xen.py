"""Reads the facts about Xen's guests, from xenstore and from their xl configs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from vm_iopolicy.doctor.facts import (
    XEN,
    XEN_EMULATED,
    XEN_PV,
    Attachment,
    DiskFacts,
    GuestConfig,
    GuestFacts,
    HypervisorFacts,
)
from vm_iopolicy.doctor.failed_reads import require_root
from vm_iopolicy.doctor.gather import policies
from vm_iopolicy.doctor.gather.installation import VIF_SCRIPT
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disks, qdisk
from vm_iopolicy.hypervisors.xen import BLOCK_SCRIPT, disk_requirements, guest_devices, tags
from vm_iopolicy.hypervisors.xen.dom0 import identity, observe, xenstore
from vm_iopolicy.hypervisors.xen.dom0.identity import Identity
from vm_iopolicy.hypervisors.xen.guest_devices import (
    ELSEWHERE,
    LOOP,
    TAP,
    GuestDevices,
    as_guest_disk,
)
from vm_iopolicy.hypervisors.xen.migrate.manifest import DEFAULT_BRIDGE
from vm_iopolicy.hypervisors.xen.xl import config_files, toolstack
from vm_iopolicy.hypervisors.xen.xl.config import Config
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.units import MIB

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.store import PolicySet

XL_CONF = "/etc/xen/xl.conf"
BRIDGING = ("vif-bridge", "vif-openvswitch", VIF_SCRIPT)
WITH_OUR_HOOK = ("vif-bridge", "vif-route", "vif-nat", VIF_SCRIPT)
DEFAULT_MEMORY = 32  # MiB


def hypervisor(files: PolicySet) -> HypervisorFacts:
    require_root("xenstore")
    folders = config_files.folders_of(files.host)
    found = config_files.scan(folders)
    configs = {config.name or "": config for config in reversed(found.configs)}
    autostarted = {
        os.path.realpath(os.path.join(folder, name))
        for folder in (os.path.join(place, config_files.AUTO) for place in folders)
        if os.path.isdir(folder)
        for name in os.listdir(folder)
    }
    defaults = _nic_defaults()
    guests, unreadable = [], [error.partition("\n")[0] for _, error in found.broken]
    with xenstore.connect() as store:
        everyone = identity.running_domains(store)
        # Read the sizes after the names, so that only a domain that has just gone lacks a size.
        sizes = _sizes()
        running = {w.name: w for w in sorted(everyone, key=lambda w: not w.in_transit)}
        running = {name: domain for name, domain in running.items() if domain.domid in sizes}
        for name in sorted({*running, *configs}):
            domain, config = running.get(name), configs.get(name)
            uuid = domain.uuid if domain else configs[name].uuid
            domain_id = DomainId(name, uuid, partial(tags.by_name, name, uuid, files.host))
            policy = policies.resolve(files, domain_id)
            try:
                live = _live(store, domain, policy, *sizes[domain.domid]) if domain else None
                stored = _stored(config, policy, defaults, live) if config else None
            except Error as error:
                unreadable.append(f"{name}: {error.message}")
                continue
            autostart = config is not None and config.origin in autostarted
            guests.append(
                policies.with_policy(
                    GuestFacts(name, uuid, XEN, live, stored, autostart, id=domain_id), policy
                )
            )
    host = toolstack.info()
    # Without dom0_mem, xl shrinks dom0 to make room for a guest.
    kept = sizes[0][1] if "dom0_mem=" in host.get("xen_commandline", "") else 0
    memory = int(host["total_memory"]) * MIB - kept
    return HypervisorFacts(guests, int(host["nr_cpus"]), memory, tuple(unreadable))


def _sizes() -> dict[int, tuple[int, int]]:
    """Return the vCPUs and the memory of each running domain, by its id."""
    rows = (line.split()[-5:-2] for line in toolstack.xl("list").splitlines()[1:])
    return {int(domid): (int(vcpus), int(memory) * MIB) for domid, memory, vcpus in rows}


def _nic_defaults() -> dict[str, str]:
    conf = Config(f"{kernel_files.read_optional(XL_CONF) or ''}\n", XL_CONF)
    return {
        "bridge": conf.string("vif.default.bridge")
        or conf.string("defaultbridge")
        or DEFAULT_BRIDGE,
        "script": conf.string("vif.default.script") or conf.string("vifscript") or "vif-bridge",
    }


def _live(
    store: xenstore.Store, domain: Identity, policy: Policy | None, vcpus: int, memory: int
) -> GuestConfig:
    seen = observe.observe(store, domain)
    nics = [
        {key: store.read(f"{node}/{key}") or "" for key in ("bridge", "script")}
        for node in observe.nodes(store, domain.domid)
        if node.startswith("backend/vif/")
    ]
    found = (
        _disk(disk, policy, seen.is_hvm and not disk.connected, _is_direct(disk, seen))
        for disk in _fixed_disks(seen)
    )
    return GuestConfig(vcpus, memory, tuple(found), tuple(_attachments(nics)))


def _stored(
    config: Config, policy: Policy | None, defaults: dict[str, str], live: GuestConfig | None
) -> GuestConfig:
    seen = guest_devices.of_config(config)
    nics = [defaults | nic for nic, it in zip(config.nics, seen.nics, strict=True) if not it.remote]
    # A guest that lacks PV drivers now will lack them at its next start.
    emulated = {disk.name for disk in (live.disks if live else ()) if disk.bus == XEN_EMULATED}
    disables_pv = config.string("xen_platform_pci") == "0"
    found = []
    for disk in _fixed_disks(seen):
        required = disk_requirements.requirements_of(
            disk, policies.disk_settings(policy, disk.name), running=False
        )
        direct = disk.backing not in (LOOP, TAP) or any(
            requirement.direct for requirement in required
        )
        is_emulated = seen.is_hvm and (disables_pv or disk.name in emulated)
        found.append(
            _disk(disk, policy, is_emulated, direct or (disk.backing == TAP and disk.direct))
        )
    return GuestConfig(
        _number(config, "vcpus", 1),
        _number(config, "memory", DEFAULT_MEMORY) * MIB,
        tuple(found),
        tuple(_attachments(nics)),
        runs_our_script=any(os.path.basename(nic["script"]) in WITH_OUR_HOOK for nic in nics)
        or any(os.path.basename(spec.script or "") == BLOCK_SCRIPT for spec in config.disks),
    )


def _fixed_disks(seen: GuestDevices) -> list[guest_devices.XenDisk]:
    return [disk for disk in seen.disks if disk.target and not disk.removable]


def _disk(
    disk: guest_devices.XenDisk, policy: Policy | None, is_emulated: bool, direct: bool
) -> DiskFacts:
    is_here = disk.target.startswith("/") and not disk.script and disk.backing != ELSEWHERE
    return DiskFacts(
        disk.name,
        disk.target if is_here else None,
        XEN_EMULATED if is_emulated else XEN_PV,
        disk.format,
        "none" if direct else "writeback",
        disk.writable,
        has_read_ahead_policy="read_ahead" in policies.disk_settings(policy, disk.name),
        described=as_guest_disk(disk, direct),
        is_qdisk=disk.backing == guest_devices.TAP,
    )


def _is_direct(disk: guest_devices.XenDisk, seen: GuestDevices) -> bool:
    if disk.backing == LOOP:
        return disks.is_direct_loop(disk.device)
    if disk.backing == TAP and seen.qemu:
        return disk.direct or qdisk.is_direct(seen.qemu, disk.target)
    return True


def _attachments(nics: list[dict[str, str]]) -> Iterator[Attachment]:
    for nic in nics:
        bridge, script = nic["bridge"], os.path.basename(nic["script"])
        if not bridge or script not in BRIDGING:
            continue
        # The scripts take BRIDGE.VLAN for Open vSwitch, and ethN in place of a missing xenbrN.
        names = (
            [bridge] if script == "vif-bridge" else guest_devices.nic_names("", None, bridge)[1:]
        )
        if bridge.startswith("xenbr"):
            older = f"eth{bridge.removeprefix('xenbr')}"
            names += [older] if kernel_files.exists(f"/sys/class/net/{older}/bridge") else []
        present = (name for name in names if kernel_files.exists(f"/sys/class/net/{name}"))
        yield Attachment("bridge", next(present, bridge))


def _number(config: Config, key: str, default: int) -> int:
    """Parse the value as strtol does. For anything else xl warns and uses the default."""
    text = (config.string(key) or "").strip().lower()
    base = 16 if text.startswith("0x") else 8 if text.startswith("0") else 10
    try:
        return int(text, base)
    except ValueError:
        return default
