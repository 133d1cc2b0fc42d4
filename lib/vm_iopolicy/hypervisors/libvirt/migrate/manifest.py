"""Builds the manifest of a QEMU domain, on the source of a migration."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from vm_iopolicy.hypervisors.libvirt import CAPS_NAMESPACE, guest_description
from vm_iopolicy.hypervisors.libvirt.connection import DomainHandle, api
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, in_bytes
from vm_iopolicy.hypervisors.libvirt.xml.tree import attribute, child, children, text
from vm_iopolicy.hypervisors.migration_driver import OFF, Drive, Manifest

HYPERVISOR = "qemu"


def describe_guest(domain: DomainHandle, state: str) -> Manifest:
    handle, stored = domain.handle, domain.stored_xml()
    flags = api.VIR_DOMAIN_XML_MIGRATABLE | api.VIR_DOMAIN_XML_SECURE
    live = None if state == OFF else str(handle.XMLDesc(flags))
    definitions = [Definition(xml) for xml in (live, stored) if xml]
    memory = child(definitions[0].root, "memory")
    assert memory is not None
    drives: dict[tuple[str, str], Drive] = {}
    for drive in (drive for definition in definitions for drive in _drives(definition)):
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
            "stranded": _host_local_state(definitions[0]),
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
        if guest.details["stranded"]:
            yield f"has {guest.details['stranded']}, which can move only while it runs; start it"
        return
    passed = [nic for nic in definition.nics.values() if nic.get("type") == "hostdev"]
    if passed or children(devices, "hostdev"):
        yield "has a host device passed through; detach it"
    if children(devices, "filesystem"):
        yield "shares a folder with the host"


def _host_local_state(definition: Definition) -> str | None:
    """Describe the state that only a live migration transfers: UEFI variables and a TPM."""
    nvram = child(definition.root, "os", "nvram")
    found = [] if nvram is None else [f"UEFI variables in {text(nvram) or 'a file'}"]
    found += ["a TPM in /var/lib/libvirt/swtpm"] if children(definition.devices, "tpm") else []
    return " and ".join(found) or None


def _drives(definition: Definition) -> Iterator[Drive]:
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
        )


def _state_left_behind(handle: Any) -> Iterator[str]:
    if handle.snapshotNum():
        yield "has snapshots, which would be left behind; virsh snapshot-list shows them"
    if handle.listAllCheckpoints():
        yield "has checkpoints, which would be left behind; virsh checkpoint-list shows them"
    if handle.hasManagedSaveImage():
        yield "has a saved image; start it"
