"""A document against the model, with each complaint put in the administrator's words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from vm_iopolicy.policy.compile.document import Document, Route
from vm_iopolicy.policy.runtime import patterns
from vm_iopolicy.policy.runtime.problems import Invalid, Problem
from vm_iopolicy.policy.schema import forms, model, pydantic_compat
from vm_iopolicy.policy.schema.pydantic_compat import Complaint, Section

MAX_PROBLEMS = 10
MAX_DEVICES = 256
MAX_SUGGESTIONS = 4

_BAD_SELECTOR = "bad selector"


def validate(document: Document, root: type[Section]) -> dict[str, Any]:
    """The document's keys, in base units. Raises Invalid."""
    if not isinstance(document.data, dict):
        complaints = [Complaint((), pydantic_compat.NOT_A_MAPPING, "")]
    elif not (complaints := list(_selector_complaints(document, root))):
        try:
            return pydantic_compat.validate(root, document.data)
        except pydantic_compat.Rejected as error:
            complaints = error.complaints
    complaints.sort(key=lambda each: document.keys.get(each.route, (0, 0)))
    raise Invalid(*(_problem(document, root, each) for each in complaints[:MAX_PROBLEMS]))


def _selector_complaints(document: Document, root: type[Section]) -> Iterator[Complaint]:
    data = document.data
    for name, key in model.keys(root).items():
        if not key.doc.selector or not isinstance(data.get(name), dict):
            continue
        globs = [each for each in data[name] if patterns.is_glob(each[:100])]
        if len(data[name]) > MAX_DEVICES or len(globs) > forms.MAX_GLOBS:
            cause = f"more than {MAX_DEVICES} entries or {forms.MAX_GLOBS} globs"
            yield Complaint((name,), _BAD_SELECTOR, str(forms.bad(cause, "use wider globs")))
        for selector in data[name]:
            try:
                key.doc.selector[0].parse(selector)
                if selector in model.keys(key.holds):  # type: ignore[arg-type]
                    hint = 'put it beneath a device\'s name, or beneath "*" for all of them'
                    if document.from_command_line:
                        hint = f"name a device before it, or write {name}.*.{selector} for all"
                    cause = f"expected {key.doc.selector[0].noun}, not the setting {selector!r}"
                    raise forms.bad(cause, hint)
            except ValueError as error:
                yield Complaint((name, selector), _BAD_SELECTOR, str(error))


def _problem(document: Document, root: type[Section], complaint: Complaint) -> Problem:
    route = complaint.route
    name = ".".join(map(str, route))
    if complaint.kind == pydantic_compat.UNKNOWN_KEY:
        return _unknown_key(document, root, route)
    if complaint.kind == pydantic_compat.MISSING:
        hint = "a model needs all six figures that vm-iopolicy calibrate prints"
        return document.problem(document.keys[route[:-1]], f"{name} is missing", hint)
    if complaint.kind == pydantic_compat.NOT_A_MAPPING:
        value = document.data
        for step in route:
            value = value[step]
        cause = f"{name or 'the file'} must hold keys and values, not {forms.show(value)}"
        hint = "write key: value on each line, with a space after the colon and no dash before"
        if document.from_command_line:
            hint = f"name one of its keys, as in {name}.KEY=VALUE"
        if route[-1:] == ("limit",) and _is_word_for_none(value):
            hint = "write {} to enforce no limit, or null to leave the guest's own"
        elif route and _is_word_for_none(value):
            hint = "write null to remove what is inherited"
        elif route[-1:] == ("limit",) and not isinstance(value, list):
            hint = "say what is limited, as in {iops: 5000} or {bandwidth: 200MB/s}"
        return document.problem(document.values[route], cause, hint)
    cause, _, hint = complaint.message.partition("\n")
    places = document.keys if complaint.kind == _BAD_SELECTOR else document.values
    subject = route[0] if complaint.kind == _BAD_SELECTOR else name
    return document.problem(places[route], f"{subject}: {cause}", hint or None)


def _is_word_for_none(value: object) -> bool:
    return str(value).lower() in (*forms.UNLIMITED, "0")


def _unknown_key(document: Document, root: type[Section], route: Route) -> Problem:
    section: Any = root
    steps = iter(route[:-1])
    for step in steps:
        key = model.keys(section)[str(step)]
        section = key.holds
        if key.doc.selector:
            next(steps)
    word, valid = str(route[-1]), model.keys(section)
    suggestions = forms.either(_keys_ending_in(word, root, str(route[0])) or [""])
    if suggestions and document.from_command_line:
        hint = f"did you mean {suggestions}?"
    elif suggestions:
        hint = f"it belongs at {suggestions}; check the indentation"
    elif word == "match" and section is root:
        hint = "only a file in domains.d has a match"
    elif word[:1].isdigit() or word[:1] == "^":
        hint = "within { }, a comma ends a value: write 5000 for 5,000, and [2, 3] for 2,3"
    elif word.partition(":")[0] in valid:
        hint = "put a space after the colon"
    elif word.partition(".")[0] in valid:
        outer, _, inner = word[:60].partition(".")
        hint = f"each dot stands for a level: write {outer}: {{{inner.partition('.')[0]}: ...}}"
    else:
        hint = forms.suggest(word, valid) or f"the keys here are {', '.join(valid)}"
    return document.problem(document.keys[route], f"unknown key {forms.show(word)}", hint)


def _keys_ending_in(word: str, root: type[Section], top_key: str) -> list[str]:
    """Return the full keys that the administrator may have meant, the most likely first.

    Keys under the `top_key` that was written come first. A rate such as iops is most often meant
    as a limit.
    """

    def order(key: str) -> tuple[bool, bool, int]:
        parts = key.split(".")
        return parts[0] != top_key, parts[-2:-1] != ["limit"], len(parts)

    keys = (key for key, _ in model.routes(root) if key.rpartition(".")[2] == word)
    return sorted(keys, key=order)[:MAX_SUGGESTIONS]
