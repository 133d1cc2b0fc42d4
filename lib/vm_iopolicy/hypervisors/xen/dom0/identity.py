"""Looks up the name and UUID of a running Xen domain. Every hotplug script imports this module."""

from __future__ import annotations

from vm_iopolicy.policy.runtime.domain_id import DomainId

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.xen.dom0.xenstore import Store
    from vm_iopolicy.policy.runtime.setting_types import HostSettings

# What xl appends to a name on either side of a migration.
SUFFIXES = ("--incoming", "--migratedaway")
CLAIM = "xen:"


class Identity:
    def __init__(self, domid: int, full_name: str, uuid: str | None) -> None:
        self.domid = domid
        self.name = full_name
        for suffix in SUFFIXES:
            self.name = self.name.removesuffix(suffix)
        self.in_transit = self.name != full_name
        self.uuid = uuid
        # The key of the domain's entries in the ledger. It includes the domid, because during a
        # migration to the same host two domains have the same name and UUID.
        self.claim = f"{CLAIM}{domid}:{uuid}"

    def domain_id(self, host: HostSettings) -> DomainId:
        def read_tags() -> list[str]:
            from vm_iopolicy.hypervisors.xen import tags

            return tags.by_name(self.name, self.uuid, host)

        return DomainId(self.name, self.uuid, read_tags)


def identify(store: Store, domid: int) -> Identity | None:
    """Return the domain's identity, or None for dom0 and for a domain that no longer exists."""
    name = store.read(f"/local/domain/{domid}/name") if domid else None
    if not name:
        return None
    uuid = (store.read(f"/local/domain/{domid}/vm") or "").rpartition("/")[2]
    return Identity(domid, name, uuid.lower() or None)


def running_domains(store: Store) -> list[Identity]:
    domids = sorted(int(entry) for entry in store.entries("/local/domain") if entry.isdigit())
    return [found for domid in domids if (found := identify(store, domid))]


def domid_of(claim: str) -> int | None:
    return int(claim.split(":")[1]) if claim.startswith(CLAIM) else None
