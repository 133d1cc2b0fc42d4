"""Reads a QEMU domain's settings from its definition, its saved image and the running guest."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vm_iopolicy.engine.findings import ENFORCED
from vm_iopolicy.engine.settings import disk_controllers, guest_images
from vm_iopolicy.host import hugepages
from vm_iopolicy.host.cgroup import io_weight
from vm_iopolicy.hypervisors.libvirt import guest_description
from vm_iopolicy.hypervisors.libvirt.settings import render
from vm_iopolicy.hypervisors.libvirt.settings.burst_length import common_seconds
from vm_iopolicy.hypervisors.libvirt.settings.devices import BITS_PER_UNIT, DIRECTIONS
from vm_iopolicy.hypervisors.libvirt.settings.hugepages import format_hugepages
from vm_iopolicy.hypervisors.libvirt.settings.iothreads import main_loop_cpus
from vm_iopolicy.hypervisors.libvirt.settings.iotune import IOTUNE, REQUEST_SIZE, bursts_in
from vm_iopolicy.hypervisors.libvirt.xml import iothread_devices, originals
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, members, number
from vm_iopolicy.hypervisors.libvirt.xml.tree import child, children, text
from vm_iopolicy.importer.current_settings import (
    DISKS,
    NETWORK,
    RUNNING,
    CurrentSettings,
    ImportedSetting,
    SourceSettings,
)
from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import limit_rates
from vm_iopolicy.policy.runtime.setting_table import DRIVER_ATTRIBUTES
from vm_iopolicy.policy.schema import value_forms

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.libvirt.inspection import Inspection
    from vm_iopolicy.policy.runtime.setting_types import HostSettings

SAVED = "its saved image"


def read(inspection: Inspection, host: HostSettings) -> CurrentSettings:
    handle = inspection.domain.handle
    saved = None
    if not inspection.live and handle.hasManagedSaveImage():
        saved = Definition(handle.managedSaveGetXMLDesc(0))
    beneath = guest_images.physical_disks(inspection.guest, with_backing=False)[0]
    on_bfq = any(
        inspection.host.control(disk).controller == disk_controllers.BFQ for disk in beneath
    )
    definitions = {"the definition": inspection.stored, RUNNING: inspection.live, SAVED: saved}
    views = [_view(title, _own(each), on_bfq) for title, each in definitions.items() if each]
    return CurrentSettings(views, lambda trial: list(_unplanned(trial, saved, host)))


def _unplanned(
    inspection: Inspection, saved: Definition | None, host: HostSettings
) -> Iterator[str]:
    """Yield the effects that a plan omits: on a saved image, the metadata and the next start."""
    if saved:
        restored = render.revise(saved, inspection.policy, host, render.ARRIVING)
        for slot in restored.changes(saved):
            yield f"it would change {slot} in {SAVED}"
    definitions = filter(None, (inspection.live, inspection.stored))
    for definition, revision in zip(definitions, inspection.revisions, strict=True):
        yield from (each.reason for each in revision.required.settings if each.state != ENFORCED)
        for slot in sorted(revision.originals.keys() - originals.read(definition).keys()):
            yield f"it would add {slot} to the domain's <metadata>"


def _own(definition: Definition) -> Definition:
    """Return a copy of the definition without the changes of an earlier policy."""
    own = definition.copy()
    render.revise(definition, None, {}, render.STORED).write_to(own)
    return own


def _view(title: str, definition: Definition, on_bfq: bool) -> SourceSettings:
    disks = {disk.name: disk.removable for disk in guest_description.disks_of(definition)}
    settings = [*_iothreads(definition), *_hugepages(definition)]
    for name in disks:
        settings += _disk(definition, name)
    nics = {}
    for slot, nic in definition.nics.items():
        names = guest_description.nic_names(slot, nic)
        # The MAC address is preferred, because unplugging another interface changes the position.
        selector = slot.partition(",")[2] or names[0]
        nics[selector] = names
        settings += _rates(definition, slot, selector)
    return SourceSettings(title, disks, nics, [*settings, *_shares(definition, on_bfq)])


def _shares(definition: Definition, on_bfq: bool) -> Iterator[ImportedSetting]:
    """Yield the weight, and the related settings that cannot be imported."""
    tuning = child(definition.root, "blkiotune")
    if weight := number(text(child(tuning, "weight"))):
        setting = ImportedSetting(("io",), {"weight": weight})
        if on_bfq and weight > io_weight.DEFAULT:
            setting = setting.with_obstacle(
                "systemd now gives BFQ a lower weight, and a policy would not"
            )
        yield setting
    by_device = [
        " ".join(f"{each.tag}={text(each)}" for each in children(device))
        for device in children(tuning, "device")
    ]
    if by_device:
        why = "a policy has no key for a host device; the nearest are io.limit and a disk's weight"
        yield ImportedSetting((), {"<blkiotune><device>": "; ".join(by_device)}, why)
    if group := guest_description.guest_of(definition, running=False).group:
        why = "a group would set the weight of its partition, and a controller on its disks"
        yield ImportedSetting((), {"group": group}, why)


def _iothreads(definition: Definition) -> Iterator[ImportedSetting]:
    threads = definition.iothread_ids()
    if threads:
        yield ImportedSetting(("iothreads",), {"count": len(threads)})
    pins = {thread: definition.get(f"iothread/{thread}/pin") for thread in threads}
    if len(set(pins.values())) > 1:
        found = "; ".join(f"thread {thread} on {cpus or 'any'}" for thread, cpus in pins.items())
        yield ImportedSetting(("iothreads",), {"cpus": found}, "a policy pins all iothreads alike")
    elif any(pins.values()) and members(pins[threads[0]]) == main_loop_cpus(definition, False):
        yield ImportedSetting(("iothreads",), {"cpus": "emulator"})
    elif any(pins.values()):
        yield ImportedSetting(("iothreads",), {"cpus": members(pins[threads[0]])})


def _hugepages(definition: Definition) -> Iterator[ImportedSetting]:
    sizes = definition.get("hugepages")
    if sizes is None:
        return
    if sizes.keys() - {""}:
        why = "a policy cannot give page sizes to single NUMA nodes"
        yield ImportedSetting((), {"hugepages": format_hugepages(sizes)}, why)
    else:
        yield ImportedSetting(
            (), {"hugepages": number(sizes.get("")) << 10 or hugepages.default_size()}
        )


def _disk(definition: Definition, name: str) -> Iterator[ImportedSetting]:
    route = DISKS, name
    for key, row in DRIVER_ATTRIBUTES.items():
        if value := definition.get(f"disk/{name}/{row.attribute}"):
            yield ImportedSetting(route, {key: value})
    device = (iothread_devices.of_disk(definition, name) or "").rpartition("/")[0]
    if device and (queues := number(definition.get(f"{device}/queues"))):
        yield ImportedSetting(route, {"queues": queues})
    elif device and definition.get(f"{device}/iothreads"):
        yield ImportedSetting(route, {"queues": "auto"})
    yield from _limit(route, definition.get(f"disk/{name}/iotune") or {})
    if (filters := child(definition.disks[name], "throttlefilters")) is not None:
        groups = ", ".join(each.get("group", "") for each in children(filters))
        yield ImportedSetting(
            route, {"<throttlefilters>": groups}, "a policy has no key for throttle filters"
        )


def _limit(route: tuple[str, str], iotune: dict[str, str]) -> Iterator[ImportedSetting]:
    def rates(form: str) -> dict[str, int]:
        fields = {key: IOTUNE[key] + form for key in limit_rates.RATES}
        return {key: int(iotune[field]) for key, field in fields.items() if field in iotune}

    limit, burst = rates(""), rates("_max")
    # The request size can be left out: the disk keeps its own if the policy's limit has none.
    if size := number(iotune.get(REQUEST_SIZE)):
        if obstacle := _request_size_obstacle(size, limit):
            yield ImportedSetting((*route, "limit"), {"request_size": size}, obstacle)
        else:
            limit["request_size"] = size
    if not limit:
        return
    bursts = bursts_in(iotune).values()
    seconds = common_seconds(bursts)
    values: dict[str, Any] = {"limit": limit}
    if burst and not seconds:
        values["burst"] = burst
        lasting = " and ".join(f"{each}s" for each in sorted({each.seconds for each in bursts}))
        yield ImportedSetting(
            route, values, f"its bursts last {lasting}, and a policy has one length"
        )
    else:
        yield ImportedSetting(
            route, values | ({"burst": burst | {"for": seconds}} if burst else {})
        )


def _request_size_obstacle(size: int, limit: dict[str, int]) -> str | None:
    if not any("iops" in key for key in limit):
        return "the disk has no limit on requests"
    try:
        value_forms.RequestSize.parse(spelling.size(size))
    except ValueError as error:
        return str(error).partition("\n")[0]
    return None


def _rates(definition: Definition, slot: str, selector: str) -> Iterator[ImportedSetting]:
    """A policy has one burst for both directions, and a peak only for what the guest receives."""
    found = {key: definition.get(f"nic/{slot}/{field}") or {} for key, field in DIRECTIONS.items()}
    found = {key: fields for key, fields in found.items() if "average" in fields}
    bursts = {number(fields.get("burst")) << 10 for fields in found.values()}
    together: dict[str, Any] = {}
    for key, fields in found.items():
        values = {key: int(fields["average"]) * BITS_PER_UNIT}
        kept = ["burst"] if len(bursts) == 1 else []
        kept += ["peak"] if key == "ingress" else []
        if lost := [f"{n}={fields[n]}" for n in ("peak", "burst") if n in fields and n not in kept]:
            why = f"it would lose its {' and '.join(lost)}"
            yield ImportedSetting((NETWORK, selector), values, why)
            continue
        values |= {"peak": int(fields["peak"]) * BITS_PER_UNIT} if "peak" in fields else {}
        if "burst" in fields:
            together |= values | {"burst": max(bursts)}
        else:
            yield ImportedSetting((NETWORK, selector), values)
    if together:
        yield ImportedSetting((NETWORK, selector), together)
