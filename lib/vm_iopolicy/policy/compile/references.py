"""The profiles and groups that a file names."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from typing import NamedTuple

from vm_iopolicy.policy.runtime import layout
from vm_iopolicy.policy.runtime.compiled import File, Position
from vm_iopolicy.policy.runtime.problems import Problem


class Reference(NamedTuple):
    kind: str
    name: str
    position: Position


def of(file: File) -> Iterator[Reference]:
    if file["profile"]:
        yield Reference(layout.PROFILES, *file["profile"])
    for _, _, key, value, position in file["assignments"]:
        if key == "group" and value is not None:
            yield Reference(layout.GROUPS, value, position)


def missing(file: File, reference: Reference, known: list[str], broken: str | None) -> Problem:
    """`broken` is the path of a file of that name that has no valid version."""
    kind, name, position = reference
    noun = "profile" if kind == layout.PROFILES else "group"
    cause, hint = f"there is no {noun} {name!r}", f"create {kind}/{name}.yaml"
    if broken:
        cause, hint = f"the {noun} {name!r} is not valid", f"mend {broken}"
    elif close := difflib.get_close_matches(name.lower(), known, n=1):
        hint = f"did you mean {close[0]!r}?"
    return Problem.at(file["path"], file["text"], position, cause, hint)


def loop(file: File, files: dict[str, File], profiles: dict[str, str]) -> Problem | None:
    """Whether this profile lies beneath itself."""
    names: dict[str, None] = {}
    step = file["profile"]
    while file["profile"] and step and step[0] in profiles and step[0] not in names:
        names[step[0]] = None
        if profiles[step[0]] == file["path"]:
            cause = f"the profile includes itself: {' -> '.join([step[0], *names])}"
            hint = "to build on a shipped profile, give yours another name"
            return Problem.at(file["path"], file["text"], file["profile"][1], cause, hint)
        step = files[profiles[step[0]]]["profile"] if profiles[step[0]] in files else None
    return None
