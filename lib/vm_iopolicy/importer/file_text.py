"""Formats an imported policy file, with comments on the settings that were left out."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Iterator

import yaml

from vm_iopolicy.importer.current_settings import DISKS, NETWORK, CurrentSettings, ImportedSetting

SECTIONS = ("io", "iothreads", "hugepages", DISKS, NETWORK)
WIDTH = 100
# Other tools read these files by YAML 1.1's rules, under which `no` and `10:20` are not text.
PLAIN = re.compile(r"(?:[hsv]d|xvd|fd|net)[a-z0-9]+")

Tree = dict[str, "Tree | str"]


def compose(
    name: str,
    match: str | None,
    current: CurrentSettings,
    settings: list[ImportedSetting],
    wildcards: bool,
) -> str:
    """Return the file's text. With `wildcards`, settings that all devices share go under "*"."""
    kept = [each for each in settings if not each.obstacle]
    tree: Tree = {}
    for setting in kept:
        _branch(tree, setting.route).update(setting.formatted)
    hard_disks = [disk for disk, removable in current.disks.items() if not removable]
    for section, devices in ((DISKS, hard_disks), (NETWORK, list(current.nics))):
        if wildcards and len(devices) > 1:
            _move_to_wildcard(tree, section, devices, kept)
    lines = [*_heading(name, current), "version: 1"]
    lines += [f"match: {_quoted(match)}"] if match else []
    lines += _mapping({section: tree[section] for section in SECTIONS if tree.get(section)})
    lines += _left_out([each for each in settings if each.obstacle])
    return "\n".join(lines) + "\n"


def _branch(tree: Tree, route: tuple[str, ...]) -> Tree:
    for step in route:
        inner = tree.setdefault(step, {})
        assert isinstance(inner, dict)
        tree = inner
    return tree


def _move_to_wildcard(
    tree: Tree, section: str, devices: list[str], kept: list[ImportedSetting]
) -> None:
    """Move the settings that all of these devices share under "*"."""
    first, *others = ([s for s in kept if s.route == (section, item)] for item in devices)
    common: Tree = {}
    for setting in first:
        if all(any(item.values == setting.values for item in other) for other in others):
            common.update(setting.formatted)
    branch = _branch(tree, (section,))
    for device in devices:
        branch[device] = {k: v for k, v in _branch(branch, (device,)).items() if k not in common}
    tree[section] = {device: keys for device, keys in {"*": common, **branch}.items() if keys}


def _mapping(tree: Tree, depth: int = 0, of_devices: bool = False) -> Iterator[str]:
    for key, value in tree.items():
        start = "  " * depth + (_quoted(key) if of_devices and not PLAIN.fullmatch(key) else key)
        if isinstance(value, str):
            yield f"{start}: {value}"
        else:
            yield f"{start}:"
            yield from _mapping(value, depth + 1, not depth and key in (DISKS, NETWORK))


def _heading(name: str, current: CurrentSettings) -> Iterator[str]:
    yield from _comment(
        f"Imported from {name}. Settings that this file does not name are left as they are."
    )
    yield from _comment(
        "To change a setting below, edit this file. A change made with virsh or xl is undone."
    )
    disks = [disk + " (removable)" * removable for disk, removable in current.disks.items()]
    yield from _comment(f"Disks: {', '.join(disks) or 'none'}")
    if current.nics:
        nics = [
            f"{first} ({', '.join(others)})" if others else first
            for first, *others in current.nics.values()
        ]
        yield from _comment(f"Interfaces: {', '.join(nics)}")


def _left_out(settings: list[ImportedSetting]) -> Iterator[str]:
    if settings:
        yield from ("", "# Left out. The guest keeps these as they are.")
    for setting in settings:
        yield from _comment(f"{setting.key}: {setting.shown}", "  ")
        yield from _comment(setting.obstacle, "    ")


def _comment(text: str, indent: str = "") -> list[str]:
    """Wrap the text as a comment. Unprintable characters are escaped, as some would end it."""
    safe = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    start = f"# {indent}"
    return textwrap.wrap(
        safe,
        WIDTH,
        initial_indent=start,
        subsequent_indent=start,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _quoted(text: str) -> str:
    return str(yaml.safe_dump(text, default_style='"', allow_unicode=True, width=sys.maxsize))[:-1]
