"""What each disk held before we edited it, kept in a comment in the xl config.

There it follows copies and clones. Each line starts with MARK; values are JSON, or `unset`.
Lines about fields that only a newer release knows are kept as they are.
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

Setting = str | bool | None

# No string spans lines, so whatever this finds is a comment.
_LINE = re.compile(rf"^[ \t]*#[ \t]*{MARK.removeprefix('# ')}(.*)\n", re.MULTILINE)
_STRING = r'"(?:[^"\\]|\\.)*+"'
_VALUE = f"{_STRING}|true|false|unset"
_FIELD = re.compile(f"({_STRING}) ([a-z]+) was ({_VALUE}), now ({_VALUE})")
_ANY_FIELD = re.compile(f"{_STRING} ([a-z_-]+) was .+, now .+")
_SPELLING = re.compile(f"({_STRING}) was spelled ({_STRING})")
_AFRESH = f"to keep the disks as they are now, delete the lines that start with {MARK!r}"


class Entry(NamedTuple):
    original: Setting
    written: Setting

    def describe(self) -> str:
        return f"was {_dump(self.original)}, now {_dump(self.written)}"


class Record(NamedTuple):
    """Both by vdev."""

    fields: dict[str, dict[str, Entry]]
    # The spec with its quotes, only where putting the fields back would spell it another way.
    spellings: dict[str, str]


def is_present(text: str) -> bool:
    return _LINE.search(text) is not None


def remove(text: str) -> str:
    return _LINE.sub("", text)


def unknown_lines(text: str) -> list[str]:
    return list(filter(_is_unknown, (line.strip() for line in _LINE.findall(text))))


def comment(record: Record, unknown: list[str]) -> str:
    """Empty if there is nothing to record."""
    lines = []
    for vdev, entries in record.fields.items():
        lines += [f"{_dump(vdev)} {field} {entry.describe()}" for field, entry in entries.items()]
        if vdev in record.spellings:
            lines.append(f"{_dump(vdev)} was spelled {_dump(record.spellings[vdev])}")
    lines += unknown
    return "".join(f"{MARK} {line}\n" for line in [HEADING, *lines]) if lines else ""


def read(config: Config) -> Record:
    record = Record({}, {})
    for number, found in enumerate(_LINE.finditer(config.text)):
        line = found[1].strip()
        version = re.match(r"format ([0-9]{1,9}(?:\.[0-9]{1,9})*)\b", line)
        if version and version[1] != VERSION:
            raise Refused(
                f"{config.place(found.start())}: our comment has format version {version[1]}, "
                f"and this release reads version {VERSION}",
                f"upgrade vm-iopolicy here; or, {_AFRESH}",
            )
        try:
            if number > 0:
                _add(record, line)
            elif not version:
                raise ValueError("it has no version")
        except ValueError as error:
            cause = f"our comment is damaged: {error}"
            raise Refused(f"{config.place(found.start())}: {cause}", _AFRESH) from None
    return record


def _is_unknown(line: str) -> bool:
    found = _ANY_FIELD.fullmatch(line)
    return bool(found and found[1] not in FIELDS)


def _add(record: Record, line: str) -> None:
    if _is_unknown(line):
        return
    if found := _SPELLING.fullmatch(line):
        vdev, spelling = map(json.loads, found.groups())
        if vdev in record.spellings:
            raise ValueError("a spelling is there twice")
        record.spellings[vdev] = spelling
    elif found := _FIELD.fullmatch(line):
        entries, field = record.fields.setdefault(json.loads(found[1]), {}), found[2]
        entry = Entry(_load(found[3]), _load(found[4]))
        if field in entries:
            raise ValueError(f"{field} is there twice")
        if not all(_fits(field, value) for value in entry):
            raise ValueError(f"a disk cannot have this {field}")
        entries[field] = entry
    else:
        raise ValueError("this line is not a record of an edit")


def _fits(field: str, value: Setting) -> bool:
    if field == "script" and isinstance(value, str):
        # Surrogates outside this gap stand for no byte.
        return not re.search(r"[,\x00\ud800-\udc7f\udd00-\udfff]", value)
    allowed: dict[str, tuple[Setting, ...]] = {
        "script": (None,),
        "backendtype": (None, *disk_grammar.CHOICES["backendtype"]),
        "direct": (True, False),
        "discard": (None, True, False),
    }
    return value in allowed.get(field, ())


def _dump(value: Setting) -> str:
    return "unset" if value is None else json.dumps(value)


def _load(word: str) -> Setting:
    value: Setting = None if word == "unset" else json.loads(word)
    return value
