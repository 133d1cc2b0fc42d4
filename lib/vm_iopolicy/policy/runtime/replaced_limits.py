"""Finds limits that probably drop an inherited rate by mistake.

A limit replaces the whole inherited one. So a customer's limit on bandwidth takes away the limit on
requests that came from the customer's tier.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vm_iopolicy.policy.overrides.partial_limits import is_rate, total_of
from vm_iopolicy.policy.runtime import layering

if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.entry import Entry
    from vm_iopolicy.policy.runtime.problems import Problem


def warnings(scopes: dict[layering.Scope, dict[str, Entry]]) -> Iterator[Problem]:
    for scope, entries in scopes.items():
        for key, entry in entries.items():
            lower = entry.replaced
            if not (key.endswith("limit") and entry.value and lower and lower.value):
                continue
            if entry.is_override or lower.file is entry.file:
                continue
            for kind in sorted(_kinds(lower.value) - _kinds(entry.value)):
                if (entry.position, kind) not in entry.file["null_rates"]:
                    cause = (
                        f"{layering.dotted(scope, key)} replaces the whole limit at {lower.origin} "
                        f"and any burst, so {kind} is no longer limited"
                    )
                    yield entry.problem(cause, f"repeat that rate here, or write {kind}: null")


def _kinds(limit: dict[str, Any]) -> set[str]:
    return {total_of(key) for key in (*limit, *limit.get("per_gib", ())) if is_rate(key)}
