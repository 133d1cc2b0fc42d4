"""Finds the datastores that guests use, and compares them with the entries in host.yaml."""

from __future__ import annotations

import os

from vm_iopolicy.doctor.facts import DatastoreFacts, GuestFacts, UnsteeredDatastore
from vm_iopolicy.engine.settings.host_datastores import NAMED, HostDatastores
from vm_iopolicy.policy.store import PolicySet


def facts(files: PolicySet, guests: list[GuestFacts]) -> DatastoreFacts:
    stores = HostDatastores(files.host)
    disks = [disk.described for each in guests for config in each.configs for disk in config.disks]
    return DatastoreFacts(
        _unsteered(stores, guests), stores.unmatched(filter(None, disks)), stores.overlaps()
    )


def _unsteered(stores: HostDatastores, guests: list[GuestFacts]) -> list[UnsteeredDatastore]:
    found: dict[str, UnsteeredDatastore] = {}
    for guest, disk in ((each, disk) for each in guests for disk in each.configs[0].disks):
        if disk.is_lun or not (disk.described and (source := disk.described.data.source)):
            continue
        location = stores.locate(source)
        # Xen's QEMU has no throttle that the service can set.
        if disk.is_qdisk and not location.device:
            continue
        is_file = source.startswith("/") and not source.startswith("/dev/")
        match = os.path.dirname(source) if is_file and not location.is_whole_device else source
        for each in location.datastores:
            if each.obstacle and stores.settings(each).get("controller", "auto") == "auto":
                new = UnsteeredDatastore(
                    each.name, None if each.id.startswith(NAMED) else match, []
                )
                found.setdefault(each.id, new).guests.append(guest.name)
    return [each._replace(guests=sorted(set(each.guests))) for each in found.values()]
