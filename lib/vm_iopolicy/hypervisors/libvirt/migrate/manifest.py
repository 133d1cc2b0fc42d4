"""Builds the manifest of a QEMU domain, on the source of a migration."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

from vm_iopolicy.host.block import images
from vm_iopolicy.hypervisors.libvirt import CAPS_NAMESPACE, guest_description, volumes
from vm_iopolicy.hypervisors.libvirt.connection import DomainHandle, api
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, in_bytes
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, children, text
from vm_iopolicy.hypervisors.migration_driver import OFF, Drive, Manifest, Renames

HYPERVISOR = "qemu"
TPM_STATE = "/var/lib/libvirt/swtpm"


def describe_guest(domain: DomainHandle, state: str) -> Manifest:
    handle, stored = domain.handle, domain.stored_xml()
    flags = api.VIR_DOMAIN_XML_MIGRATABLE | api.VIR_DOMAIN_XML_SECURE
    live = None if state == OFF else str(handle.XMLDesc(flags))
    definitions = [Definition(xml) for xml in (live, stored) if xml]
    memory = child(definitions[0].root, "memory")
    assert memory is not None
    drives: dict[tuple[str, str], Drive] = {}
    for definition in definitions:
        for drive in _drives(definition, is_live=bool(live) and definition is definitions[0]):
            drives.setdefault((drive.name, drive.path), drive)
    return Manifest(
        HYPERVISOR,
        domain.name,
        domain.uuid,
        state,
        in_bytes(text(memory), memory.get("unit")),
        list(drives.values()),
        list(_state_left_behind(handle)),
        {
            "live": _without_caps(live),
            "stored": _without_caps(stored),
            # "live" has the CPU model that was requested, and "running" the actual one.
            "running": _without_caps(domain.live_xml()),
            "tags": domain.tags(),
            "stranded": _host_local_state(definitions[0]),
            "state_files": _state_files(definitions[0]),
            "autostart": bool(stored and handle.autostart()),
            "host": domain.connection.handle.getCapabilities().partition("</host>")[0]
            + "</host></capabilities>",
        },
    )


def _without_caps(xml: str | None) -> str | None:
    """Release 0.4.0 on the destination would take a cap for a limit."""
    return Definition(xml).xml() if xml and CAPS_NAMESPACE in xml else xml


def definitions(guest: Manifest) -> list[Definition]:
    """Return the live definition and the stored one, in that order, if they exist."""
    return [Definition(xml) for key in ("live", "stored") if (xml := guest.details[key])]


def obstacles(guest: Manifest) -> Iterator[str]:
    definition = definitions(guest)[0]
    devices = definition.devices
    if guest.state == OFF:
        return
    for name, disk in definition.disks.items():
        if child(disk, "transient") is not None:
            yield f"has the transient disk {name}, which libvirt cannot migrate"
    if _has_unmigratable_clock(guest):
        yield "has the CPU feature invtsc, and its <timer name='tsc'> has no frequency"
    passed = [nic for nic in definition.nics.values() if nic.get("type") == "hostdev"]
    if passed or children(devices, "hostdev"):
        yield "has a host device passed through; detach it"
    if children(devices, "filesystem"):
        yield "shares a folder with the host"


def _has_unmigratable_clock(guest: Manifest) -> bool:
    root = Definition(guest.details["running"] or guest.details["live"]).root
    is_invariant = any(
        feature.get("name") == "invtsc" and feature.get("policy") in ("require", "force")
        for feature in children(child(root, "cpu"), "feature")
    )
    timers = children(child(root, "clock"), "timer")
    return is_invariant and not any(t.get("name") == "tsc" and t.get("frequency") for t in timers)


def exports(guest: Manifest) -> dict[str, str]:
    """Return the disk for each name under which the destination's QEMU exports one."""
    disks = Definition(guest.details["running"]).disks
    return {f"drive-{attribute(disk, 'alias', 'name')}": name for name, disk in disks.items()}


def names_on_host(guest: Manifest) -> set[str]:
    found = (each for definition in definitions(guest) for each in _host_names(definition))
    return {element.attrib[key] for element, key in found}


def renamed(guest: Manifest, renames: Renames) -> Manifest:
    if not any(renames):
        return guest
    xmls = {key: guest.details.get(key) for key in ("live", "stored", "running")}
    new_volumes = {
        (pool, os.path.basename(path)): os.path.basename(renames.paths[path])
        for drive in guest.drives
        for path, pool in drive.pools.items()
        if path in renames.paths
    }
    details = {key: _renamed_xml(xml, renames, new_volumes) for key, xml in xmls.items() if xml}
    return guest._replace(details=guest.details | details)


def _renamed_xml(xml: str, renames: Renames, new_volumes: dict[tuple[str, str], str]) -> str:
    """`new_volumes` has the new name for the old pool and the old name of a volume."""
    definition = Definition(xml)
    for source in (each for disk in definition.disks.values() for each in disk.iter("source")):
        if name := new_volumes.get((source.get("pool", ""), source.get("volume", ""))):
            source.set("volume", name)
    for element, key in list(_host_names(definition)):
        if name := renames.names.get(element.attrib[key]):
            element.set(key, name)
            # A port of a libvirt network belongs to that network.
            element.attrib.pop("portid", None)
    nvram = child(definition.root, "os", "nvram")
    if nvram is not None and (path := renames.paths.get(text(nvram) or "")):
        nvram.text = path
    for holder in [*definition.disks.values(), *([] if nvram is None else [nvram])]:
        for source in holder.iter("source"):
            for key in {"file", "dev"} & source.attrib.keys():
                source.set(key, renames.paths.get(source.attrib[key], source.attrib[key]))
    return definition.xml()


def _host_names(definition: Definition) -> Iterator[tuple[Element, str]]:
    """Yield each element and attribute that names a storage pool, a bridge or a network."""
    for device in [*definition.disks.values(), *definition.nics.values()]:
        keys = ("pool",) if device.tag == "disk" else ("bridge", "network", "dev")
        for source in device.iter("source"):
            yield from ((source, key) for key in keys if key in source.attrib)


def _state_files(definition: Definition) -> list[str]:
    """Return the files with the guest's UEFI variables and its TPM's state."""
    nvram = child(definition.root, "os", "nvram")
    found = glob.glob(glob.escape(text(nvram) or attribute(nvram, "source", "file") or ""))
    if children(definition.devices, "tpm"):
        found += sorted(glob.glob(f"{TPM_STATE}/{definition.uuid}/*/*"))
    return found


def _host_local_state(definition: Definition) -> str | None:
    """Describe the state that only a live migration transfers: UEFI variables and a TPM."""
    nvram = child(definition.root, "os", "nvram")
    found = [] if nvram is None else [f"UEFI variables in {text(nvram) or 'a file'}"]
    found += ["a TPM in /var/lib/libvirt/swtpm"] if children(definition.devices, "tpm") else []
    return " and ".join(found) or None


def _drives(definition: Definition, is_live: bool) -> Iterator[Drive]:
    for seen, disk in zip(
        guest_description.disks_of(definition), definition.disks.values(), strict=True
    ):
        cache = definition.get(f"disk/{seen.name}/cache") or "the default cache"
        unknown = f"pool:{attribute(disk, 'source', 'pool')}" if seen.kind == "volume" else ""
        yield Drive(
            seen.name,
            seen.path or unknown or attribute(disk, "source", "dir") or "",
            attribute(disk, "driver", "type") or "raw",
            seen.removable,
            child(disk, "readonly") is None,
            child(disk, "shareable") is not None,
            None if seen.direct else f"uses {cache}; set cache: none in its policy, and restart it",
            is_live,
            list(_backing(disk, seen.path, seen.format)),
            attribute(disk, "source", "pool"),
            [attribute(below, "source", "pool") for below in _listed_backing(disk)],
            any(child(each, "encryption") is not None for each in (disk, child(disk, "source"))),
        )


def _listed_backing(image: Element) -> Iterator[Element]:
    while (below := child(image, "backingStore")) is not None:
        yield (image := below)


def _backing(image: Element, path: str | None, image_format: str) -> Iterator[list[str]]:
    """Yield the path and the format of each image beneath this one, as far as they are local.

    A running guest's XML has the whole chain. Where the XML ends, the images' headers go on.
    """
    for below in _listed_backing(image):
        if not (path and below.get("type")):
            return
        path = attribute(below, "source", "file") or attribute(below, "source", "dev")
        path = path or volumes.path_of(child(below, "source"))
        image_format = attribute(below, "format", "type") or ""
        yield [path or "", image_format]
    yield from images.beneath(path, image_format)


def _state_left_behind(handle: Any) -> Iterator[str]:
    if handle.snapshotNum():
        yield "has snapshots, which would be left behind; virsh snapshot-list shows them"
    if handle.listAllCheckpoints():
        yield "has checkpoints, which would be left behind; virsh checkpoint-list shows them"
    if handle.hasManagedSaveImage():
        yield "has a saved image; start it"
