"""Cheap checks that let a hook end early: which domain this is, and whether it holds anything.

Every start of every guest imports this module, so it imports very little.
"""

from __future__ import annotations

from vm_iopolicy.hypervisors.libvirt import TAGS_NAMESPACE
from vm_iopolicy.state import disk_full_fallback
from vm_iopolicy.util.paths import LEDGER, Paths


def uuid_in(xml: bytes) -> str:
    """Return the domain's UUID without importing an XML parser, which most domains never need."""
    return xml.partition(b"<uuid>")[2].partition(b"</uuid>")[0].decode().strip().lower()


def tags_in(xml: bytes) -> list[str]:
    if TAGS_NAMESPACE.encode() not in xml:
        return []
    from vm_iopolicy.hypervisors.libvirt.xml import tags

    return tags.in_domain(xml)


def may_hold_resources(paths: Paths, claim_prefix: str) -> bool:
    """Whether the ledger has a claim with this prefix, or an unfinished transaction.

    This searches the ledger's text, to avoid importing json.
    """
    try:
        ledger = disk_full_fallback.read(paths.in_state(LEDGER))
    except FileNotFoundError:
        return False
    return f'"{claim_prefix}'.encode() in ledger or b'"journal": []' not in ledger
