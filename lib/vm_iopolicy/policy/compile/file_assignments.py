"""Translates the text of a policy file into a list of assignments. Rules are in `rules`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from vm_iopolicy.policy.compile import validation
from vm_iopolicy.policy.compile.yaml_document import Document, Route
from vm_iopolicy.policy.overrides.partial_limits import total_of
from vm_iopolicy.policy.runtime import config_files, contradictions, layering, patterns
from vm_iopolicy.policy.runtime.compiled_types import Assignment, File, Position, Rank
from vm_iopolicy.policy.runtime.problems import Invalid, Problem
from vm_iopolicy.policy.schema import model, values
from vm_iopolicy.policy.schema.pydantic_compat import Section


def translate(path: str, text: str) -> File:
    """Validate a file's text and return its assignments. Raises Invalid."""
    if config_files.kind(path) == config_files.GROUPS:
        _check_group_name(path)
    return translate_document(Document(path, text))


def translate_document(document: Document) -> File:
    kind = config_files.kind(document.path)
    data = validation.validate(document, model.MODELS[kind])
    data.pop("version", None)
    matches = _patterns(document, data) if kind == config_files.DOMAINS else []
    profiles, description = data.pop("profile", None) or [], data.pop("description", None) or ""
    if kind == config_files.HOST:
        _check_matches(document, data.get("datastores") or {})
        assignments = [
            ("", "", key, value, document.keys[key,]) for key, value in _without_nulls(data).items()
        ]
    else:
        assignments = list(_assignments(document, model.MODELS[kind], data))
    file: File = {
        "path": document.path,
        "text": document.text,
        "description": description,
        "patterns": matches,
        "profiles": [(name, document.values["profile",]) for name in profiles],
        "assignments": assignments,
        "null_rates": list(_null_rates(document, data, ())),
        "warnings": [_blank_warning(document, route).pack() for route in document.blanks[:10]],
    }
    if kind != config_files.HOST:
        for scope in layering.scopes([file]):
            entries = layering.present(layering.scope_entries([file], scope))
            contradictions.check(entries, complete=False)
    return file


def _check_group_name(path: str) -> None:
    try:
        values.GroupName.parse(config_files.stem(path))
    except ValueError:
        cause = "the file's name cannot be a group's name"
        raise Invalid(Problem.of_file(path, cause, values.GroupName.hint)) from None


def _check_matches(document: Document, datastores: dict[str, Any]) -> None:
    """Refuse two entries with the same path or URI. Only the host can tell other overlaps."""
    owners: dict[str, str] = {}
    for name, entry in datastores.items():
        for source in (entry or {}).get("match") or ():
            if (owner := owners.setdefault(source, name)) != name:
                cause = f"datastores.{name}.match: {source} is already matched by {owner}"
                position = document.values["datastores", name, "match"]
                raise Invalid(document.problem(position, cause, "list it in only one entry"))


def _null_rates(
    document: Document, data: dict[str, Any], route: Route
) -> Iterator[tuple[Position, str]]:
    for key, value in data.items():
        if isinstance(value, dict):
            yield from _null_rates(document, value, (*route, key))
        elif value is None and route[-1:] == ("limit",):
            yield document.keys[route], total_of(key)


def _blank_warning(document: Document, route: Route) -> Problem:
    cause = f"{'.'.join(map(str, route))} has no value, so it removes whatever is inherited"
    return document.problem(document.keys[route], cause, "write null to mean that, or remove it")


def _patterns(document: Document, data: dict[str, Any]) -> list[tuple[str, Rank]]:
    """Remove `match` from `data`, and return its names, globs or tags with their ranks."""

    def literal(name: str, level: int) -> tuple[str, Rank]:
        return name.lower() if patterns.is_uuid(name) else name, (level, 0)

    match = data.pop("match", None)
    if match is None:
        return [literal(config_files.stem(document.path), patterns.SINGLE)]
    if isinstance(match, dict):
        return [(tag, (patterns.TAG, 0)) for tag in match["tag"]]
    level = patterns.LISTED if isinstance(match, list) else patterns.SINGLE
    return [
        (name, patterns.glob_rank(name)) if patterns.is_glob(name) else literal(name, level)
        for name in dict.fromkeys(match if isinstance(match, list) else [match])
    ]


def _assignments(document: Document, root: Any, data: dict[str, Any]) -> Iterator[Assignment]:
    for name, value in data.items():
        key = model.keys(root)[name]
        if key.doc.selector:
            devices = {"": None} if value is None else value
            for selector in sorted(devices, key=_specificity):
                route = (name, selector) if selector else (name,)
                canonical = selector.lower() if _is_like_mac(selector) else selector
                for leaf, setting, position in _section_values(
                    document, route, key.holds, devices[selector]
                ):
                    yield name, canonical, leaf, setting, position
        elif issubclass(key.holds, Section):
            for leaf, setting, position in _section_values(document, (name,), key.holds, value):
                yield "", "", f"{name}.{leaf}", setting, position
        else:
            yield "", "", name, value, document.keys[name,]


def _section_values(
    document: Document, route: Route, section: Any, data: dict[str, Any] | None
) -> Iterator[tuple[str, Any, Position]]:
    if data is None:
        yield from ((key, None, document.keys[route]) for key in model.keys(section))
        return
    # A new limit also removes the inherited burst, which was chosen for the inherited limit.
    if "limit" in data and "burst" not in data and "burst" in model.keys(section):
        yield "burst", None, document.keys[*route, "limit"]
    for key, value in data.items():
        setting = _without_nulls(value)
        if key == "burst" and isinstance(setting, dict):
            setting.setdefault("for", 1)
        yield key, setting, document.keys[*route, key]


def _specificity(selector: str) -> Rank:
    """Rank a device selector. From the lowest: glob, name, a NIC's position, a MAC address."""
    if patterns.is_glob(selector):
        return patterns.glob_rank(selector)
    by_position = selector.startswith("net") and selector[3:].isdigit()
    return patterns.SINGLE, 2 if patterns.is_mac(selector) else int(by_position)


def _is_like_mac(selector: str) -> bool:
    return ":" in selector and not selector.strip("0123456789abcdefABCDEF:*?[]!-")


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in sorted(value.items()) if item is not None}
