"""Works out the final value of each key from a list of files, in which later files win.

A scope is what a key applies to: the domain itself, or the disks or NICs that a selector matches.
"""

from __future__ import annotations

from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import patterns
from vm_iopolicy.policy.runtime.entry import OVERRIDE_POSITION, PROFILE_POSITION, Entry
from vm_iopolicy.policy.runtime.problems import InvalidCombination
from vm_iopolicy.util import times

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from vm_iopolicy.policy.overrides.records import Override
    from vm_iopolicy.policy.runtime.compiled_types import File

    # A section and a selector, as in an Assignment.
    Scope = tuple[str, str]

DOMAIN = ("", "")


def final_entries(
    layers: list[File],
    section: str,
    applies: Callable[[str], bool],
    manual: dict[str, Any] | None = None,
) -> dict[str, Entry]:
    """Return the final entries of the domain or of one device.

    `applies` tells whether a selector matches the device. `manual` has the limits that were set on
    the device by hand, which an override is merged with.
    """
    selectors = {item[1] for file in layers for item in file["assignments"] if item[0] == section}
    chosen = {selector for selector in selectors if not selector or applies(selector)}
    entries: dict[str, Entry] = {}
    for depth, file in enumerate(layers):
        for item_section, selector, key, value, position in file["assignments"]:
            if item_section != section or selector not in chosen:
                continue
            entry = Entry(value, file, position, depth)
            if position == OVERRIDE_POSITION:
                from vm_iopolicy.policy.runtime import override_merge

                override_merge.apply(entries, key, entry, patterns.is_glob(selector), manual or {})
            else:
                entry.replaced, entries[key] = entries.get(key), entry
    return entries


def override_layer(override: Override) -> File:
    """Return the override in the form of a file, so that it can be layered like one."""
    file = empty_file(f"override until {times.timestamp(override.until)}", str(override))
    position = PROFILE_POSITION if override.is_profile else OVERRIDE_POSITION
    file["assignments"] = [(*assignment, position) for assignment in override.assignments]
    return file


def empty_file(path: str, text: str) -> File:
    return {
        "path": path,
        "text": text,
        "description": "",
        "patterns": [],
        "profiles": [],
        "assignments": [],
        "null_rates": [],
        "warnings": [],
    }


def present(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Return the entries without the keys that were removed with null."""
    return {key: entry for key, entry in entries.items() if entry.value is not None}


def selects(selector: str, names: list[str]) -> bool:
    return any(patterns.matches(selector, name) for name in names)


def scopes(layers: list[File]) -> list[Scope]:
    """Return the domain's own scope, and a scope for each device name or glob in any layer."""
    named = {
        (item[0], item[1] or "*") for file in layers for item in file["assignments"] if item[0]
    }
    return [DOMAIN, *sorted(named)]


def scope_entries(layers: list[File], scope: Scope) -> dict[str, Entry]:
    """Return a scope's final entries. For a glob, assume that no narrower selector matches."""
    section, selector = scope
    if not patterns.is_glob(selector):
        return final_entries(layers, section, lambda other: patterns.matches(other, selector))
    name = patterns.sample_name(selector)
    return final_entries(
        layers, section, lambda other: other != name and patterns.matches(other, name)
    )


def dotted(scope: Scope, key: str) -> str:
    return key if scope == DOMAIN else ".".join((*scope, key))


def check_conflicts(equals: list[list[File]]) -> None:
    """Raise if files that match a domain equally well give a key different values.

    Each item of `equals` is a list of one file's profiles, followed by that file.
    """
    for scope in scopes([file for layers in equals for file in layers]):
        seen: dict[str, tuple[Entry, str]] = {}
        for layers in equals:
            path = layers[-1]["path"]
            for key, entry in scope_entries(layers, scope).items():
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
                    suspects = [path, other_path, entry.file["path"], other.file["path"]]
                    raise InvalidCombination(
                        InvalidCombination.CONFLICT, entry.problem(cause, hint), suspects
                    )
