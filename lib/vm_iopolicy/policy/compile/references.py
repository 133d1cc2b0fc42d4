"""Finds the profiles and groups that a file names, and describes those that are missing or loop."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from typing import NamedTuple

from vm_iopolicy.policy.runtime import config_files
from vm_iopolicy.policy.runtime.compiled_types import File, Position
from vm_iopolicy.policy.runtime.problems import Problem


class Reference(NamedTuple):
    kind: str
    name: str
    position: Position


def of(file: File) -> Iterator[Reference]:
    for name, position in file["profiles"]:
        yield Reference(config_files.PROFILES, name, position)
    for _, _, key, value, position in file["assignments"]:
        if key == "group" and value is not None:
            yield Reference(config_files.GROUPS, value, position)


def missing(file: File, reference: Reference, known: list[str], broken: str | None) -> Problem:
    """Describe a missing reference. `broken` is a file of that name with no valid version."""
    kind, name, position = reference
    noun = "profile" if kind == config_files.PROFILES else "group"
    cause, hint = f"there is no {noun} {name!r}", f"create {kind}/{name}.yaml"
    if broken:
        cause, hint = f"the {noun} {name!r} is not valid", f"fix {broken}"
    elif close := difflib.get_close_matches(name.lower(), known, n=1):
        hint = f"did you mean {close[0]!r}?"
    problem = Problem.at(file["path"], file["text"], position, cause, hint)
    return problem.copy(related=[broken] if broken else [])


def loop(file: File, files: dict[str, File], profiles: dict[str, str]) -> Problem | None:
    """Return a problem if this profile includes itself, directly or through other profiles."""
    own = config_files.stem(file["path"])
    included_by: dict[str, str] = {}
    stack = [(name, own) for name, _ in file["profiles"]]
    while stack and own not in included_by:
        name, parent = stack.pop()
        if name not in included_by and profiles.get(name) in files:
            included_by[name] = parent
            stack += [(each, name) for each, _ in files[profiles[name]]["profiles"]]
    if own not in included_by:
        return None
    names = [own, included_by[own]]
    while names[-1] != own:
        names.append(included_by[names[-1]])
    cause = f"the profile includes itself: {' -> '.join(reversed(names))}"
    hint = "to build on a shipped profile, give yours another name"
    return Problem.at(file["path"], file["text"], file["profiles"][0][1], cause, hint)
