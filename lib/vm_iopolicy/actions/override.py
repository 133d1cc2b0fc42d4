"""Gives a domain an override. Either all of it is applied and read back, or nothing changes."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.actions.override_base import policy_beneath_overrides
from vm_iopolicy.actions.reconcile import apply_policy
from vm_iopolicy.engine.change_text import PlanStep
from vm_iopolicy.engine.findings import DRIFTED, UNENFORCEABLE, Finding
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.host import log
from vm_iopolicy.host.cgroup import io_max
from vm_iopolicy.hypervisors.base import Partial
from vm_iopolicy.policy.compile import override_arguments
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import domain_files, pause
from vm_iopolicy.util.errors import Busy, Error, NeedsAdministrator, Refused, RolledBack, cause
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain, Inspection
    from vm_iopolicy.policy.overrides.records import Override
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.store import PolicySet

LIMIT_KEYS = (".limit", ".egress", ".ingress")
WHOLE_LIMIT_HINT = "give a whole limit, as in 'disks.vda.limit={iops: 200}', or name the interface"


class Result(NamedTuple):
    steps: list[PlanStep]
    findings: list[Finding]  # For the override's keys, and for other keys that it affects.
    warnings: list[str]


def give(domain: Domain, new: list[Override], policies: PolicySet, paths: Paths) -> Result:
    with domain_files.lock(paths, domain.key), domain.access():
        result = _NewOverride(domain, new, policies, paths).run()
    log.emit("overridden", records.describe(new), domain=domain.name)
    return result


class _NewOverride:
    def __init__(
        self, domain: Domain, new: list[Override], policies: PolicySet, paths: Paths
    ) -> None:
        self.domain = domain
        self.new = new
        self.policies = policies
        self.paths = paths
        self.base = policy_beneath_overrides(domain, policies, paths)
        self.recorded = records.read(paths, domain.name)
        self.combined = records.add(records.in_force(self.recorded), new)
        self.before = policies.overlay(self.base, self.recorded)
        self.after = override_arguments.check_combined(policies, self.base, self.combined, new)

    def run(self) -> Result:
        current, planned = self._inspect(self.before), self._inspect(self.after)
        keys = self._own_keys(planned)
        expected_before = current.expectations()
        findings_before = current.findings(Ledger(self.paths))
        if _passes_check(current):
            planned.check()
        if planned.busy:
            raise Busy(f"the domain {planned.busy}", "try again when that is over")
        if unmet := _describe_unmet(planned.expectations(), keys, expected_before):
            raise Refused(unmet, _hint(keys))
        if any(map(override_arguments.is_cap, self.new)):
            if pause.current(self.paths):
                self._refuse_to_drop_manual_limit(findings_before, keys)
            self._refuse_to_loosen(current, planned)
        # The record comes first. Otherwise a hook or the service could undo the changes.
        records.save(self.paths, self.domain.name, self.combined)
        try:
            steps = self._change(self.before, self.after, keys)
            result = self._inspect(self.after)
            found = result.findings(Ledger(self.paths))
            if unmet := _describe_unmet(found, keys, expected_before + findings_before):
                raise RolledBack(f"{unmet}; rolled back") from Error(unmet)
        except BaseException as error:
            self._undo(error)
            raise
        changed = {
            finding.key for finding in planned.expectations() if finding not in expected_before
        }
        shown = [finding for finding in found if finding.key in keys | changed]
        return Result(steps, shown, result.warnings())

    def _inspect(self, policy: Policy | None) -> Inspection:
        return self.domain.inspect(policy, self.policies.host, self.paths)

    def _own_keys(self, inspection: Inspection) -> frozenset[str]:
        """Return the keys that the new overrides set, with the domain's devices filled in."""
        disks, nics = inspection.devices()
        if missing := override_arguments.unmatched(self.new, disks, nics):
            has = ", ".join([*disks, *(names[0] for names in nics)]) or "no device"
            raise Refused(f"no device matches {', '.join(missing)}", f"it has {has}")
        alone = self.policies.overlay(None, self.new)
        return frozenset(alone.overridden(disks, nics) if alone else ())

    def _refuse_to_drop_manual_limit(
        self, findings_before: list[Finding], keys: frozenset[str]
    ) -> None:
        """A partial limit builds on the policy's, so it would drop one that was set by hand."""
        for finding in findings_before:
            if (
                finding.state == DRIFTED
                and finding.key in keys
                and finding.key.endswith(LIMIT_KEYS)
            ):
                raise Refused(
                    f"{finding.key} has been changed by hand: {finding.reason}", WHOLE_LIMIT_HINT
                )

    def _refuse_to_loosen(self, current: Inspection, planned: Inspection) -> None:
        """An override must not raise or drop a limit in the kernel that no policy has set."""
        ledger = Ledger(self.paths)
        planned_anyway = [
            (change.knob.key, change.after) for change in current.plan_changes(ledger).on_host
        ]
        for knob, before, after, _ in planned.plan_changes(ledger).on_host:
            is_foreign = isinstance(knob, io_max.IoMax) and not ledger.holds(knob)
            if not is_foreign or (knob.key, after) in planned_anyway:
                continue
            if any(after.get(name, math.inf) > rate for name, rate in (before or {}).items()):
                raise Refused(
                    f"{knob.describe()} has been set by hand: {knob.format(before)}",
                    WHOLE_LIMIT_HINT,
                )

    def _change(
        self, before: Policy | None, after: Policy | None, keys: frozenset[str]
    ) -> list[PlanStep]:
        """Apply only what differs between the two policies, and `keys`: there may be a pause."""
        host = self.policies.host
        return apply_policy(self.domain, after, host, self.paths, Partial(before, keys)).steps

    def _undo(self, error: BaseException) -> None:
        """This is needed after a rollback too: on Xen the service may have applied the record."""
        name = self.domain.name
        records.save(self.paths, name, self.recorded)
        try:
            self._change(self.after, self.before, frozenset())
        except (Error, OSError) as second:
            if isinstance(error, Refused | NeedsAdministrator):
                return
            # Stored as ended, the overrides are removed by the service, even during a pause.
            with suppress(OSError):
                records.save(self.paths, name, self.recorded + records.end_now(self.new))
            first = (isinstance(error, RolledBack) and error.__cause__) or error
            raise NeedsAdministrator(
                f"{cause(first)}; and taking the override back failed: {cause(second)}",
                "remove the cause, then run: vm-iopolicy apply",
            ) from error


def _passes_check(inspection: Inspection) -> bool:
    try:
        inspection.check()
    except Refused:
        return False
    return True


def _describe_unmet(
    findings: list[Finding], keys: frozenset[str], expected_before: list[Finding]
) -> str:
    """Describe the override's settings that do not hold, and others that stop holding with it."""
    unenforceable_before = {
        finding.key for finding in expected_before if finding.state == UNENFORCEABLE
    } - keys
    return "; ".join(
        finding.describe()
        for finding in findings
        if (finding.state == UNENFORCEABLE and finding.key not in unenforceable_before)
        or (finding.state == DRIFTED and finding.key in keys)
    )


def _hint(keys: frozenset[str]) -> str | None:
    if keys & {"io.limit", "io.weight"}:
        return "a limit for each disk needs less of the host, as in 'disks.*.limit.iops=200'"
    return None
