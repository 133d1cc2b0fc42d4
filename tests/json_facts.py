"""Describes a JSON value by the facts that a program which reads it can depend on."""

# These fields hold words for programs. Other strings are for people, and may be reworded.
KEYWORDS = {"controller", "id", "key", "kind", "outcome", "state", "version", "when"}
TYPES = {bool: "boolean", int: "number", float: "number", str: "string"}
TYPES |= {list: "list", dict: "object"}


def facts(value, path=""):
    """One line for each field, its type, and a keyword's value. A list's items share a path."""
    found = {path or "."}
    if value is not None:
        found.add(f"{path or '.'} is of type {TYPES[type(value)]}")
    if isinstance(value, dict):
        found.update(*(facts(inner, f"{path}.{key}") for key, inner in value.items()))
    elif isinstance(value, list):
        found.update(*(facts(inner, f"{path}[]") for inner in value))
    elif value is not None and path.rpartition(".")[2] in KEYWORDS:
        found.add(f"{path} can be {value}")
    return found
