"""Finds the udev rules that set a device's scheduler or read-ahead.

This module parses the rules itself, because `udevadm test` would run their assignments. A condition
that cannot be decided counts as met for an assignment, and as not met for a GOTO.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from vm_iopolicy.doctor.facts import READ_AHEAD, SCHEDULER, ExternalSetting
from vm_iopolicy.doctor.gather import storage
from vm_iopolicy.host import kernel_files
from vm_iopolicy.host.block import disks

# If several of these folders have a file of the same name, udev reads only the first.
FOLDERS = [f"{top}/udev/rules.d" for top in ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")]
FIELD = re.compile(r'([A-Z_]+)(?:\{([^}]*)\})?\s*([=!+:-]?=)\s*[ei]?"((?:\\.|[^"\\])*)"')
MARKERS = {SCHEDULER: ("queue/scheduler",), READ_AHEAD: ("read_ahead_kb", "--setra", "--setfra")}
ACTIONS = ("add", "change")


class Field(NamedTuple):
    key: str
    attribute: str
    operator: str
    value: str


class Rule(NamedTuple):
    place: str
    fields: list[Field]

    def assigned(self, key: str) -> str | None:
        return next((f.value for f in self.fields if (f.key, f.operator) == (key, "=")), None)


def external_settings(devices: list[str]) -> list[ExternalSetting]:
    files = [rules for rules in map(_rules, _files()) if any(any(_settings(r)) for r in rules)]
    found: list[ExternalSetting] = []
    for device in devices if files else ():
        for action in ACTIONS:
            # A later rule overwrites what an earlier one has set.
            last = {
                setting: ExternalSetting(rule.place, device, storage.title(device), setting, value)
                for rules in files
                for rule in _matching_rules(rules, device, action)
                for setting, value in _settings(rule)
            }
            found += last.values()
    return list(dict.fromkeys(found))


def _files() -> list[str]:
    found = {
        name: f"{folder}/{name}"
        for folder in reversed(FOLDERS)
        for name in kernel_files.entries(folder)
        if name.endswith(".rules") and not name.startswith(".")
    }
    return [found[name] for name in sorted(found) if os.path.isfile(kernel_files.path(found[name]))]


def _rules(path: str) -> list[Rule]:
    with open(kernel_files.path(path), encoding="utf-8", errors="replace") as file:
        lines = [line.strip() for line in file]
    rules, begun, first = [], "", 0
    for number, line in enumerate(lines, 1):
        if line.startswith("#"):
            continue
        first = first if begun else number
        begun += line.removesuffix("\\")
        if begun and not line.endswith("\\"):
            rules.append(Rule(f"{path}:{first}", [Field(*each) for each in FIELD.findall(begun)]))
            begun = ""
    return rules


def _settings(rule: Rule) -> Iterator[tuple[str, str | None]]:
    for key, attribute, operator, value in rule.fields:
        for setting, markers in MARKERS.items():
            if key == "ATTR" and operator in ("=", ":=") and attribute.endswith(markers):
                yield setting, None if re.search("[$%]", value) else value
            elif key == "RUN" and any(marker in value for marker in markers):
                yield setting, None


def _matching_rules(rules: list[Rule], device: str, action: str) -> Iterator[Rule]:
    properties = _properties(device)
    label = None
    for rule in rules:
        if label and rule.assigned("LABEL") != label:
            continue
        label = None
        conditions = [field for field in rule.fields if _is_condition(field)]
        answers = [_is_met(field, device, action, properties) for field in conditions]
        if False not in answers:
            yield rule
        if all(answers):
            label = rule.assigned("GOTO")


def _is_condition(field: Field) -> bool:
    return field.operator in ("==", "!=") or field.key in ("PROGRAM", "IMPORT")


def _is_met(field: Field, device: str, action: str, properties: dict[str, str]) -> bool | None:
    found = {"ACTION": action, "SUBSYSTEM": "block", "KERNEL": device}.get(field.key)
    if field.key == "ENV":
        found = properties.get(field.attribute, "")
    # Leave a condition on the scheduler or read-ahead undecided: it may match once we change it.
    elif field.key == "ATTR" and not field.attribute.endswith(("scheduler", "read_ahead_kb")):
        found = kernel_files.read_optional(f"{disks.BLOCK}/{device}/{field.attribute}")
        if found is None:
            return False
    if found is None:
        return None
    matches = any(fnmatchcase(found, pattern) for pattern in field.value.split("|"))
    return matches == (field.operator == "==")


def _properties(device: str) -> dict[str, str]:
    number = kernel_files.read(f"{disks.BLOCK}/{device}/dev")
    lines = (kernel_files.read_optional(f"{disks.BLOCK}/{device}/uevent") or "").splitlines()
    stored = (kernel_files.read_optional(f"/run/udev/data/b{number}") or "").splitlines()
    lines += [line.removeprefix("E:") for line in stored if line.startswith("E:")]
    return {"SUBSYSTEM": "block"} | dict(line.partition("=")[::2] for line in lines)
