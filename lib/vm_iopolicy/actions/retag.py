"""Changes a domain's tags. The caller then applies the policy that they select."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from vm_iopolicy.actions import lost_policies
from vm_iopolicy.host import log
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.state import domain_files, inhibit
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from vm_iopolicy.hypervisors.base import Domain
    from vm_iopolicy.policy.store import PolicySet


def change(
    domain: Domain, edit: Callable[[], Sequence[str]], policies: PolicySet, paths: Paths
) -> list[str]:
    """Store the tags that `edit` returns. Refuse tags that would keep the guest from starting."""
    with domain_files.lock(paths, domain.key), domain.access():
        if reason := inhibit.reason(paths, domain.name):
            raise Refused(reason)
        tags = list(dict.fromkeys(edit()))
        _check(domain, tags, policies, paths)
        domain.set_tags(tags)
        if (found := list(domain.id.tags())) != tags:
            raise Refused(f"its tags were set, but read back as: {' '.join(found) or 'none'}")
        lost_policies.accept(domain, policies, paths)
    log.emit("tagged", f"its tags are now: {' '.join(tags) or 'none'}", domain=domain.name)
    return tags


def _check(domain: Domain, tags: list[str], policies: PolicySet, paths: Paths) -> None:
    try:
        policy = policies.resolve(DomainId(domain.name, domain.uuid, lambda: tags))
        domain.inspect(policy, policies.host, paths).check()
    except Refused as error:
        # A domain that is refused already must be able to lose its tags one by one.
        with suppress(Refused):
            if set(tags) < set(domain.id.tags()) and not _is_valid(domain, policies):
                return
        hint = error.hint or "to replace one tier with another, use: vm-iopolicy tag set"
        raise Refused(error.message, hint) from None


def _is_valid(domain: Domain, policies: PolicySet) -> bool:
    try:
        policies.resolve(domain.id)
    except Refused:
        return False
    return True
