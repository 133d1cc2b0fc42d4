"""Parses one entry of an xl config's disk list, and edits it with as little change as possible."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from vm_iopolicy.hypervisors.xen.xl import disk_grammar
from vm_iopolicy.hypervisors.xen.xl.disk_grammar import Fields, Word
from vm_iopolicy.util.errors import Refused

EDITABLE = ("script", "backendtype", "direct", "discard")
COLO_KEYS = ("colo-host", "colo-port", "colo-export", "active-disk", "hidden-disk")


class DiskSpec(NamedTuple):
    text: str
    target: str  # "" for an empty drive.
    format: str
    vdev: str
    writable: bool
    cdrom: bool
    backendtype: str | None
    backend: str | None  # The driver domain.
    script: str | None
    direct: bool
    discard: bool | None
    prefixes: tuple[str, ...]


def parse(text: str) -> DiskSpec:
    """Parse a spec. Raises Refused for a text that xl's own parser, libxlutil, rejects."""
    fields = disk_grammar.read(text)
    return DiskSpec(
        text=text,
        target=fields["target"],
        format=fields["format"],
        vdev=fields["vdev"],
        writable=fields["access"] == "w",
        cdrom=fields["devtype"] == "cdrom",
        backendtype=fields.get("backendtype"),
        backend=fields.get("backend"),
        script=fields.get("script"),
        direct="direct" in fields,
        discard=fields["discard"] == "yes" if "discard" in fields else None,
        prefixes=tuple(fields.get("prefixes", "").split(":")[:-1]),
    )


def contradiction(text: str) -> str | None:
    """Return why libxl would find no backend for this spec, if the text alone shows a reason."""
    disk = parse(text)
    kind = disk.backendtype
    formats = {"phy": ("raw", "empty"), "tap": ("raw", "vhd", "empty")}
    if kind in formats and disk.format not in formats[kind]:
        return f"backendtype={kind} cannot serve the format {disk.format}"
    if disk.script is not None and kind not in (None, "phy"):
        return f"backendtype={kind} cannot have a script"
    if disk.script is not None and disk.format not in formats["phy"]:
        return f"the format {disk.format} cannot have a script"
    fields = disk_grammar.read(text)
    if kind == "phy" and (fields.get("colo") == "yes" or fields.keys() & COLO_KEYS):
        return "backendtype=phy cannot serve COLO"
    if fields.get("specification") == "virtio":
        return None if kind in (None, "standalone") else f"backendtype={kind} cannot serve virtio"
    needs_path = kind in (None, "phy") and disk.script is None and disk.backend is None
    if needs_path and re.match(r"[a-z][a-z0-9+]*:", disk.target):
        return "a target that is not a path needs backendtype=qdisk or a script"
    return None


def change(text: str, wanted: Mapping[str, Any]) -> str:
    """Return the spec with new values for some EDITABLE fields. Raises Refused."""
    if unknown := wanted.keys() - EDITABLE:
        raise ValueError(f"not editable: {sorted(unknown)}")
    for field in EDITABLE:
        if field in wanted:
            text = _change_one(text, field, wanted[field])
    return text


def _change_one(text: str, field: str, value: str | bool | None) -> str:
    before = disk_grammar.read(text)
    after = {key: old for key, old in before.items() if key != field}
    if isinstance(value, str):
        word, after[field] = f"{field}={value}", value
    elif value is None or (field, value) == ("direct", False):
        word = None
    else:
        after[field] = "yes" if value else "no"
        word = next(
            flag for flag, sets in disk_grammar.FLAGS.items() if sets == (field, after[field])
        )
    if after == before:
        return text
    for candidate in _candidates(disk_grammar.split(text), field, word):
        if _reads_as(candidate, after):
            return candidate
    action = f"set {word!r} in" if word else f"remove {field} from"
    raise Refused(f"cannot {action} the disk {before['vdev']!r}", "write its spec with keys")


def _reads_as(text: str, fields: Fields) -> bool:
    try:
        return disk_grammar.read(text) == fields
    except Refused:
        return False


def _candidates(words: list[Word], field: str, new: str | None) -> Iterator[str]:
    """Yield possible edited specs, the neatest first.

    The caller must check each one, because a neighbouring word can change how xl splits a word.
    """
    places = [index for index, word in enumerate(words) if word.field == field]
    if new and places:
        yield "".join(
            new + word.text.removeprefix(word.bare) if index in places else word.text
            for index, word in enumerate(words)
        )
    for rest in (_without(words, places), _join(w for w in words if w.field != field)):
        if new:
            yield _with(disk_grammar.split(rest), new)
            yield f"{new},{rest}"
        else:
            yield rest


def _without(words: list[Word], places: list[int]) -> str:
    words = list(words)
    for index in reversed(places):
        removed = words.pop(index)
        if index > 0 and words[index - 1].kind == "blank":
            del words[index - 1]
        elif index == 0 and words and words[0].kind == "blank":
            del words[0]
        if words and not removed.text.endswith(","):
            words[-1] = Word(words[-1].kind, words[-1].bare)
    return _join(words)


def _with(words: list[Word], new: str) -> str:
    gap = " " if any(word.kind == "blank" for word in words[1:]) else ""
    for index, word in enumerate(words):
        # target= takes the rest of the spec, so nothing may follow it.
        if word.field == "target":
            return f"{_join(words[:index])}{new},{gap}{_join(words[index:])}"
    text = _join(words)
    body = text.rstrip(" \t\n")
    return f"{body}{gap}{new},{text[len(body) :]}" if body.endswith(",") else f"{text},{gap}{new}"


def _join(words: Iterable[Word]) -> str:
    return "".join(word.text for word in words)
