"""Gives a domain an override: all of it, applied and read back, or none of it."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from vm_iopolicy.actions.override_base import policy_beneath_overrides
from vm_iopolicy.actions.reconcile import apply_policy
from vm_iopolicy.engine.change_text import Step
from vm_iopolicy.engine.findings import DRIFTED, UNENFORCEABLE, Finding
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.transaction import cause
from vm_iopolicy.host import log
from vm_iopolicy.host.cgroup import hierarchy
from vm_iopolicy.hypervisors.base import Partial
from vm_iopolicy.policy.compile import override_parser
from vm_iopolicy.policy.overrides import records
from vm_iopolicy.state import domain_state, pause
from vm_iopolicy.util import times
from vm_iopolicy.util.errors import Busy, Error, NeedsAdministrator, Refused, RolledBack
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain, Inspection
    from vm_iopolicy.policy.overrides.records import Override
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.store import PolicySet

CAPPED = (".limit", ".egress", ".ingress")
WHOLE = "give a whole limit, as in 'disks.vda.limit={iops: 200}', or name the interface"


class Result(NamedTuple):
    steps: list[Step]
    findings: list[Finding]  # Of the override's keys, and of others that it has a bearing on.
    warnings: list[str]


def give(domain: Domain, new: list[Override], policies: PolicySet, paths: Paths) -> Result:
    with domain_state.lock(paths, domain.key), domain.access():
        result = _Attempt(domain, new, policies, paths).run()
    given = " ".join(map(str, new))
    log.emit("overridden", f"{given} until {times.moment(new[0].until)}", domain=domain.name)
    return result


class _Attempt:
    def __init__(
        self, domain: Domain, new: list[Override], policies: PolicySet, paths: Paths
    ) -> None:
        self.domain = domain
        self.new = new
        self.policies = policies
        self.paths = paths
        self.base = policy_beneath_overrides(domain, policies, paths)
        self.recorded = records.of(paths, domain.name)
        self.all = records.add(records.in_force(self.recorded), new)
        self.before = policies.overlay(self.base, self.recorded)
        self.after = override_parser.admit(policies, self.base, self.all, new)

    def run(self) -> Result:
        was, planned = self._survey(self.before), self._survey(self.after)
        keys = self._own_keys(planned)
        known, stood = was.expectations(), was.findings(Ledger(self.paths))
        if _passes(was):
            planned.check()
        if planned.busy:
            raise Busy(f"the domain {planned.busy}", "try again when that is over")
        if short := _shortfalls(planned.expectations(), keys, known):
            raise Refused(short, _hint(keys))
        if any(map(override_parser.is_cap, self.new)):
            if pause.current(self.paths):
                self._refuse_to_undo_by_hand(stood, keys)
            self._refuse_to_loosen(was, planned)
        # The record comes first, or a hook or the adopter would take the changes back.
        records.save(self.paths, self.domain.name, self.all)
        try:
            steps = self._change(self.before, self.after, keys)
            result = self._survey(self.after)
            found = result.findings(Ledger(self.paths))
            if short := _shortfalls(found, keys, known + stood):
                raise RolledBack(f"{short}; rolled back") from Error(short)
        except BaseException as error:
            self._take_back(error)
            raise
        changed = {each.key for each in planned.expectations() if each not in known}
        shown = [each for each in found if each.key in keys | changed]
        return Result(steps, shown, result.warnings())

    def _survey(self, policy: Policy | None) -> Inspection:
        return self.domain.inspect(policy, self.policies.host, self.paths)

    def _own_keys(self, inspection: Inspection) -> frozenset[str]:
        disks, nics = inspection.devices()
        if missing := override_parser.unmatched(self.new, disks, nics):
            has = ", ".join([*disks, *(names[0] for names in nics)]) or "no device"
            raise Refused(f"no device matches {', '.join(missing)}", f"it has {has}")
        alone = self.policies.overlay(None, self.new)
        return frozenset(alone.overridden(disks, nics) if alone else ())

    def _refuse_to_undo_by_hand(self, stood: list[Finding], keys: frozenset[str]) -> None:
        """A cap builds on the policy's limit, and would drop what has been put in its place."""
        for each in stood:
            if each.state == DRIFTED and each.key in keys and each.key.endswith(CAPPED):
                raise Refused(f"{each.key} has been changed by hand: {each.reason}", WHOLE)

    def _refuse_to_loosen(self, was: Inspection, planned: Inspection) -> None:
        """Nor does it know of a limit in the kernel that no policy has set."""
        book = Ledger(self.paths)
        anyway = [(each.knob.key, each.after) for each in was.plan_changes(book).on_host]
        for knob, before, after, _ in planned.plan_changes(book).on_host:
            is_foreign = isinstance(knob, hierarchy.IoMax) and not book.holds(knob)
            if not is_foreign or (knob.key, after) in anyway:
                continue
            if any(after.get(name, math.inf) > rate for name, rate in (before or {}).items()):
                raise Refused(
                    f"{knob.describe()} has been set by hand: {knob.format(before)}", WHOLE
                )

    def _change(
        self, before: Policy | None, after: Policy | None, keys: frozenset[str]
    ) -> list[Step]:
        """Apply only what differs between the two policies, and `keys`: there may be a pause."""
        host = self.policies.host
        return apply_policy(self.domain, after, host, self.paths, Partial(before, keys)).steps

    def _take_back(self, error: BaseException) -> None:
        """After a rollback too: on Xen the adopter may have acted on the record meanwhile."""
        name = self.domain.name
        records.save(self.paths, name, self.recorded)
        try:
            self._change(self.after, self.before, frozenset())
        except (Error, OSError) as second:
            if isinstance(error, Refused | NeedsAdministrator):
                return
            # As ended ones, so that the service goes on trying, even during a pause.
            with suppress(OSError):
                records.save(self.paths, name, self.recorded + records.ended(self.new))
            first = (isinstance(error, RolledBack) and error.__cause__) or error
            raise NeedsAdministrator(
                f"{cause(first)}; and taking the override back failed: {cause(second)}",
                "remove the cause, then run: vm-iopolicy apply",
            ) from error


def _passes(inspection: Inspection) -> bool:
    try:
        inspection.check()
    except Refused:
        return False
    return True


def _shortfalls(findings: list[Finding], keys: frozenset[str], known: list[Finding]) -> str:
    """Of the override's own keys, and of any setting that would stop holding because of it."""
    excused = {each.key for each in known if each.state == UNENFORCEABLE} - keys
    return "; ".join(
        each.describe()
        for each in findings
        if (each.state == UNENFORCEABLE and each.key not in excused)
        or (each.state == DRIFTED and each.key in keys)
    )


def _hint(keys: frozenset[str]) -> str | None:
    if keys & {"io.limit", "io.weight"}:
        return "a limit for each disk needs less of the host, as in 'disks.*.limit.iops=200'"
    return None
