"""Gives a group an override of its weight or its limit, and undoes it when it has ended.

The override applies to every member, also one that starts later, and to the group's host jobs.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from vm_iopolicy.actions.reconcile import apply_policy
from vm_iopolicy.engine import host_wide
from vm_iopolicy.engine.findings import DRIFTED, UNENFORCEABLE, Finding
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.host import log
from vm_iopolicy.hypervisors.base import Partial
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import domain_files
from vm_iopolicy.util.errors import Error, Gone, Refused, RolledBack, cause
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from collections.abc import Sequence

    from vm_iopolicy.hypervisors.base import Domain
    from vm_iopolicy.policy.overrides.records import Override
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.store import PolicySet

LOCK_PREFIX = "group:"


class GroupOverrides:
    def __init__(
        self, group: str, domains: Sequence[Domain], policies: PolicySet, paths: Paths
    ) -> None:
        self._group, self._domains = group, domains
        self._policies, self._paths = policies, paths

    def give(self, new: list[Override]) -> dict[str, list[Finding]]:
        """Return each running member's findings for the new keys. All of it holds, or none."""
        if self._group not in (known := self._policies.compiled["groups"]):
            hint = f"there are: {', '.join(sorted(known))}" if known else None
            raise Refused(f"groups.d has no group {self._group!r}", hint)
        keys = frozenset(key for each in new for key in _finding_keys(each))
        with domain_files.lock(self._paths, LOCK_PREFIX + self._group):
            recorded = self._read()
            combined = records.add(records.in_force(recorded), new)
            self._check(combined)
            # The record comes first. Otherwise a hook or the service could undo the changes.
            self._save(combined)
            try:
                found = self._change(recorded, combined, keys)
                if unmet := _describe_unmet(found):
                    raise Error(unmet)
            except BaseException as error:
                # Stored as ended, the overrides are removed by the service if this fails too.
                self._save(recorded + records.end_now(new))
                self._change(combined, recorded, frozenset())
                self._save(recorded)
                if not isinstance(error, Error):
                    raise
                raise RolledBack(f"{cause(error)}; rolled back") from None
        log.emit("overridden", records.describe(new), group=self._group)
        return found

    def end_early(self, keys: list[str]) -> None:
        with domain_files.lock(self._paths, LOCK_PREFIX + self._group):
            self._save(records.end_now(self._read(), keys))
        self.remove_ended()

    def remove_ended(self) -> None:
        """Change nothing else, since the host may be paused. After a failure, the record stays."""
        with domain_files.lock(self._paths, LOCK_PREFIX + self._group):
            recorded = self._read()
            kept = records.in_force(recorded)
            if kept == recorded:
                return
            self._change(recorded, kept, frozenset())
            self._save(kept)
        ended = " ".join(str(override) for override in recorded if override not in kept)
        log.emit("lifted", f"the override has ended: {ended}", group=self._group)

    def _read(self) -> list[Override]:
        return records.read(self._paths, self._group, records.GROUPS)

    def _save(self, overrides: list[Override]) -> None:
        records.save(self._paths, self._group, overrides, records.GROUPS)

    def _check(self, overrides: list[Override]) -> None:
        """Raise Refused if the group's settings would contradict each other."""
        self._policies.with_group_overrides(self._group, overrides).check_group(self._group)

    def _policy_of(self, domain: Domain, overrides: list[Override]) -> Policy | None:
        """Return None for a domain that is no member, or whose files are invalid."""
        policies = self._policies.with_group_overrides(self._group, overrides)
        with suppress(Refused):
            policy = policies.resolve(domain.id, domain_files.is_reverted(self._paths, domain.key))
            if policy and policy.settings.get("group") == self._group:
                return policy
        return None

    def _change(
        self, before: list[Override], after: list[Override], keys: frozenset[str]
    ) -> dict[str, list[Finding]]:
        host, paths, found = self._policies.host, self._paths, {}
        for domain in (each for each in self._domains if self._policy_of(each, after)):
            try:
                with suppress(Gone), domain_files.lock(paths, domain.key), domain.access():
                    if domain.is_running():
                        old, new = (self._policy_of(domain, each) for each in (before, after))
                        apply_policy(domain, new, host, paths, Partial(old, keys))
                        findings = domain.inspect(new, host, paths).findings(Ledger(paths))
                        found[domain.name] = [each for each in findings if each.key in keys]
            except Error as error:
                error.message = f"{domain.name}: {error.message}"
                raise
        policies = self._policies.with_group_overrides(self._group, after)
        if self._group in host_wide.groups_with_jobs(policies):
            host_wide.apply(policies, paths)
        return found


def with_ended(paths: Paths) -> list[str]:
    """Return the groups whose override has ended, and has yet to be undone."""
    found = records.read_all(paths, records.GROUPS)[0]
    return [group for group, each in found.items() if records.in_force(each) != each]


def _finding_keys(override: Override) -> list[str]:
    """A group's io.limit/iops is group.limit in its members' findings."""
    return [key.partition("/")[0].replace("io.", "group.") for _, _, key, _ in override.assignments]


def _describe_unmet(found: dict[str, list[Finding]]) -> str:
    return "; ".join(
        f"{name}: {finding.describe()}"
        for name, findings in found.items()
        for finding in findings
        if finding.state in (DRIFTED, UNENFORCEABLE)
    )
