"""Reads the facts about libvirt's QEMU domains."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from vm_iopolicy.doctor.facts import (
    LIBVIRT,
    VIRTIO_BLK,
    VIRTIO_SCSI,
    Attachment,
    DiskFacts,
    GuestConfig,
    GuestFacts,
    HypervisorFacts,
)
from vm_iopolicy.doctor.gather import policies
from vm_iopolicy.engine.guest import PageRequirement
from vm_iopolicy.host import cpus, hugepages, kernel_files
from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.xml import guest_memory, tree
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, in_bytes, number
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, text
from vm_iopolicy.util.errors import Error, Gone
from vm_iopolicy.util.units import GIB

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.libvirt.connection import DomainHandle
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.store import PolicySet

# By the type of an interface: the attribute of its source, and what that names.
SOURCES = {
    "bridge": ("bridge", "bridge"),
    "direct": ("dev", "interface"),
    "network": ("network", "network"),
}


def has_definitions() -> bool:
    try:
        return any(name.endswith(".xml") for name in kernel_files.entries("/etc/libvirt/qemu"))
    except PermissionError:
        return True


def hypervisor(files: PolicySet) -> HypervisorFacts:
    # The import fails if libvirt's binding is not installed, as on most Xen hosts.
    from vm_iopolicy.hypervisors.libvirt.connection import Connection, api, translated

    connection = Connection()
    with translated():
        started = connection.handle.listAllNetworks(api.VIR_CONNECT_LIST_NETWORKS_ACTIVE)
        bridges = {each.name(): _bridge_of(each.XMLDesc(0)) for each in started}
    guests, unreadable = [], []
    for domain in connection.domains():
        try:
            with translated():
                domain.refuse_if_stalled()
                guests.append(_guest(domain, files, bridges))
        except Gone:
            continue
        except Error as error:
            unreadable.append(f"{domain.name}: {error.message}")
    memory = hugepages.meminfo()["MemTotal"]
    return HypervisorFacts(
        guests, len(cpus.online()), memory, tuple(unreadable), frozenset(bridges)
    )


def _guest_config(
    definition: Definition, policy: Policy | None, bridges: dict[str, str | None]
) -> GuestConfig:
    """`bridges` maps the name of each started network to its bridge."""
    vcpu, memory = (child(definition.root, tag) for tag in ("vcpu", "memory"))
    return GuestConfig(
        1 if vcpu is None else number(vcpu.get("current") or text(vcpu)),
        0 if memory is None else in_bytes(text(memory), memory.get("unit")),
        tuple(_disks(definition, policy)),
        tuple(_attachments(definition, bridges)),
        number(definition.get("iothreads")),
        tuple(guest_memory.page_requirements(definition)),
    )


def pages_1g(definition: Definition, policy: Policy | None) -> tuple[PageRequirement, ...]:
    """Return the 1 GiB pages for the next start, even if the policy is not or cannot be applied."""
    if policy and (size := policy.settings.get("hugepages")) is not None:
        definition = definition.copy()
        definition.put("hugepages", {"": str(size >> 10)} if size else None)
    return tuple(each for each in guest_memory.page_requirements(definition) if each.size == GIB)


def _guest(domain: DomainHandle, files: PolicySet, bridges: dict[str, str | None]) -> GuestFacts:
    live, stored = (xml and Definition(xml) for xml in (domain.live_xml(), domain.stored_xml()))
    if not (next_start := stored or live):
        raise Gone(f"{domain.name} has gone")
    policy = policies.resolve(files, domain.id)
    guest = GuestFacts(
        domain.name,
        domain.uuid,
        LIBVIRT,
        _guest_config(live, policy, bridges) if live else None,
        _guest_config(stored, policy, bridges) if stored else None,
        autostart=bool(stored and domain.handle.autostart()),
        pages_1g=pages_1g(next_start, policy),
        id=domain.id,
    )
    return policies.with_policy(guest, policy)


def _disks(definition: Definition, policy: Policy | None) -> Iterator[DiskFacts]:
    for seen in guest_description.disks_of(definition):
        if seen.removable:
            continue
        element = definition.disks[seen.name]
        shared = child(element, "shareable") is not None
        yield DiskFacts(
            seen.name,
            seen.path,
            _bus(definition, seen.name),
            seen.format,
            definition.get(f"disk/{seen.name}/cache") or ("none" if shared else "writeback"),
            writable=child(element, "readonly") is None,
            shared=shared,
            is_lun=element.get("device") == "lun",
            is_vhost_user=seen.kind == "vhostuser",
            has_iothread=definition.has_iothread(seen.name),
            has_read_ahead_policy="read_ahead" in policies.disk_settings(policy, seen.name),
            described=seen,
        )


def _bus(definition: Definition, name: str) -> str:
    bus = definition.bus(name) or "ide"
    if bus != "scsi":
        return VIRTIO_BLK if bus == "virtio" else bus.upper()
    controller = definition.server(name)
    model = "" if controller is None else controller.get("model", "")
    return VIRTIO_SCSI if model.startswith("virtio") else f"{model} SCSI".strip()


def _attachments(definition: Definition, bridges: dict[str, str | None]) -> Iterator[Attachment]:
    for nic in definition.nics.values():
        key, kind = SOURCES.get(nic.get("type", ""), ("", ""))
        if name := attribute(nic, "source", key):
            yield Attachment(kind, name)
            if kind == "network" and (bridge := bridges.get(name)):
                yield Attachment("bridge", bridge)


def _bridge_of(network: str) -> str | None:
    return attribute(child(tree.parse(network, "a network's XML"), "network"), "bridge", "name")
