"""Reads which schedulers and read-ahead values tuned's active profile sets."""

from __future__ import annotations

import configparser
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from vm_iopolicy.doctor.facts import READ_AHEAD, SCHEDULER, ExternalSetting, Unknown
from vm_iopolicy.doctor.gather import installation, storage
from vm_iopolicy.host import kernel_files

# Since tuned 2.23, the profiles are in profiles/.
FOLDERS = ("/etc/tuned/profiles", "/etc/tuned", "/usr/lib/tuned/profiles", "/usr/lib/tuned")
FILES = {SCHEDULER: "scheduler", READ_AHEAD: "read_ahead_kb"}
YES = ("true", "1")

Section = dict[str, str]


def external_settings(devices: list[str]) -> list[ExternalSetting]:
    active = kernel_files.read_optional("/etc/tuned/active_profile")
    if not active:
        return []
    unit = installation.unit("tuned.service")
    if unit.active != "active" and unit.enabled != "enabled":
        return []
    sections: dict[str, Section] = {}
    for name, section in _sections(active.split(), []):
        earlier = {} if section.get("replace", "").lower() in YES else sections.get(name, {})
        # The keys type, enabled and devices are never inherited.
        sections[name] = earlier | {"type": name, "enabled": "true", "devices": "*"} | section
        for key in _words(sections[name].pop("drop", "")):
            sections[name].pop(key, None)
    return [
        ExternalSetting(
            active, device, storage.title(device), setting, None if "$" in value else value
        )
        for section in sections.values()
        if section["enabled"].lower() in YES
        for device in devices
        for setting, value in _settings(section, device)
    ]


def _sections(names: list[str], seen: list[str]) -> Iterator[tuple[str, Section]]:
    """Yield the sections of the profiles, those of included profiles first.

    A profile may include another one that has the same name, in a different folder.
    """
    for name in names:
        paths = [f"{folder}/{name.removeprefix('-')}/tuned.conf" for folder in FOLDERS]
        paths = [path for path in paths if kernel_files.exists(path)]
        if not paths and not name.startswith("-"):
            raise Unknown(f"tuned's profile {name} cannot be found", "tuned-adm verify shows more")
        if not (path := next((each for each in paths if each not in seen), None)):
            continue
        seen.append(path)
        profile = configparser.RawConfigParser(
            delimiters=("=",), inline_comment_prefixes=("#",), strict=False
        )
        try:
            profile.read_string(kernel_files.read(path), path)
        except configparser.Error as error:
            raise Unknown(" ".join(str(error).split())) from None
        yield from _sections(_words(profile.get("main", "include", fallback="")), seen)
        yield from ((title, dict(profile[title])) for title in profile.sections())


def _settings(section: Section, device: str) -> Iterator[tuple[str, str]]:
    if section["type"] == "sysfs":
        for setting, file in FILES.items():
            paths = [f"/sys/{top}/{device}/queue/{file}" for top in ("block", "class/block")]
            for pattern, value in section.items():
                if any(fnmatchcase(path, pattern) for path in paths):
                    yield setting, value
    elif section["type"] == "disk" and _selects(_words(section["devices"]), device):
        if "elevator" in section:
            yield SCHEDULER, section["elevator"]
        if "readahead" in section:
            yield READ_AHEAD, _in_kib(section["readahead"])


def _selects(patterns: list[str], device: str) -> bool:
    excluded = [each[1:] for each in patterns if each.startswith("!")]
    chosen = [each for each in patterns if not each.startswith("!")] or ["*"]
    return any(fnmatchcase(device, each) or "$" in each for each in chosen) and not any(
        fnmatchcase(device, each) for each in excluded
    )


def _in_kib(value: str) -> str:
    found = re.fullmatch(r"(>?)\s*(\d+)(\s+s.*)?", value)
    return f"{found[1]}{int(found[2]) // (2 if found[3] else 1)}" if found else value


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,;]+", text)
