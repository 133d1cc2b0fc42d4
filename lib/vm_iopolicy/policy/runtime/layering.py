"""Files laid over one another, lowest first, and the value that each key is left with."""

from __future__ import annotations

from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import patterns
from vm_iopolicy.policy.runtime.entry import OVERRIDE_POSITION, Entry
from vm_iopolicy.policy.runtime.problems import Fault
from vm_iopolicy.util import times

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from vm_iopolicy.policy.overrides.records import Override
    from vm_iopolicy.policy.runtime.compiled import File

    # A section and a selector, as in an Assignment.
    Scope = tuple[str, str]

DOMAIN = ("", "")


def settle(
    layers: list[File],
    section: str,
    applies: Callable[[str], bool],
    own: dict[str, Any] | None = None,
) -> dict[str, Entry]:
    """`own` is what the device has been given by hand, for an override to build on."""
    selectors = {each[1] for file in layers for each in file["assignments"] if each[0] == section}
    chosen = {selector for selector in selectors if not selector or applies(selector)}
    entries: dict[str, Entry] = {}
    for depth, file in enumerate(layers):
        for its_section, selector, key, value, position in file["assignments"]:
            if its_section != section or selector not in chosen:
                continue
            entry = Entry(value, file, position, depth)
            if entry.is_override:
                from vm_iopolicy.policy.runtime import overlay

                overlay.lay(entries, key, entry, patterns.is_glob(selector), own or {})
            else:
                entries[key] = entry
    return entries


def override_layer(override: Override) -> File:
    """Return the override in the form of a file, so that it can be layered like one."""
    return {
        "path": f"override until {times.moment(override.until)}",
        "text": str(override),
        "patterns": [],
        "profile": None,
        "assignments": [(*assignment, OVERRIDE_POSITION) for assignment in override.assignments],
        "warnings": [],
    }


def present(entries: dict[str, Entry]) -> dict[str, Entry]:
    return {key: entry for key, entry in entries.items() if entry.value is not None}


def selects(selector: str, names: list[str]) -> bool:
    return any(patterns.matches(selector, name) for name in names)


def scopes(layers: list[File]) -> list[Scope]:
    """The domain itself, and each device name or glob that any layer has."""
    named = {
        (each[0], each[1] or "*") for file in layers for each in file["assignments"] if each[0]
    }
    return [DOMAIN, *sorted(named)]


def settle_scope(layers: list[File], scope: Scope) -> dict[str, Entry]:
    """For a glob, what a device gets that nothing narrower selects."""
    section, selector = scope
    if not patterns.is_glob(selector):
        return settle(layers, section, lambda other: patterns.matches(other, selector))
    name = patterns.sample_name(selector)
    return settle(layers, section, lambda other: other != name and patterns.matches(other, name))


def dotted(scope: Scope, key: str) -> str:
    return key if scope == DOMAIN else ".".join((*scope, key))


def refuse_conflicts(rivals: list[list[File]]) -> None:
    """Each rival is a file above its profiles, and all of them are equally specific."""
    for scope in scopes([file for layers in rivals for file in layers]):
        seen: dict[str, tuple[Entry, str]] = {}
        for layers in rivals:
            path = layers[-1]["path"]
            for key, entry in settle_scope(layers, scope).items():
                other, other_path = seen.setdefault(key, (entry, path))
                if other.value != entry.value:
                    cause = (
                        f"{dotted(scope, key)} is {spelling.setting(key, entry.value)} here "
                        f"and {spelling.setting(key, other.value)} at {other.origin}"
                    )
                    hint = (
                        f"{path} and {other_path} match equally well: "
                        "make them agree, or make one match more specific"
                    )
                    culprits = [path, other_path, entry.file["path"], other.file["path"]]
                    raise Fault(Fault.CONFLICT, entry.problem(cause, hint), culprits)
