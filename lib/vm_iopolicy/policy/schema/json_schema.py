"""Converts the model to JSON Schema. pydantic's own export differs between its versions."""

from __future__ import annotations

from typing import Any

from vm_iopolicy.policy.schema import model
from vm_iopolicy.policy.schema.pydantic_compat import Section

DIALECT = "http://json-schema.org/draft-07/schema#"


def of_file(root: type[Section]) -> dict[str, Any]:
    head = {"$schema": DIALECT, "title": f"vm-iopolicy {root.__name__.lower()}"}
    return {**head, "description": root.__doc__, **_section(root)}


def _section(section: type[Section]) -> dict[str, Any]:
    keys = model.keys(section)
    schema: dict[str, Any] = {
        "type": ["object", "null"],
        "properties": {name: _key(key) for name, key in keys.items()},
        "additionalProperties": False,
    }
    if required := [name for name, key in keys.items() if key.required]:
        schema["required"] = required
    return schema


def _key(key: model.Key) -> dict[str, Any]:
    if not issubclass(key.holds, Section):
        null = [] if key.required else [{"type": "null"}]
        return {"description": key.doc.text, "anyOf": [*key.holds.schemas(), *null]}
    if not key.doc.selector:
        return {"description": key.doc.text, **_section(key.holds)}
    names = {**key.doc.selector[0].schemas()[0], "not": {"enum": list(model.keys(key.holds))}}
    return {
        "description": key.doc.text,
        "type": ["object", "null"],
        "propertyNames": names,
        "additionalProperties": _section(key.holds),
    }
