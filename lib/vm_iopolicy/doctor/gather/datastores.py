"""Finds the datastores that guests use, and compares them with the entries in host.yaml."""

from __future__ import annotations

from vm_iopolicy.doctor.facts import DatastoreFacts, GuestFacts
from vm_iopolicy.engine.settings.host_datastores import HostDatastores
from vm_iopolicy.policy.store import PolicySet


def facts(files: PolicySet, guests: list[GuestFacts]) -> DatastoreFacts:
    stores = HostDatastores(files.host)
    disks = [disk.described for each in guests for config in each.configs for disk in config.disks]
    return DatastoreFacts(stores.unmatched(filter(None, disks)), stores.overlaps())
