"""Finds out what a draft file would do to a domain, using the code behind `plan`.

Nothing here changes the domain or the host.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from vm_iopolicy.engine.findings import DRIFTED, NOT_APPLICABLE, PENDING, UNENFORCEABLE, ReasonCode
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.engine.qos import qos_targets
from vm_iopolicy.policy.compile.assembly import Assembly
from vm_iopolicy.policy.compile.file_assignments import translate
from vm_iopolicy.policy.runtime import config_files
from vm_iopolicy.policy.runtime.problems import Invalid
from vm_iopolicy.util.errors import Busy, Gone, Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain, Inspection
    from vm_iopolicy.importer.current_settings import CurrentSettings
    from vm_iopolicy.policy.store import PolicySet

# What the effect concerns, and its description.
Effect = tuple[str, str]


def unless_busy(inspection: Inspection) -> Inspection:
    """Raise Busy for a busy domain, because its real values cannot be read back."""
    if inspection.jobs:
        raise Busy(f"the domain has a {inspection.jobs[0].kind} running", "import it afterwards")
    if inspection.busy:
        hint = "run it as root" if os.geteuid() else "import it when that is over"
        raise Busy(f"the domain {inspection.busy}", hint)
    return inspection


class Trial:
    """Tries draft files on one domain.

    Only the effects that a draft adds count, because a file with a glob may already match the
    domain and may not have been applied yet.
    """

    def __init__(
        self,
        domain: Domain,
        before: Inspection,
        current: CurrentSettings,
        policies: PolicySet,
        paths: Paths,
    ) -> None:
        self._domain = domain
        self._current = current
        self._policies = policies
        self._paths = paths
        self._planned, further = self._effects(before)
        self._before = {*self._planned, *further}

    def objection(self, path: str, text: str) -> str | None:
        """Return how the file would change the domain, or None. The rules are not checked."""
        domain = self._domain
        try:
            policies = self.beside_others(path, text, with_rules=False)
            policy = policies.resolve(domain.id)
            inspection = unless_busy(domain.inspect(policy, self._policies.host, self._paths))
            inspection.check()
            ranked = self._effects(inspection)
        except (Busy, Gone):
            raise
        except Invalid as error:
            return error.problems[0].cause
        except Refused as error:
            return error.message
        for effects in ranked:
            if added := [each[1] for each in effects if each not in self._before]:
                return "; ".join(dict.fromkeys(added))
        if set(self._planned).difference(ranked[0]):
            return "it would hold up a change that plan shows now"
        return None

    def beside_others(self, path: str, text: str, with_rules: bool) -> PolicySet:
        """Compile the draft with the other files that concern the domain. May raise Invalid."""
        policies = self._policies
        kinds = (config_files.PROFILES, config_files.GROUPS, *[config_files.RULES] * with_rules)
        others = [each for each in policies.compiled["files"] if config_files.kind(each) in kinds]
        others += policies.matching(self._domain.id)
        files = {each: policies.file(each) for each in others}
        return Assembly(files | {path: translate(path, text)})

    def _effects(self, inspection: Inspection) -> list[list[Effect]]:
        """Return two lists of effects. The first is clearer, and the second mostly repeats it."""
        ledger = Ledger(self._paths)
        steps, _, warnings = inspection.plan_changes(ledger)
        findings = inspection.findings(ledger)
        # A controller counts even if it is already on for another guest, because this file would
        # keep it on.
        shared = {
            knob.describe(): knob.address[0]
            for knob, _ in inspection.host_targets()
            if knob.host_wide
        }
        clearest = []
        if disks := " and ".join(dict.fromkeys(shared.values())):
            clearest.append(("", f"it would put all users of {disks} under an I/O controller"))
        if qos_targets.steered_ids(inspection.host_targets()):
            clearest.append(("", "it would have the service cap the guests that share its storage"))
        clearest += [
            (step.when, f"it would change {step.what} from {step.before} to {step.after}")
            for step in steps
            if step.what not in shared
        ]
        clearest += [
            (each.key, f"it would be {each.state}: {each.reason}")
            for each in findings
            if each.state in (UNENFORCEABLE, NOT_APPLICABLE) and each.code != ReasonCode.NOT_SET
        ]
        unmet = (DRIFTED, PENDING) if inspection.running else (DRIFTED,)
        further = [(each.key, each.reason) for each in findings if each.state in unmet]
        further += [("", words) for words in [*warnings, *self._current.unplanned(inspection)]]
        return [clearest, further]
