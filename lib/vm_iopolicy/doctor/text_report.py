"""Formats doctor's report for people. Each finding is printed once, with all of its guests."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from vm_iopolicy.doctor.checks.base import SEVERITIES
from vm_iopolicy.doctor.report import NOT_APPLICABLE, NOT_CHECKED, PASSED
from vm_iopolicy.util.wording import count

INDENT = "    "
# Text in backticks is meant to be copied, so it counts as one word and is never wrapped.
WORD = re.compile(r"(?:`[^`]*`|\S)+")


def lines(report: dict[str, Any], width: int) -> Iterator[str]:
    for finding in report["findings"]:
        yield from _wrap(f"{finding['severity']}: {finding['id']}: {finding['summary']}", "", width)
        names_by_detail: dict[str, list[str]] = {}
        for case in finding["cases"]:
            names_by_detail.setdefault(case["detail"], []).extend(filter(None, [case["domain"]]))
        for detail, names in names_by_detail.items():
            yield from _wrap(f"{', '.join(names)}: {detail}" if names else detail, INDENT, width)
        yield from _wrap(f"remedy: {finding['remedy']}", INDENT, width)
        yield ""
    for result in (NOT_CHECKED, NOT_APPLICABLE):
        yield from _checks_not_run(report, result, width)
    if report["kernel_arguments"]:
        yield f"kernel command line for 1 GiB pages: {report['kernel_arguments']}"
    yield from _wrap(_totals(report), "", width)


def _checks_not_run(report: dict[str, Any], result: str, width: int) -> Iterator[str]:
    by_reason: dict[tuple[str, str | None], list[str]] = {}
    for check in report["checks"]:
        for each in check["reasons"] if check["result"] == result else ():
            by_reason.setdefault((each["reason"], each["hint"]), []).append(check["id"])
    title = result.replace("-", " ")
    if result == NOT_APPLICABLE:
        for (reason, _), ids in by_reason.items():
            yield from _wrap(f"{title}: {', '.join(ids)}: {reason}", "", width)
        return
    by_checks: dict[str, list[tuple[str, str | None]]] = {}
    for why, ids in by_reason.items():
        by_checks.setdefault(", ".join(ids), []).append(why)
    for listed, reasons in by_checks.items():
        yield from _wrap(f"{title}: {listed}", "", width)
        hints = dict.fromkeys(f"hint: {hint}" for _, hint in reasons if hint)
        for text in [*(reason for reason, _ in reasons), *hints]:
            yield from _wrap(text, INDENT, width)
        yield ""


def _totals(report: dict[str, Any]) -> str:
    results = Counter(check["result"] for check in report["checks"])
    severities = Counter(finding["severity"] for finding in report["findings"])
    found = ", ".join(
        _count_findings(severities[each], each) for each in SEVERITIES if severities[each]
    )
    parts = [found or "no findings", f"{count(results[PASSED], 'check')} passed"]
    if results[NOT_CHECKED]:
        parts.append(f"{results[NOT_CHECKED]} could not be completed")
    return f"{count(len(report['domains']), 'guest')}: {'; '.join(parts)}"


def _count_findings(number: int, severity: str) -> str:
    return (
        f"{count(number, 'piece')} of advice" if severity == "advice" else count(number, severity)
    )


def _wrap(text: str, indent: str, width: int) -> Iterator[str]:
    first, *words = WORD.findall(text.replace("\n", " ")) or [""]
    line = indent + first
    for word in words:
        if len(line) + 1 + len(word) > width:
            yield line
            line = f"{indent} "
        line += f" {word}"
    yield line
