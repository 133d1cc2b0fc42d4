"""Sets and removes the service's caps on a running guest's disks, with QEMU's throttle.

Whoever changes caps must hold the domain's lock, so that no change of policy comes in between.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from concurrent import futures
from contextlib import suppress
from typing import Any

from vm_iopolicy.engine.qos import steered_datastores
from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.libvirt import (
    CAPS_NAMESPACE,
    direct_calls,
    guest_description,
    storage_check,
)
from vm_iopolicy.hypervisors.libvirt.connection import SILENT, DomainHandle, api
from vm_iopolicy.hypervisors.libvirt.settings.iotune import Iotune, call_parameters
from vm_iopolicy.hypervisors.libvirt.xml import cap_record
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition
from vm_iopolicy.state import capped_domains, domain_files
from vm_iopolicy.util.errors import Busy
from vm_iopolicy.util.paths import Paths

LIVE = api.VIR_DOMAIN_AFFECT_LIVE
# To turn a throttle off, QEMU waits for the disk's requests and stops the guest meanwhile. On
# storage that does not answer, a cap is therefore only raised to this, which no disk reaches.
OUT_OF_REACH = {"total_iops_sec": "999999999"}
# The most seconds for which the service is kept from setting a cap while a migration begins.
LONGEST_JOB_START = 10.0

# Is told the disk's name and the parameters of each call, before libvirt sends an event for it.
Announce = Callable[[str, dict[str, Any]], None]


def throttles(live: Definition) -> dict[str, str]:
    """Return the throttle of each disk. A throttle group goes by the name of its first disk."""
    first: dict[str, str] = {}
    return {
        disk: first.setdefault(group, disk)
        if (group := live.iotune_in_force(disk).get("group_name"))
        else disk
        for disk in live.disks
    }


def limit_of(live: Definition, disk: str) -> Iotune:
    return live.get(f"disk/{disk}/iotune") or {}


def refuse_if_busy(domain: DomainHandle) -> None:
    """Raise Busy if a change would have to wait long. This waits for one that is under way."""
    if domain.is_stuck():
        raise Busy(SILENT)
    if why := domain.why_unchangeable():
        raise Busy(f"the domain {why}")


def write(
    domain: DomainHandle,
    live: Definition,
    capped: Mapping[str, Iotune],
    announce: Announce = lambda *_: None,
) -> None:
    """Give the throttles in `capped` these values, and all the others their limits again."""
    entries, changes = {}, {}
    for disk, throttle in throttles(live).items():
        limit, found = limit_of(live, disk), live.iotune_in_force(disk)
        wanted = capped.get(throttle, limit)
        if not cap_record.is_same(found, wanted):
            changes[throttle] = wanted
        if caps := [each for each in (found, wanted) if not cap_record.is_same(each, limit)]:
            entries[disk] = cap_record.Entry(limit, caps)
    if any(throttle in capped for throttle in changes):
        try:
            _record(domain, entries)
        except api.libvirtError:
            # libvirt cannot store the record on a full /run, which must not keep a cap in force.
            if any(values != OUT_OF_REACH for values in capped.values()):
                raise
    for disk, wanted in changes.items():
        parameters = call_parameters(wanted)
        announce(disk, parameters)
        direct_calls.set_throttle(domain.handle, disk, parameters)
    if not capped and (changes or live.has_cap_record):
        _record(domain, {})


def only_capped(live: Definition) -> set[str]:
    """Return the throttles that have a cap and no limit. Removing their caps turns them off."""
    return {
        throttle
        for disk, throttle in throttles(live).items()
        if disk in live.caps and not limit_of(live, disk)
    }


def remove(domain: DomainHandle) -> None:
    """Remove any caps from the running guest. Raise Busy if its storage is found to be dead."""
    if CAPS_NAMESPACE not in (domain.live_xml() or ""):
        return
    refuse_if_busy(domain)
    if xml := domain.live_xml():
        live = Definition(xml)
        turned_off = only_capped(live)
        for disk in guest_description.disks_of(live):
            if disk.name in turned_off:
                storage_check.ask_storage(disk)
        write(domain, live, {})


def remove_from_stored(domain: DomainHandle) -> None:
    """A definition has caps if it was made from the XML of a running guest."""
    if (xml := domain.stored_xml()) and (stored := Definition(xml)).has_cap_record:
        domain.define(stored)


def start_without_caps(
    domain: DomainHandle, paths: Paths, start: Callable[[], futures.Future[Any]]
) -> futures.Future[Any]:
    """Remove the guest's caps, and `start` its migration before the service can set them again.

    A cap cannot be changed during a migration, and a host with release 0.4.0 would keep it.
    """
    if not (
        kernel_files.exists(steered_datastores.REPORT) or capped_domains.is_marked(domain.uuid)
    ):
        return start()
    with domain_files.lock(paths, domain.uuid):
        remove(domain)
        job, give_up = start(), time.monotonic() + LONGEST_JOB_START
        with suppress(api.libvirtError):
            while not (job.done() or domain.why_busy() or time.monotonic() > give_up):
                futures.wait([job], 0.05)
    return job


def _record(domain: DomainHandle, entries: dict[str, cap_record.Entry]) -> None:
    element, fragment = api.VIR_DOMAIN_METADATA_ELEMENT, cap_record.fragment(entries)
    domain.handle.setMetadata(element, fragment, cap_record.PREFIX, CAPS_NAMESPACE, LIVE)
