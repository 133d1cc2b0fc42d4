"""Reads and writes the undo comment: the lines in an xl config that record our edits to its disks.

The record is in the config itself, so that it follows copies and clones. Each line starts with
MARK. Values are JSON, or `unset`. Lines about fields that only a newer release knows are kept.
"""

from __future__ import annotations

import json
import re
from typing import NamedTuple

from vm_iopolicy.hypervisors.xen.xl import disk_grammar
from vm_iopolicy.hypervisors.xen.xl.config import Config
from vm_iopolicy.util.errors import Refused

VERSION = "1"
MARK = "# vm-iopolicy-undo:"
HEADING = f"format {VERSION}. vm-iopolicy needs these lines to take back its disk edits."
FIELDS = ("script", "backendtype", "direct", "discard")

FieldValue = str | bool | None

# No string spans lines, so whatever this finds is a comment.
_LINE = re.compile(rf"^[ \t]*#[ \t]*{MARK.removeprefix('# ')}(.*)\n", re.MULTILINE)
_STRING = r'"(?:[^"\\]|\\.)*+"'
_VALUE = f"{_STRING}|true|false|unset"
_FIELD = re.compile(f"({_STRING}) ([a-z]+) was ({_VALUE}), now ({_VALUE})")
_ANY_FIELD = re.compile(f"{_STRING} ([a-z_-]+) was .+, now .+")
_SPELLING = re.compile(f"({_STRING}) was spelled ({_STRING})")
_START_OVER_HINT = f"to keep the disks as they are now, delete the lines that start with {MARK!r}"


class FieldEdit(NamedTuple):
    original: FieldValue
    written: FieldValue

    def describe(self) -> str:
        return f"was {_dump(self.original)}, now {_dump(self.written)}"


class UndoRecord(NamedTuple):
    """The content of the undo comment. The keys of both dicts are vdevs."""

    fields: dict[str, dict[str, FieldEdit]]
    # The original spec with its quotes. It is stored only if restoring the fields would give a
    # different text.
    spellings: dict[str, str]


def is_present(text: str) -> bool:
    return _LINE.search(text) is not None


def remove(text: str) -> str:
    return _LINE.sub("", text)


def unknown_lines(text: str) -> list[str]:
    return list(filter(_is_unknown, (line.strip() for line in _LINE.findall(text))))


def comment(record: UndoRecord, unknown: list[str]) -> str:
    """Return the text of the comment, or "" if there is nothing to record."""
    lines = []
    for vdev, entries in record.fields.items():
        lines += [f"{_dump(vdev)} {field} {entry.describe()}" for field, entry in entries.items()]
        if vdev in record.spellings:
            lines.append(f"{_dump(vdev)} was spelled {_dump(record.spellings[vdev])}")
    lines += unknown
    return "".join(f"{MARK} {line}\n" for line in [HEADING, *lines]) if lines else ""


def read(config: Config) -> UndoRecord:
    record = UndoRecord({}, {})
    for number, found in enumerate(_LINE.finditer(config.text)):
        line = found[1].strip()
        version = re.match(r"format ([0-9]{1,9}(?:\.[0-9]{1,9})*)\b", line)
        if version and version[1] != VERSION:
            raise Refused(
                f"{config.place(found.start())}: the undo comment has format version {version[1]}, "
                f"and this release reads version {VERSION}",
                f"upgrade vm-iopolicy here; or, {_START_OVER_HINT}",
            )
        try:
            if number > 0:
                _add(record, line)
            elif not version:
                raise ValueError("it has no version")
        except ValueError as error:
            cause = f"the undo comment is damaged: {error}"
            raise Refused(f"{config.place(found.start())}: {cause}", _START_OVER_HINT) from None
    return record


def _is_unknown(line: str) -> bool:
    found = _ANY_FIELD.fullmatch(line)
    return bool(found and found[1] not in FIELDS)


def _add(record: UndoRecord, line: str) -> None:
    if _is_unknown(line):
        return
    if found := _SPELLING.fullmatch(line):
        vdev, spelling = map(json.loads, found.groups())
        if vdev in record.spellings:
            raise ValueError("a disk's original text is there twice")
        record.spellings[vdev] = spelling
    elif found := _FIELD.fullmatch(line):
        entries, field = record.fields.setdefault(json.loads(found[1]), {}), found[2]
        entry = FieldEdit(_load(found[3]), _load(found[4]))
        if field in entries:
            raise ValueError(f"{field} is there twice")
        if not all(_is_allowed(field, value) for value in entry):
            raise ValueError(f"a disk cannot have this {field}")
        entries[field] = entry
    else:
        raise ValueError("this line is not a record of an edit")


def _is_allowed(field: str, value: FieldValue) -> bool:
    if field == "script" and isinstance(value, str):
        # Only the surrogates from U+DC80 to U+DCFF can be written to a file: they are raw bytes.
        return not re.search(r"[,\x00\ud800-\udc7f\udd00-\udfff]", value)
    allowed: dict[str, tuple[FieldValue, ...]] = {
        "script": (None,),
        "backendtype": (None, *disk_grammar.CHOICES["backendtype"]),
        "direct": (True, False),
        "discard": (None, True, False),
    }
    return value in allowed.get(field, ())


def _dump(value: FieldValue) -> str:
    return "unset" if value is None else json.dumps(value)


def _load(word: str) -> FieldValue:
    value: FieldValue = None if word == "unset" else json.loads(word)
    return value
