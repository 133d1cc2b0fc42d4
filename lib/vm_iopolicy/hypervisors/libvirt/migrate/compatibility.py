"""Checks whether this host could run a QEMU domain from another host. It changes nothing."""

from __future__ import annotations

import os
import socket
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element

from vm_iopolicy.host import cpus, hugepages, kernel_files
from vm_iopolicy.hypervisors.libvirt.connection import api
from vm_iopolicy.hypervisors.libvirt.migrate import manifest
from vm_iopolicy.hypervisors.libvirt.settings import render
from vm_iopolicy.hypervisors.libvirt.xml import guest_memory, originals, tree
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, members
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, children, text
from vm_iopolicy.hypervisors.migration_driver import OFF, Manifest
from vm_iopolicy.util import cpulist, units
from vm_iopolicy.util.units import round_size

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import HostSettings


def incompatibilities(
    handle: Any, guest: Manifest, policy: Policy | None, host: HostSettings
) -> Iterator[str]:
    """Yield each reason why this host could not run the guest."""
    for other in handle.listAllDomains():
        if guest.name == other.name() or guest.uuid == other.UUIDString():
            yield f"the domain {other.name()} has its name or UUID"
    definitions = manifest.definitions(guest)
    theirs, ours = (_root(xml) for xml in (guest.details["host"], handle.getCapabilities()))
    if text(child(theirs, "host", "uuid")) == text(child(ours, "host", "uuid")):
        yield "both hosts have the same UUID; set host_uuid in /etc/libvirt/libvirtd.conf"
    for definition in definitions:
        yield from _machine(ours, definition)
        yield from _networks(handle, definition)
        yield from _secrets_and_filters(handle, definition)
        for pool in pools(definition):
            if pool not in handle.listStoragePools():
                yield f"the storage pool {pool} is missing or not started"
        for tag in ("kernel", "initrd", "loader"):
            if (path := text(child(definition.root, "os", tag))) and not os.path.exists(path):
                yield f"its {tag} {path} is missing"
    if guest.state != OFF:
        if not any(_machine(ours, definitions[0])):
            running = guest.details.get("running")
            yield from _cpu(
                handle, Definition(running) if running else definitions[0], theirs, ours
            )
        yield from _displays(definitions[0])
        edited = arriving(definitions[0], policy, host)
        yield from _pins(edited)
        yield from _memory(edited, guest.memory, policy)


def pools(definition: Definition) -> list[str]:
    return sorted({p for d in definition.disks.values() if (p := attribute(d, "source", "pool"))})


def _displays(definition: Definition) -> Iterator[str]:
    for display in children(definition.devices, "graphics"):
        address, port = display.get("listen"), display.get("port", "")
        is_fixed = display.get("autoport") == "no" and port.isdigit()
        if not address or attribute(display, "listen", "type") == "network":
            continue
        try:
            with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind((address, int(port) if is_fixed else 0))
        except OSError as error:
            where = f"{address}, port {port}" if is_fixed else address
            yield f"its display cannot listen on {where}: {error.strerror}"


def arriving(definition: Definition, policy: Policy | None, host: HostSettings) -> Definition:
    """Edit the definition as the hook will when the guest arrives. May raise Refused."""
    revision = render.revise(definition, policy, host, render.ARRIVING)
    revision.check()
    revision.write_to(definition)
    return definition


def _machine(capabilities: Element, definition: Definition) -> Iterator[str]:
    kind, arch, machine = _platform(definition)
    offers = [
        platform
        for guest in children(capabilities, "guest")
        for platform in children(guest, "arch")
        if platform.get("name") == arch
    ]
    emulator = text(child(definition.devices, "emulator"))
    if not any(
        domain.get("type") == kind for platform in offers for domain in platform.iter("domain")
    ):
        yield f"libvirt cannot run {kind} domains for {arch}"
    elif emulator and not os.path.exists(emulator):
        yield f"its emulator {emulator} is missing"
    elif machine not in (text(offer) for platform in offers for offer in platform.iter("machine")):
        yield f"QEMU does not have the machine type {machine}"


def _cpu(handle: Any, definition: Definition, theirs: Element, ours: Element) -> Iterator[str]:
    cpu = child(definition.root, "cpu")
    if cpu is None:
        return
    if cpu.get("mode") in ("host-passthrough", "maximum"):
        if lacking := sorted(_cpu_features(theirs) - _cpu_features(ours)):
            yield (
                f"it uses its host's CPU as it is, and this one lacks {', '.join(lacking)}; "
                "restart it with a named CPU model that both hosts have"
            )
        return
    kind, arch, machine = _platform(definition)
    emulator = text(child(definition.devices, "emulator"))
    fail = api.VIR_CONNECT_COMPARE_CPU_FAIL_INCOMPATIBLE
    try:
        handle.compareHypervisorCPU(emulator, arch, machine, kind, _required(cpu), fail)
    except api.libvirtError as error:
        if error.get_error_code() == api.VIR_ERR_CPU_INCOMPATIBLE:
            yield str(error)


def _required(cpu: Element) -> str:
    """Return XML with only the CPU model, vendor and features that the guest requires."""
    bare = Element("cpu", {"mode": "custom", "match": "exact"})
    bare.extend(
        element for element in children(cpu) if element.tag in ("model", "vendor", "feature")
    )
    return tree.serialise(bare)


def _cpu_features(capabilities: Element) -> set[str]:
    cpu = child(capabilities, "host", "cpu")
    found = {feature.get("name", "") for feature in children(cpu, "feature")}
    return found | {f"the {tag} {text(child(cpu, tag))}" for tag in ("vendor", "model")}


def _networks(handle: Any, definition: Definition) -> Iterator[str]:
    for nic in definition.nics.values():
        kind = nic.get("type")
        if kind == "network" and (name := attribute(nic, "source", "network")):
            if name not in handle.listNetworks():
                yield f"the network {name} is missing or not started"
        elif kind in ("bridge", "direct"):
            name = attribute(nic, "source", "bridge" if kind == "bridge" else "dev")
            if name not in kernel_files.entries("/sys/class/net"):
                yield f"the {'bridge' if kind == 'bridge' else 'interface'} {name} is missing"


def _secrets_and_filters(handle: Any, definition: Definition) -> Iterator[str]:
    secrets = [*definition.root.iter("secret")]
    wanted = {each.get("uuid") or each.get("usage") for each in secrets}
    wanted |= {each.get("secret") for each in definition.root.iter("encryption")}
    if wanted := wanted - {None}:
        known = handle.listAllSecrets()
        for name in wanted - {
            name for each in known for name in (each.UUIDString(), each.usageID())
        }:
            yield f"libvirt's secret {name} is missing"
    if filters := {each.get("filter") for each in definition.root.iter("filterref")}:
        for name in filters - set(handle.listNWFilters()):
            yield f"the network filter {name} is missing"


def _pins(definition: Definition) -> Iterator[str]:
    tuning, numa = child(definition.root, "cputune"), child(definition.root, "numatune")
    online = set(cpus.online())
    for pin in [*children(definition.root, "vcpu"), *children(tuning)]:
        if (listed := members(pin.get("cpuset"))) and online.isdisjoint(listed):
            yield f"it is pinned to CPU {cpulist.to_text(listed)}, of which none is online"
    bound = {node for element in children(numa) for node in members(element.get("nodeset"))}
    if missing := bound.difference(hugepages.nodes()):
        yield f"its memory is bound to NUMA node {cpulist.to_text(missing)}, which is missing"


def _memory(definition: Definition, memory: int, policy: Policy | None) -> Iterator[str]:
    grows = bool(policy and policy.settings.get("hugepages"))
    grows = grows or "hugepages" in originals.read(definition)
    needed: Counter[int] = Counter()
    bound: Counter[tuple[int, tuple[int, ...]]] = Counter()
    for requirement in guest_memory.page_requirements(definition):
        needed[requirement.size] += requirement.pages
        if requirement.nodes and hugepages.supported(requirement.size):
            bound[requirement.size, tuple(requirement.nodes)] += requirement.pages
    for (size, nodes), pages in bound.items():
        if (free := sum(_room(node, size, grows) for node in nodes)) < pages:
            yield (
                f"it needs {pages} hugepages of {units.size(size)} on NUMA node "
                f"{cpulist.to_text(nodes)}, and {free} are available there"
            )
    for size, pages in needed.items():
        page_size = units.size(size)
        if not hugepages.supported(size):
            yield f"it needs {page_size} hugepages, which this CPU or kernel does not have"
            continue
        free = min(pages, hugepages.available(size))
        memory -= size * (free if grows else pages)
        if free < pages and not grows:
            yield f"it needs {pages} hugepages of {page_size}, and {free} are free"
    if memory > (spare := hugepages.spare_memory()):
        yield f"it needs {round_size(memory)} of memory, and {round_size(spare)} is spare"


def _room(node: int, size: int, grows: bool) -> int:
    """Return how many hugepages of this size the node could provide."""
    pool = hugepages.Pool(str(node), str(size))
    if not pool.exists():
        return 0
    return pool.free() + (hugepages.spare_memory(node) // size if grows else 0)


def _platform(definition: Definition) -> tuple[str | None, str | None, str | None]:
    system = child(definition.root, "os")
    arch, machine = (attribute(system, "type", name) for name in ("arch", "machine"))
    return definition.root.get("type"), arch, machine


def _root(xml: str) -> Element:
    return children(tree.parse(xml, "libvirt's capabilities"))[0]
