"""Runs the checks, and arranges their results as `doctor --json` prints them."""

from __future__ import annotations

from typing import Any

from vm_iopolicy.doctor.checks import CHECKS, hugepages_1g
from vm_iopolicy.doctor.checks.base import (
    NOTE,
    SEVERITIES,
    Case,
    Check,
    NothingToCheck,
    Unchecked,
    unknown_guests,
)
from vm_iopolicy.doctor.facts import Facts, Unknown
from vm_iopolicy.util.errors import Refused

PASSED, FOUND, NOT_CHECKED, NOT_APPLICABLE = "passed", "found", "not-checked", "not-applicable"


def build(facts: Facts, names: list[str]) -> dict[str, Any]:
    """Run every check. With `names`, report only on those guests and on the host as a whole."""
    chosen = _select_guests(facts, names)
    findings, checks = [], []
    for check in CHECKS:
        try:
            results = [each for each in _run(check, facts) if each.domain in (None, *chosen)]
        except NothingToCheck as why:
            checks.append(_outcome(check, NOT_APPLICABLE, [Unknown(str(why))]))
            continue
        cases = [each for each in results if isinstance(each, Case)]
        unknowns = [each.unknown for each in results if isinstance(each, Unchecked)]
        checks.append(
            _outcome(check, NOT_CHECKED if unknowns else FOUND if cases else PASSED, unknowns)
        )
        findings += _findings_by_remedy(check, cases)
    return {
        "domains": chosen,
        "findings": sorted(findings, key=lambda each: SEVERITIES.index(each["severity"])),
        "checks": checks,
        "kernel_arguments": hugepages_1g.arguments(facts),
    }


def _select_guests(facts: Facts, names: list[str]) -> list[str]:
    guests = facts.guests
    chosen = []
    for name in names:
        found = [guest.name for guest in guests if guest.name == name]
        found = found or [guest.name for guest in guests if guest.uuid == name.lower()]
        # The name may belong to a guest that could not be read. The checks then report that.
        if not found and not any(unknown_guests(facts)):
            where = " or ".join(facts.hypervisors)
            raise Refused(f"{where} has no domain {name!r}", "vm-iopolicy status --all lists them")
        chosen += found
    return list(dict.fromkeys(chosen if names else (guest.name for guest in guests)))


def _run(check: Check, facts: Facts) -> list[Case | Unchecked]:
    results: list[Case | Unchecked] = []
    try:
        for each in check.run(facts):
            results.append(each)
    except Unknown as unknown:
        results.append(Unchecked(unknown))
    return results


def _outcome(check: Check, result: str, why: list[Unknown]) -> dict[str, Any]:
    reasons = dict.fromkeys((each.reason, each.hint) for each in why)
    return {
        "id": check.id,
        "result": result,
        "reasons": [{"reason": reason, "hint": hint} for reason, hint in reasons],
    }


def _findings_by_remedy(check: Check, cases: list[Case]) -> list[dict[str, Any]]:
    groups: dict[tuple[str, str], list[Case]] = {}
    for case in dict.fromkeys(cases):
        groups.setdefault((NOTE if case.is_note else check.severity, case.remedy), []).append(case)
    return [
        {
            "id": check.id,
            "severity": severity,
            "summary": check.summary,
            "cases": [{"domain": case.domain, "detail": case.detail} for case in members],
            "remedy": remedy,
        }
        for (severity, remedy), members in groups.items()
    ]
