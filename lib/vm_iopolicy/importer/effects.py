"""What a file would do to a domain, by the code that plans. Changes nothing."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from vm_iopolicy.engine.findings import DRIFTED, NOT_APPLICABLE, PENDING, UNENFORCEABLE
from vm_iopolicy.engine.ledger import Ledger
from vm_iopolicy.policy.compile.assembly import Assembly
from vm_iopolicy.policy.compile.translation import translate
from vm_iopolicy.policy.runtime import layout
from vm_iopolicy.policy.runtime.problems import Invalid
from vm_iopolicy.util.errors import Busy, Gone, Refused
from vm_iopolicy.util.paths import Paths

if TYPE_CHECKING:
    from vm_iopolicy.hypervisors.base import Domain, Inspection
    from vm_iopolicy.importer.current_settings import Reading
    from vm_iopolicy.policy.store import PolicySet

# What it is about, and the words for it.
Effect = tuple[str, str]


def at_rest(inspection: Inspection) -> Inspection:
    """Of a busy domain, a survey has only what was asked for, and not what is held."""
    if inspection.busy:
        hint = "run it as root" if os.geteuid() else "import it when that is over"
        raise Busy(f"the domain {inspection.busy}", hint)
    return inspection


class Trial:
    """Only what the file adds counts: the domain may be under a glob that is not yet applied."""

    def __init__(
        self,
        domain: Domain,
        before: Inspection,
        reading: Reading,
        policies: PolicySet,
        paths: Paths,
    ) -> None:
        self._domain = domain
        self._reading = reading
        self._policies = policies
        self._paths = paths
        self._planned, further = self._effects(before)
        self._before = {*self._planned, *further}

    def objection(self, path: str, text: str) -> str | None:
        """Why the file would not leave the domain just as it is. Rules are not asked."""
        domain = self._domain
        try:
            policies = self.beside_others(path, text, with_rules=False)
            policy = policies.resolve(domain.name, domain.uuid)
            inspection = at_rest(domain.inspect(policy, self._policies.host, self._paths))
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
        """Raises Invalid."""
        policies = self._policies
        kinds = (layout.PROFILES, layout.GROUPS, *[layout.RULES] * with_rules)
        others = [each for each in policies.compiled["files"] if layout.kind(each) in kinds]
        others += policies.matching(self._domain.name, self._domain.uuid)
        files = {each: policies.file(each) for each in others}
        return Assembly(files | {path: translate(path, text)})

    def _effects(self, inspection: Inspection) -> list[list[Effect]]:
        """The plainest first: the second list mostly says the same again."""
        ledger = Ledger(self._paths)
        steps, _, warnings = inspection.plan_changes(ledger)
        findings = inspection.findings(ledger)
        # Even with no step: a controller that is on for another guest would stay on for this one.
        shared = {
            knob.describe(): knob.address[0]
            for knob, _ in inspection.host_targets()
            if knob.host_wide
        }
        plain = []
        if disks := " and ".join(dict.fromkeys(shared.values())):
            plain.append(("", f"it would put all users of {disks} under an I/O controller"))
        plain += [
            (step.when, f"it would change {step.what} from {step.before} to {step.after}")
            for step in steps
            if step.what not in shared
        ]
        plain += [
            (each.key, f"it would be {each.state}: {each.reason}")
            for each in findings
            if each.state in (UNENFORCEABLE, NOT_APPLICABLE)
        ]
        unmet = (DRIFTED, PENDING) if inspection.running else (DRIFTED,)
        further = [(each.key, each.reason) for each in findings if each.state in unmet]
        further += [("", words) for words in [*warnings, *self._reading.unplanned(inspection)]]
        return [plain, further]
