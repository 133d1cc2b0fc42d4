"""Parses and checks the KEY=VALUE arguments of `vm-iopolicy override`, as strictly as a file."""

from __future__ import annotations

import json
from typing import Any

from vm_iopolicy.policy.compile import file_assignments, validation
from vm_iopolicy.policy.compile.yaml_document import Document
from vm_iopolicy.policy.overrides import partial_limits, records
from vm_iopolicy.policy.overrides.records import Override
from vm_iopolicy.policy.runtime import config_files, layering, patterns
from vm_iopolicy.policy.runtime.policy_set import PolicySet, describe
from vm_iopolicy.policy.runtime.problems import Invalid
from vm_iopolicy.policy.runtime.resolved import Policy
from vm_iopolicy.policy.schema import model, value_forms, values
from vm_iopolicy.util.errors import Refused

# An override is validated as if it were one of these files.
GROUP_PATH = f"{config_files.GROUPS}/override.json"
PATH = f"{config_files.DOMAINS}/override.json"
FILE_ONLY_KEYS = ("match", "description", "version")
MERGED_KEYS = ("limit", "burst")
EXAMPLE = "write each setting as in io.weight=10 or disks.vda.limit.iops=200"


def parse(words: list[str], until: float, of_group: bool = False) -> list[Override]:
    """Return the overrides in the order of applying them: wider keys first. Raises Refused.

    An override of `profile` has no assignments until `expand_profiles` has been called.
    """
    given: dict[str, Override] = {}
    for word in words:
        override = _parse(word, until, GROUP_PATH if of_group else PATH)
        if given.setdefault(override.key, override) is not override:
            raise Refused(f"{override.key} is given twice", "keep one of them")
    for key in given:
        place, _, leaf = key.rpartition(".")
        if (total := f"{place}.{partial_limits.total_of(leaf)}") != key and total in given:
            hint = "a limit has either a total, or a rate for each direction"
            raise Refused(f"{total} and {key} cannot both be given", hint)
    return sorted(given.values(), key=_precedence)


def expand_profiles(new: list[Override], policies: PolicySet) -> None:
    """Give an override of `profile` the assignments of the profiles that it names."""
    known = policies.compiled["profiles"]
    for override in (each for each in new if each.is_profile):
        names = values.ProfileNames.parse(_value(override.value))
        if missing := [name for name in names if name not in known]:
            hint = (
                value_forms.suggest(missing[0], known) or f"there are: {', '.join(sorted(known))}"
            )
            raise Refused(f"{override}: there is no profile {missing[0]!r}", hint)
        layers = policies.profile_layers(names)
        override.assignments = [item[:4] for file in layers for item in file["assignments"]]


def check_combined(
    policies: PolicySet, base: Policy | None, combined: list[Override], new: list[Override]
) -> Policy:
    """Return `base` with the overrides in `combined`. Raises Refused if one in `new` is invalid."""
    for override in new:
        if policies.lacks_group(override):
            known = ", ".join(sorted(policies.compiled["groups"]))
            raise Refused(
                f"{override}: groups.d has no such group", known and f"there are: {known}"
            )
    policy = policies.overlay(base, combined, overrides_win=False)
    assert policy
    if texts := policies.rules():
        from vm_iopolicy.policy.compile import rules

        # A rule that the files already break is no reason to refuse the override.
        before = rules.every_violation(texts, base.document() if base else {})
        for violation in rules.every_violation(texts, policy.document()):
            if violation not in before:
                raise Refused(describe(violation), violation[3])
    return policy


def unmatched(new: list[Override], disks: list[str], nics: list[list[str]]) -> list[str]:
    """Return the overrides' device names and globs that match none of these disks and NICs."""
    known = {"disks": disks, "network": [name for names in nics for name in names]}
    # A profile is written for many guests, and may rightly name devices that this one lacks.
    given = (override for override in new if not override.is_profile)
    named = {item[:2] for override in given for item in override.assignments if item[1]}
    return sorted(
        f"{section}.{selector}"
        for section, selector in named
        if not layering.selects(selector, known[section])
    )


def is_cap(override: Override) -> bool:
    """Return whether the override is merged into the existing limit, instead of replacing it."""
    return not override.is_profile and any(
        partial_limits.INSIDE in key or (section == "network" and patterns.is_glob(selector))
        for section, selector, key, _ in override.assignments
    )


def _parse(word: str, until: float, path: str) -> Override:
    key, equals, text = (part.strip() for part in word.partition("="))
    route = _route(key)
    if not (equals and all(route) and word.isprintable()):
        raise Refused(f"{word!r} is not KEY=VALUE", EXAMPLE)
    if not text:
        raise Refused(f"{key} has no value", f"{key}=null removes the value that the files set")
    if route[0] in FILE_ONLY_KEYS:
        raise Refused(f"{route[0]} is for files only", EXAMPLE)
    try:
        if key == records.PROFILE and _value(text) is None:
            raise Refused(f"{word} names no profile", "to end that override, use --end")
        return Override(key, text, until, _assignments(route, text, path))
    except Invalid as error:
        raise Refused(f"{word}: {error.problems[0].cause}", error.problems[0].hint) from None


def _route(key: str) -> list[str]:
    """Split a dotted key into its parts."""
    route = key.split(".")
    # A bridge's name may contain a dot.
    if route[0] == "network" and len(route) > 3:
        return [route[0], ".".join(route[1:-1]), route[-1]]
    return route


def _value(text: str) -> Any:
    return Document("override", f"value: {text}", from_command_line=True).data["value"]


def _assignments(route: list[str], text: str, path: str) -> list[tuple[Any, ...]]:
    data = _value(text)
    for step in reversed(route):
        data = {step: data}
    document = Document(path, json.dumps(data, ensure_ascii=False), from_command_line=True)
    depth = 3 if route[0] == "disks" else 2
    if len(route) <= depth or route[depth - 1] not in MERGED_KEYS:
        return [item[:4] for item in file_assignments.translate_document(document)["assignments"]]
    # A part of a limit need not be a valid limit by itself.
    value = validation.validate(document, model.MODELS[config_files.kind(path)])
    for _ in route:
        (value,) = value.values()
    if isinstance(value, dict):
        value = {name: item for name, item in value.items() if item is not None}
    if route[0] == "disks":
        return [("disks", route[1], partial_limits.INSIDE.join(route[2:]), value)]
    return [("", "", f"{route[0]}.{partial_limits.INSIDE.join(route[1:])}", value)]


def _precedence(override: Override) -> tuple[Any, ...]:
    route = _route(override.key)
    device = route[1] if route[0] in ("disks", "network") and len(route) > 1 else "*"
    rank = patterns.glob_rank(device) if patterns.is_glob(device) else (patterns.SINGLE, 0)
    # A limit removes the existing burst, so a burst that is given with it must be applied later.
    return rank, "burst" in route, len(route)
