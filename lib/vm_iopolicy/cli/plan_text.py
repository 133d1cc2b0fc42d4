"""Formats the report of `plan` for people."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vm_iopolicy.cli import pause_and_override_text
from vm_iopolicy.cli.output import columns
from vm_iopolicy.engine.change_text import PlanStep, without_repeats
from vm_iopolicy.util import wording

SECTIONS = (
    ("host-wide effects", "host_effects"),
    ("matches nothing", "unmatched"),
    ("warnings", "warnings"),
)
# A longer list of guests is summarised, unless --all is given.
MOST_LISTED = 10
INDENT = "  "


def lines(report: dict[str, Any], has_names: bool, show_all: bool) -> Iterator[str]:
    """`has_names` says that the report's domains were named, so that each gets its own lines."""
    yield from pause_and_override_text.lines(report)
    domains = report["domains"]
    unchanged = [domain for domain in domains if not domain["changes"]]
    folds_domains = len(unchanged) > MOST_LISTED and not (has_names or show_all)
    # Domains that have the same changes and warnings share one entry.
    alike = defaultdict(list)
    changed = [domain for domain in domains if domain["changes"]]
    folds_changes = len(changed) > MOST_LISTED and not (has_names or show_all)
    if folds_domains or folds_changes:
        yield f"{len(changed)} of {wording.count(len(domains), 'domain')} would change"
    for domain in changed + unchanged:
        rows = _domain_rows(domain) or [("nothing to change", "")]
        if folds_changes if domain["changes"] else folds_domains:
            alike[tuple(rows)].append(domain["name"])
        else:
            yield domain["name"] + ("" if domain["running"] else " (shut off)")
            yield from columns(rows, INDENT)
    for common_rows, names in alike.items():
        yield wording.abbreviate(names)
        yield from columns(common_rows, INDENT)

    named = [domain["name"] for domain in domains] if has_names else []
    folds_shares = False
    shared = [(each["disk"], each) for each in report["shares"]]
    shared += [(f"datastore {each['datastore']}", each) for each in report["datastore_shares"]]
    for title, place in shared:
        if place["obstacle"]:
            yield f"weights have no effect on {title}"
            yield INDENT + place["obstacle"]
            continue
        yield f"shares of {title}, when all are busy"
        if show_all or len(place["guests"]) <= MOST_LISTED:
            yield from columns((_share_row([guest]) for guest in place["guests"]), INDENT)
        else:
            folds_shares = True
            yield from columns(_summarised_shares(place["guests"], named), INDENT)

    for title, key in SECTIONS:
        if report[key]:
            yield title
            yield from (INDENT + line for line in report[key])
    if not (domains or report["host_effects"]):
        yield "nothing to change"
    if folds_domains or folds_changes or folds_shares:
        yield "to list every guest, add --all"


def _domain_rows(domain: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [
        (step.when.replace("-", " "), f"{step.what}: {step.before} -> {step.after}")
        for step in without_repeats([PlanStep(**change) for change in domain["changes"]])
    ]
    rows += [("warning", warning) for warning in domain["warnings"]]
    return rows + ([("refused", domain["error"])] if domain["error"] else [])


def _summarised_shares(guests: list[dict[str, Any]], named: list[str]) -> list[tuple[str, ...]]:
    """Return the named guests and the largest shares. Guests with equal shares have one row."""
    rows = [_share_row([guest]) for guest in guests if guest["domain"] in named]
    alike = defaultdict(list)
    for guest in sorted(guests, key=lambda guest: -guest["percent"]):
        if guest["domain"] not in named:
            alike[guest["percent"], guest["weight"], guest["group"], guest["running"]].append(guest)
    sets = list(alike.values())
    rows += map(_share_row, sets[:MOST_LISTED])
    if rest := [guest["percent"] for members in sets[MOST_LISTED:] for guest in members]:
        rows.append((wording.count(len(rest), "other guest"), f"{sum(rest):.1f}% in all", "", ""))
    return rows


def _share_row(guests: list[dict[str, Any]]) -> tuple[str, ...]:
    """Return the row for guests that all have the same share, weight and group."""
    first = guests[0]
    return (
        wording.abbreviate(guest["domain"] for guest in guests),
        f"{first['percent']:.1f}%" + (" each" if len(guests) > 1 else ""),
        f"weight {first['weight']}" + (f" in {first['group']}" if first["group"] else ""),
        "" if first["running"] else "once started",
    )
