"""Finds the parts of a rule that JSON Schema accepts, but that can never have an effect.

JSON Schema ignores a keyword that it does not know, and a property that no policy has. A mistyped
rule would then forbid nothing.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from typing import Any

from vm_iopolicy.policy.compile.yaml_document import Document, Route
from vm_iopolicy.policy.runtime.problems import Problem
from vm_iopolicy.policy.schema import model, value_forms
from vm_iopolicy.policy.schema.pydantic_compat import Section

# The keywords that a validator has no function for, because another one reads them or none does.
OTHER_KEYWORDS = (
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$comment", "$defs", "definitions", "$anchor", "$dynamicAnchor", "$recursiveAnchor"),
    *("then", "else", "minContains", "maxContains", "exclusiveMinimum", "exclusiveMaximum"),
)
# These keywords hold schemas, or lists of them, for the same value as the schema around them.
IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
ROOT = model.Key(model.Doc(""), model.Profile, required=False)


class TypoFinder:
    def __init__(self, document: Document, keywords: Collection[str]) -> None:
        self._document, self._keywords = document, [*keywords, *OTHER_KEYWORDS]

    def walk(
        self, schema: Any, route: Route = (), key: model.Key | None = ROOT
    ) -> Iterator[Problem]:
        """`key` is the policy's key that the schema is about, if that is known."""
        for keyword, value in schema.items() if isinstance(schema, dict) else ():
            here = (*route, keyword)
            if keyword not in self._keywords and not keyword.startswith("x-"):
                cause = f"JSON Schema has no keyword {keyword!r}, so it has no effect"
                yield self._problem(here, cause, value_forms.suggest(keyword, self._keywords))
            elif keyword in IN_PLACE and isinstance(value, list):
                for index, member in enumerate(value):
                    yield from self.walk(member, (*here, index), key)
            elif keyword in IN_PLACE:
                yield from self.walk(value, here, key)
            elif keyword == "additionalProperties":
                yield from self.walk(value, here, _any_member(key))
            elif keyword in ("const", "enum"):
                yield from self._words(value if isinstance(value, list) else [value], here, key)
            elif keyword == "properties":
                yield from self._properties(value, here, key)
            elif keyword in ("patternProperties", "$defs", "definitions") and isinstance(
                value, dict
            ):
                inner = _any_member(key) if keyword == "patternProperties" else None
                for name, member in value.items():
                    yield from self.walk(member, (*here, name), inner)

    def _properties(
        self, schemas: dict[str, Any], route: Route, key: model.Key | None
    ) -> Iterator[Problem]:
        for name, schema in schemas.items():
            inner = _any_member(key)
            if key and not inner and issubclass(key.holds, Section):
                known = model.keys(key.holds)
                if not (inner := known.get(name)):
                    cause = f"no policy has the key {name!r} there, so this has no effect"
                    yield self._problem((*route, name), cause, value_forms.suggest(name, known))
            yield from self.walk(schema, (*route, name), inner)

    def _words(self, values: list[Any], route: Route, key: model.Key | None) -> Iterator[Problem]:
        if key and issubclass(key.holds, value_forms.Choice):
            meanings = key.holds.spellings()
            for word in (each for each in values if each not in meanings.values()):
                meant = meanings.get(str(word).lower())
                hint = value_forms.suggest(str(word), key.holds.words)
                hint = hint if meant is None else f"write {json.dumps(meant)}"
                yield self._problem(route, f"no policy has the value {word!r} there", hint)

    def _problem(self, route: Route, cause: str, hint: str | None) -> Problem:
        return self._document.problem(self._document.keys.get(route, (1, 1)), cause, hint)


def _any_member(key: model.Key | None) -> model.Key | None:
    """For a mapping such as `disks`, return a key that stands for each of its members."""
    return key._replace(doc=model.Doc("")) if key and key.doc.selector else None
