"""The text of an imported file."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Iterator

import yaml

from vm_iopolicy.importer.current_settings import DISKS, NETWORK, Reading, Setting

SECTIONS = ("io", "iothreads", "hugepages", DISKS, NETWORK)
WIDTH = 100
# Other tools read these files by YAML 1.1's rules, under which `no` and `10:20` are not text.
PLAIN = re.compile(r"(?:[hsv]d|xvd|fd|net)[a-z0-9]+")

Tree = dict[str, "Tree | str"]


def compose(
    name: str, match: str | None, reading: Reading, settings: list[Setting], wildcards: bool
) -> str:
    """With `wildcards`, what all disks or interfaces have in common goes under "*"."""
    kept = [each for each in settings if not each.obstacle]
    tree: Tree = {}
    for setting in kept:
        _branch(tree, setting.route).update(setting.spelled)
    hard_disks = [disk for disk, removable in reading.disks.items() if not removable]
    for section, devices in ((DISKS, hard_disks), (NETWORK, list(reading.nics))):
        if wildcards and len(devices) > 1:
            _gather(tree, section, devices, kept)
    lines = [*_heading(name, reading), "version: 1"]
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


def _gather(tree: Tree, section: str, devices: list[str], kept: list[Setting]) -> None:
    first, *others = ([s for s in kept if s.route == (section, each)] for each in devices)
    common: Tree = {}
    for setting in first:
        if all(any(each.values == setting.values for each in other) for other in others):
            common.update(setting.spelled)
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


def _heading(name: str, reading: Reading) -> Iterator[str]:
    yield from _comment(
        f"Imported from {name}. Settings that this file does not name are left as they are."
    )
    yield from _comment(
        "To change a setting below, edit this file. A change made with virsh or xl is undone."
    )
    disks = [disk + " (removable)" * removable for disk, removable in reading.disks.items()]
    yield from _comment(f"Disks: {', '.join(disks) or 'none'}")
    if reading.nics:
        nics = [
            f"{first} ({', '.join(others)})" if others else first
            for first, *others in reading.nics.values()
        ]
        yield from _comment(f"Interfaces: {', '.join(nics)}")


def _left_out(settings: list[Setting]) -> Iterator[str]:
    if settings:
        yield from ("", "# Left out. The guest keeps these as they are.")
    for setting in settings:
        yield from _comment(f"{setting.key}: {setting.shown}", "  ")
        yield from _comment(setting.obstacle, "    ")


def _comment(text: str, indent: str = "") -> list[str]:
    """YAML ends a comment at more characters than a newline."""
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
