"""Notices a guest that has lost its policy file, as after a rename or a clone.

Each domain has a record of the patterns that match it. A pattern that stops matching, although its
file still has it, shows that the domain has changed and not the file. The warning stays until
another pattern matches the domain, the file is changed, or the administrator accepts the loss.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from vm_iopolicy.host import log
from vm_iopolicy.policy.runtime import patterns
from vm_iopolicy.state import disk_full_fallback, domain_files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain
    from vm_iopolicy.policy.store import PolicySet

VERSION = 1
HINT = (
    "a file with match: {tag: TAG} follows renames and clones; "
    "to accept a guest as it is, run: vm-iopolicy apply DOMAIN"
)
Match = list[str]  # A file's path and one of its patterns.


def is_new_copy(domain: Domain, policies: PolicySet, paths: Paths) -> bool:
    """Whether we have never seen the domain, and it has our edits but no file of its own.

    It is then a clone. Under Xen, it may also have been renamed. Ask before changing the domain.
    """
    return (
        not _exists(domain, paths)
        and not _matches(domain, policies)
        and domain.has_edited_definition()
    )


def note(domain: Domain, policies: PolicySet, paths: Paths, has_lost_edits: bool = False) -> None:
    """Update the record. `has_lost_edits` says that a new copy's settings have just changed."""
    before, now = _read(domain, paths), _matches(domain, policies)
    record = {"matches": now, "lost": [], "was_copy": False}
    if all(match in before["matches"] for match in now):
        gone = [each for each in before["matches"] if each not in now]
        record["lost"] = [each for each in before["lost"] + gone if policies.has_pattern(*each)]
        record["was_copy"] = before["was_copy"] or has_lost_edits
    if record != before or (not _exists(domain, paths) and policies.concerns(domain.id)):
        _save(domain, paths, record)
        if (message := _describe(record, policies)) and message != _describe(before, policies):
            log.emit("lost", message, log.WARNING, domain.name)


def accept(domain: Domain, policies: PolicySet, paths: Paths) -> None:
    """The administrator wants the domain to have just the files that match it now."""
    if _exists(domain, paths):
        _save(domain, paths, {"matches": _matches(domain, policies), "lost": [], "was_copy": False})


def report(domains: list[Domain], policies: PolicySet, paths: Paths) -> list[dict[str, str]]:
    found = ((each.name, _describe(_read(each, paths), policies)) for each in domains)
    return [{"domain": name, "message": message} for name, message in found if message]


def _describe(record: dict[str, Any], policies: PolicySet) -> str | None:
    if lost := [each for each in record["lost"] if policies.has_pattern(*each)]:
        return "; ".join(f"it has lost {path}, since it is no longer {name}" for path, name in lost)
    if record["was_copy"]:
        return "it has lost the settings of the guest that it was cloned or renamed from"
    return None


def _matches(domain: Domain, policies: PolicySet) -> list[Match]:
    found = policies.matches(domain.id)
    return sorted([path, pattern] for pattern, path, rank in found if rank[0] > patterns.EVERYTHING)


def _exists(domain: Domain, paths: Paths) -> bool:
    return disk_full_fallback.exists(paths.record(domain_files.MATCHES, domain.key))


def _read(domain: Domain, paths: Paths) -> dict[str, Any]:
    """The record only serves a warning, so one that cannot be read or written stops nothing."""
    empty = {"matches": [], "lost": [], "was_copy": False}
    with suppress(Refused, OSError):
        path = paths.record(domain_files.MATCHES, domain.key)
        return empty | (disk_full_fallback.read_record(path, VERSION) or {})
    return empty


def _save(domain: Domain, paths: Paths, record: dict[str, Any]) -> None:
    with suppress(OSError):
        path = paths.record(domain_files.MATCHES, domain.key)
        disk_full_fallback.write_record(path, VERSION, record)
