"""Changes domains one by one for `apply`, `revert`, `resume` and `override`, and reports on it."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from vm_iopolicy.actions import override_expiry
from vm_iopolicy.actions.reconcile import Outcome, reconcile, remove_ended_overrides
from vm_iopolicy.actions.warnings import all_warnings
from vm_iopolicy.cli.output import print_json, printable, warn
from vm_iopolicy.engine import host_wide
from vm_iopolicy.engine.change_text import PlanStep, without_repeats
from vm_iopolicy.engine.findings import PENDING, UNENFORCEABLE, unmet
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.state import domain_files
from vm_iopolicy.util.errors import Busy, Error, Gone, cause
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from collections.abc import Callable

    from vm_iopolicy.hypervisors.base import Domain, Inspection
    from vm_iopolicy.policy.store import PolicySet

    Action = Callable[[Domain], Outcome]

# How long the whole command waits for guests that are starting, stopping or migrating.
BUSY_TIMEOUT = 30.0


class ChangeRunner:
    """Runs one transaction for each domain. A failure in one does not stop the others.

    Text is printed as the work proceeds, and JSON by `finish`.
    """

    def __init__(self, paths: Paths, as_json: bool) -> None:
        self.paths = paths
        self.as_json = as_json
        self.status = 0
        self._has_unmet = False
        self._host: dict[str, Any] = {"changes": [], "warnings": [], "error": None}
        self._reports: dict[str, dict[str, Any]] = {}

    def change(self, domains: list[Domain], policies: PolicySet, reverted: bool | None) -> None:
        """Reconcile the domains. `reverted` sets or clears their reverted mark; None keeps it."""

        def change_one(domain: Domain) -> Outcome:
            # This is done separately, so that it is reported even if the rest fails.
            if removed := remove_ended_overrides(domain, policies, self.paths).steps:
                self._record(domain.name, self._report(domain), removed, [])
            outcome = reconcile(domain, policies, self.paths, reverted)
            domain_files.clear_incident(self.paths, domain.key, even_refusal=False)
            return outcome

        self._run_on_each(domains, policies, change_one)

    def end_overrides(self, domains: list[Domain], policies: PolicySet, keys: list[str]) -> None:
        """End the overrides of these keys, or all overrides if `keys` is empty."""
        for domain in domains:
            override_expiry.end_early(domain, self.paths, keys)
        self._run_on_each(
            domains,
            policies,
            lambda domain: remove_ended_overrides(domain, policies, self.paths),
        )

    def change_host(self, policies: PolicySet, reverted: bool | None) -> None:
        name = host_wide.CLAIMANT.name
        try:
            steps = list(map(PlanStep.of, host_wide.apply(policies, self.paths, reverted)))
            unmet = host_wide.warnings(policies, self.paths)
        except (Error, OSError) as error:
            self._fail(name, self._host, error)
            return
        self._record(name, self._host, steps, unmet)

    def why_unchanged(self, has_host_settings: bool) -> str:
        """Return what `apply` says if it has changed nothing."""
        if self._has_unmet or self._host["warnings"]:
            return "nothing more can be applied now; see the warnings"
        if self._reports or has_host_settings:
            return "the policy is already in force"
        return "nothing to apply: no policy file matches a domain"

    def finish(self, if_unchanged: str = "", **more: Any) -> int:
        """Print the JSON report with `more` added to it, and return the exit status."""
        reports = list(self._reports.values())
        if self.as_json:
            print_json({"domains": reports, "host": self._host, **more})
        elif if_unchanged and not self.status:
            if not any(report["changes"] for report in [*reports, self._host]):
                print(if_unchanged)
        return self.status

    def _run_on_each(self, domains: list[Domain], policies: PolicySet, action: Action) -> None:
        deadline = None
        if len(domains) > 1:
            domains = sorted(domains, key=lambda domain: _order(domain, policies))
        while domains:
            last_try = deadline is not None and time.monotonic() > deadline
            domains = [d for d in domains if not self._attempt(d, policies, action, last_try)]
            if domains:
                deadline = deadline or time.monotonic() + BUSY_TIMEOUT
                time.sleep(0.5)

    def _attempt(self, domain: Domain, policies: PolicySet, action: Action, last_try: bool) -> bool:
        """Run the action. Return False if the domain is busy, and should be tried again."""
        try:
            steps, inspection = action(domain)
        except Gone:
            return True
        except (Error, OSError) as error:
            if isinstance(error, Busy) and not last_try:
                return False
            self._fail(domain.name, self._report(domain), error)
            return True
        if steps or (inspection and inspection.policy):
            warnings = self._warnings_after(domain, inspection, policies) if inspection else []
            self._record(domain.name, self._report(domain), steps, warnings)
        return True

    def _fail(self, name: str, report: dict[str, Any], error: Exception) -> None:
        self.status = max(self.status, error.status if isinstance(error, Error) else 1)
        report["error"] = cause(error)
        warn(f"{name}: {cause(error)}")

    def _record(
        self, name: str, report: dict[str, Any], steps: list[PlanStep], warnings: list[str]
    ) -> None:
        report["changes"] += [step._asdict() for step in steps]
        unseen = [warning for warning in warnings if warning not in report["warnings"]]
        report["warnings"] = warnings
        if not self.as_json:
            for step in without_repeats(steps):
                print(printable(f"{name}: {step.describe()}"), flush=True)
            for warning in unseen:
                warn(f"{name}: warning: {warning}")

    def _report(self, domain: Domain) -> dict[str, Any]:
        empty: dict[str, Any] = {"changes": [], "warnings": [], "error": None}
        return self._reports.setdefault(
            domain.key, {"name": domain.name, "uuid": domain.uuid, **empty}
        )

    def _warnings_after(self, domain: Domain, before: Inspection, policies: PolicySet) -> list[str]:
        """Inspect the domain again, because a change can succeed and leave settings unenforced."""
        if not before.policy:
            return []
        try:
            with domain.access():
                after = domain.inspect(before.policy, policies.host, self.paths)
                findings = after.findings(Ledger(self.paths))
        except (Error, OSError) as error:
            self._has_unmet = True
            return [f"the result could not be checked: {cause(error)}"]
        states = (UNENFORCEABLE, PENDING) if after.running else (UNENFORCEABLE,)
        described = [finding.describe() for finding in unmet(findings) if finding.state in states]
        self._has_unmet |= bool(described)
        return described + all_warnings(after)


def _order(domain: Domain, policies: PolicySet) -> int:
    """Return a sort key: running guests first, then shut-off domains, then stuck guests."""
    with suppress(Error), domain.access():
        if domain.is_running():
            is_stuck = policies.concerns(domain.id) and not domain.answers()
            return 2 if is_stuck else 0
    return 1
