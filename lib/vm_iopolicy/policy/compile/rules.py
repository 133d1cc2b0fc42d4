"""Checks a resolved policy against the rules: the administrator's own JSON Schemas in rules.d."""

from __future__ import annotations

import functools
import itertools
import json
import re
from typing import Any
from urllib.parse import unquote

import jsonschema

from vm_iopolicy.policy.compile.rule_typos import TypoFinder
from vm_iopolicy.policy.compile.yaml_document import MAX_VALUES, Document, Route
from vm_iopolicy.policy.runtime import layering
from vm_iopolicy.policy.runtime.compiled_types import File, Violation
from vm_iopolicy.policy.runtime.problems import Invalid, Problem

MAX_DEPTH = 64
MAX_WARNINGS = 10

_DIALECTS = {
    "draft-04": jsonschema.Draft4Validator,
    "draft-06": jsonschema.Draft6Validator,
    "draft-07": jsonschema.Draft7Validator,
    "2019-09": jsonschema.Draft201909Validator,
    "2020-12": jsonschema.Draft202012Validator,
}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_IDENTIFIERS = ("$id", "id")
_MISSING_KEY_KEYWORDS = ("required", "dependentRequired", "minProperties")


def translate(path: str, text: str) -> File:
    """Check that the text is a usable rule. Raises Invalid."""
    validator, file = _validator(path, text), layering.empty_file(path, text)
    typos = TypoFinder(Document(path, text), validator.VALIDATORS).walk(validator.schema)
    file["warnings"] = [problem.pack() for problem in itertools.islice(typos, MAX_WARNINGS)]
    return file


def first_violation(rules: dict[str, str], document: dict[str, Any]) -> list[Violation]:
    """Return a list with the first violation, or an empty list."""
    return every_violation(rules, document)[:1]


def every_violation(rules: dict[str, str], document: dict[str, Any]) -> list[Violation]:
    """Return the violations. Forbidden values come before missing keys."""
    violations: list[Violation] = []
    for path, text in rules.items():
        validator = _validator(path, text)
        try:
            errors = list(validator.iter_errors(document))
        except Exception as failure:  # Even a valid schema can make jsonschema raise anything.
            violations.append((path, (), f"it cannot be evaluated: {failure!r}", None, True))
            continue
        violations += [_violation(path, validator.schema, error) for error in errors]
    return sorted(violations, key=lambda found: (found[4], found[:3]))


def _violation(path: str, root: Any, error: jsonschema.ValidationError) -> Violation:
    schemas = [schema for schema in (error.schema, root) if isinstance(schema, dict)]
    notes = (schema.get(key) for schema in schemas for key in ("description", "title"))
    keys = tuple(map(str, error.absolute_path))
    missing = all(cause.validator in _MISSING_KEY_KEYWORDS for cause in error.context or [error])
    return path, keys, error.message[:300], next(filter(None, notes), None), missing


@functools.cache
def _validator(path: str, text: str) -> Any:
    # The text is parsed twice. Document limits the size and has positions, but keeps 0.5 as text.
    document = Document(path, text)
    try:
        schema = json.loads(text)
    except json.JSONDecodeError as error:
        cause, hint = f"not JSON: {error.msg}", "a rule is a JSON Schema, in strict JSON"
        raise Invalid(document.problem((error.lineno, error.colno), cause, hint)) from None
    except ValueError as error:
        raise Invalid(Problem.of_file(path, f"not JSON: {error}")) from None
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        hint = 'start from {"properties": {...}}'
        raise Invalid(document.problem((1, 1), "a rule must be a JSON Schema object", hint))
    for key in _IDENTIFIERS:
        schema.pop(key, None)
    dialect = _dialect(document, schema.pop("$schema", "/2020-12/schema"))
    _ReferenceChecker(document, schema).walk(schema, (), 0)
    try:
        dialect.check_schema(schema)
    except jsonschema.SchemaError as error:
        position = document.values.get(tuple(error.absolute_path), (1, 1))
        cause = f"not a valid JSON Schema: {error.message[:300]}"
        raise Invalid(document.problem(position, cause)) from None
    return dialect(schema)


def _dialect(document: Document, address: str) -> Any:
    for name, dialect in _DIALECTS.items():
        if address.removesuffix("#").endswith(f"/{name}/schema"):
            return dialect
    cause, hint = "unknown $schema", f"name one of {', '.join(_DIALECTS)}, or leave it out"
    raise Invalid(document.problem(document.values["$schema",], cause, hint))


class _ReferenceChecker:
    """Follows every $ref, to make sure that jsonschema will fetch nothing and will finish."""

    def __init__(self, document: Document, root: dict[str, Any]) -> None:
        self.document = document
        self.root = root
        self.count = 0

    def walk(self, value: Any, route: Route, depth: int) -> None:
        self.count += 1
        if depth > MAX_DEPTH or self.count > MAX_VALUES:
            raise self.invalid(route, "the references loop, or repeat too much", "flatten them")
        if isinstance(value, list):
            for index, member in enumerate(value):
                self.walk(member, (*route, index), depth + 1)
        for key, member in value.items() if isinstance(value, dict) else ():
            here = (*route, key)
            if route[-1:] == ("patternProperties",):
                self.check_pattern(key, here)
            if not isinstance(member, str):
                self.walk(member, here, depth + 1)
            elif key in _REFERENCES:
                self.walk(*self.follow(member, here), depth + 1)
            elif key in _IDENTIFIERS:
                raise self.invalid(here, f"{key} is allowed only at the top", "remove it")
            elif key == "pattern":
                self.check_pattern(member, here)

    def follow(self, reference: str, route: Route) -> tuple[Any, Route]:
        if reference != "#" and not reference.startswith("#/"):
            cause = "a rule may refer only to its own parts: nothing is fetched"
            raise self.invalid(route, cause, 'copy the schema under $defs, and use "#/$defs/NAME"')
        target: Any = self.root
        steps: list[str | int] = []
        for part in unquote(reference).split("/")[1:]:
            name = part.replace("~1", "/").replace("~0", "~")
            try:
                steps.append(int(name) if isinstance(target, list) else name)
                target = target[steps[-1]]
            except (LookupError, TypeError, ValueError):
                raise self.invalid(route, f"{reference} does not exist", None) from None
        return target, tuple(steps)

    def check_pattern(self, pattern: str, route: Route) -> None:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise self.invalid(route, f"not a regular expression: {error}", None) from None

    def invalid(self, route: Route, cause: str, hint: str | None) -> Invalid:
        return Invalid(self.document.problem(self.document.values.get(route, (1, 1)), cause, hint))
