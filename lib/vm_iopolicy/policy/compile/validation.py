"""Validates a document against the model, and turns each error into a message with a hint."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from vm_iopolicy.policy.compile.yaml_document import Document, Route
from vm_iopolicy.policy.runtime import patterns
from vm_iopolicy.policy.runtime.problems import Invalid, Problem
from vm_iopolicy.policy.schema import model, pydantic_compat, value_forms
from vm_iopolicy.policy.schema.pydantic_compat import BadValue, FieldError, Section

MAX_PROBLEMS = 10
MAX_DEVICES = 256
MAX_SUGGESTIONS = 4

_BAD_SELECTOR = "bad selector"


def validate(document: Document, root: type[Section]) -> dict[str, Any]:
    """Return the document's data, with values in base units. Raises Invalid."""
    if not isinstance(document.data, dict):
        errors = [FieldError((), pydantic_compat.NOT_A_MAPPING, "")]
    elif not (errors := list(_selector_errors(document, root))):
        try:
            return pydantic_compat.validate(root, document.data)
        except pydantic_compat.ValidationFailed as failure:
            errors = failure.errors
    errors.sort(key=lambda error: document.keys.get(error.route, (0, 0)))
    raise Invalid(*(_problem(document, root, error) for error in errors[:MAX_PROBLEMS]))


def _selector_errors(document: Document, root: type[Section]) -> Iterator[FieldError]:
    data = document.data
    for name, key in model.keys(root).items():
        if not key.doc.selector or not isinstance(data.get(name), dict):
            continue
        globs = [selector for selector in data[name] if patterns.is_glob(selector[:100])]
        if len(data[name]) > MAX_DEVICES or len(globs) > value_forms.MAX_GLOBS:
            cause = f"more than {MAX_DEVICES} entries or {value_forms.MAX_GLOBS} globs"
            yield FieldError((name,), _BAD_SELECTOR, cause, "use wider globs")
        for selector in data[name]:
            try:
                key.doc.selector[0].parse(selector)
                if selector in model.keys(key.holds):  # type: ignore[arg-type]
                    hint = 'put it beneath a device\'s name, or beneath "*" for all of them'
                    if name == "datastores":
                        hint = "put it beneath a name that you choose for the datastore"
                    elif document.from_command_line:
                        hint = f"name a device before it, or write {name}.*.{selector} for all"
                    cause = f"expected {key.doc.selector[0].noun}, not the setting {selector!r}"
                    raise BadValue(cause, hint)
            except BadValue as error:
                yield FieldError((name, selector), _BAD_SELECTOR, error.cause, error.hint)


def _problem(document: Document, root: type[Section], error: FieldError) -> Problem:
    route = error.route
    name = ".".join(map(str, route))
    if error.kind == pydantic_compat.UNKNOWN_KEY:
        return _unknown_key(document, root, route)
    if error.kind == pydantic_compat.MISSING:
        hint = "a model needs all six figures that vm-iopolicy calibrate prints"
        return document.problem(document.keys[route[:-1]], f"{name} is missing", hint)
    if error.kind == pydantic_compat.NOT_A_MAPPING:
        value = document.data
        for step in route:
            value = value[step]
        cause = f"{name or 'the file'} must hold keys and values, not {value_forms.show(value)}"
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
    places = document.keys if error.kind == _BAD_SELECTOR else document.values
    subject = route[0] if error.kind == _BAD_SELECTOR else name
    return document.problem(places[route], f"{subject}: {error.message}", error.hint)


def _is_word_for_none(value: object) -> bool:
    return str(value).lower() in (*value_forms.UNLIMITED, "0")


def _unknown_key(document: Document, root: type[Section], route: Route) -> Problem:
    section: Any = root
    steps = iter(route[:-1])
    for step in steps:
        key = model.keys(section)[str(step)]
        section = key.holds
        if key.doc.selector:
            next(steps)
    word, valid = str(route[-1]), model.keys(section)
    meant = _keys_ending_in(word, root, str(route[0]))
    if meant and document.from_command_line:
        hint = f"did you mean {value_forms.either(meant)}?"
    elif meant:
        hint = f"it belongs at {value_forms.either(meant)}; check the indentation"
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
        hint = value_forms.suggest(word, valid) or f"the keys here are {', '.join(valid)}"
    return document.problem(document.keys[route], f"unknown key {value_forms.show(word)}", hint)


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
