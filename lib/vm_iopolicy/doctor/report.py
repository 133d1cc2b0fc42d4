"""The checks' results, as `doctor --json` prints them."""

from __future__ import annotations

from typing import Any

from vm_iopolicy.doctor.checks import CHECKS, hugepages_1g
from vm_iopolicy.doctor.checks.base import NOTE, SEVERITIES, Check, Gap, Hit, NotApplicable, unseen
from vm_iopolicy.doctor.facts import Facts, Unknown
from vm_iopolicy.util.errors import Refused

PASSED, FOUND, NOT_CHECKED, NOT_APPLICABLE = "passed", "found", "not-checked", "not-applicable"


def build(facts: Facts, names: list[str]) -> dict[str, Any]:
    """With names, other guests are left out of the findings, but still count towards the host's."""
    chosen = _chosen(facts, names)
    findings, checks = [], []
    for check in CHECKS:
        try:
            results = [each for each in _results(check, facts) if each.domain in (None, *chosen)]
        except NotApplicable as why:
            checks.append(_outcome(check, NOT_APPLICABLE, [Unknown(str(why))]))
            continue
        hits = [each for each in results if isinstance(each, Hit)]
        gaps = [each.unknown for each in results if isinstance(each, Gap)]
        checks.append(_outcome(check, NOT_CHECKED if gaps else FOUND if hits else PASSED, gaps))
        findings += _grouped(check, hits)
    return {
        "domains": chosen,
        "findings": sorted(findings, key=lambda each: SEVERITIES.index(each["severity"])),
        "checks": checks,
        "kernel_arguments": hugepages_1g.arguments(facts),
    }


def _chosen(facts: Facts, names: list[str]) -> list[str]:
    guests = facts.guests
    chosen = []
    for name in names:
        found = [guest.name for guest in guests if guest.name == name]
        found = found or [guest.name for guest in guests if guest.uuid == name.lower()]
        # It may be one that could not be read, which the checks then say.
        if not found and not any(unseen(facts)):
            where = " or ".join(facts.hypervisors)
            raise Refused(f"{where} has no domain {name!r}", "vm-iopolicy status lists them")
        chosen += found
    return list(dict.fromkeys(chosen if names else (guest.name for guest in guests)))


def _results(check: Check, facts: Facts) -> list[Hit | Gap]:
    results: list[Hit | Gap] = []
    try:
        for each in check.run(facts):
            results.append(each)
    except Unknown as unknown:
        results.append(Gap(unknown))
    return results


def _outcome(check: Check, result: str, why: list[Unknown]) -> dict[str, Any]:
    reasons = dict.fromkeys((each.reason, each.hint) for each in why)
    return {
        "id": check.id,
        "result": result,
        "reasons": [{"reason": reason, "hint": hint} for reason, hint in reasons],
    }


def _grouped(check: Check, hits: list[Hit]) -> list[dict[str, Any]]:
    groups: dict[tuple[str, str], list[Hit]] = {}
    for hit in dict.fromkeys(hits):
        groups.setdefault((NOTE if hit.is_note else check.severity, hit.remedy), []).append(hit)
    return [
        {
            "id": check.id,
            "severity": severity,
            "summary": check.summary,
            "cases": [{"domain": hit.domain, "detail": hit.detail} for hit in members],
            "remedy": remedy,
        }
        for (severity, remedy), members in groups.items()
    ]
