"""Parses a disk spec as xl does: it splits the spec into words, and finds the fields they set."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from vm_iopolicy.util.errors import Refused

Fields = Mapping[str, str]

CHOICES = {
    "format": ("raw", "qcow", "qcow2", "vhd", "qed", "empty"),
    "backendtype": ("phy", "tap", "qdisk", "standalone"),
    "specification": ("xen", "virtio"),
    "devtype": ("disk", "cdrom"),
    "access": ("r", "ro", "w", "rw"),
}
FLAGS = {
    "cdrom": ("devtype", "cdrom"),
    "direct-io-safe": ("direct", "yes"),
    "discard": ("discard", "yes"),
    "no-discard": ("discard", "no"),
    "colo": ("colo", "yes"),
    "no-colo": ("colo", "no"),
    "trusted": ("trusted", "yes"),
    "untrusted": ("trusted", "no"),
    "grant_usage=1": ("grant_usage", "yes"),
    "grant_usage=0": ("grant_usage", "no"),
}
TEXTS = ("vdev", "backend", "script", "colo-host", "colo-export", "active-disk", "hidden-disk")
FORMAT_PREFIXES = ("raw", "qcow", "qcow2", "vhd")
SCRIPT_PREFIXES = ("iscsi", "nbd", "enbd", "drbd")
# xl accepts these prefixes and ignores them.
IGNORED_PREFIXES = ("tapdisk", "tap", "tap2", "aio", "ioemu", "file", "phy")
HINT = "xl-disk-configuration(5) describes the syntax"

# As in xl's lexer, the longest match wins, and the earlier rule wins a tie. Only the first group
# becomes the word. The rest of a pattern looks ahead.
_RULES = [
    (kind, re.compile(pattern))
    for kind, pattern in (
        ("blank", r"([ \t\n]+).*"),
        ("flag", f"((?:{'|'.join(FLAGS)}),?)"),
        ("key", f"((?:{'|'.join([*CHOICES, *TEXTS, 'colo-port'])})=[^,]*,?)"),
        ("key", r"(target=.*)"),
        ("unknown key", r"([a-z][-a-z0-9]*=)[^,],?"),
        ("prefix", f"((?:{'|'.join(FORMAT_PREFIXES + SCRIPT_PREFIXES + IGNORED_PREFIXES)}):).*"),
        ("unknown prefix", r"([a-z][a-z0-9]*:)(?:[^a-z0-9].*)?"),
        ("positional", r"([^=,]+,?|,)"),
        ("stray", r"(=)"),
    )
]


class Word(NamedTuple):
    kind: str
    text: str  # With the comma that ends it.

    @property
    def bare(self) -> str:
        return self.text.removesuffix(",")

    @property
    def field(self) -> str | None:
        """The field that this word sets, or None if the word is neither a flag nor a key."""
        if self.kind == "flag":
            return FLAGS[self.bare][0]
        return self.text.partition("=")[0] if self.kind == "key" else None


def split(text: str) -> list[Word]:
    words, offset = [], 0
    while offset < len(text):
        matches = ((kind, found) for kind, rule in _RULES if (found := rule.match(text, offset)))
        kind, longest = max(matches, key=lambda match: match[1].end())
        words.append(Word(kind, longest[1]))
        offset = longest.end(1)
    return words


# One edit and its checks read the same few specs dozens of times.
@functools.lru_cache(maxsize=256)
def read(text: str) -> Fields:
    """Return the fields of a spec, with xl's defaults filled in. Raises Refused."""
    if "\0" in text:
        raise Refused("a disk spec cannot hold a NUL byte", HINT)
    reader = _Reader()
    words = split(text)
    # xl ignores an = that is the very last character.
    for word in words[:-1] if words and words[-1].kind == "stray" else words:
        reader.take(word)
    fields = {"format": "raw", "access": "w", "devtype": "disk"} | reader.fields
    if "vdev" not in fields:
        raise Refused("the disk has no vdev", "name the guest's device, as in vdev=xvda")
    if fields["devtype"] == "cdrom":
        fields["access"] = "r"
        if not fields.setdefault("target", ""):
            fields["format"] = "empty"
    elif "target" not in fields:
        raise Refused("the disk has no target", "only a CD-ROM drive may be empty")
    return fields


class _Reader:
    def __init__(self) -> None:
        self.fields: dict[str, str] = {}
        self.has_all_positions = False

    def take(self, word: Word) -> None:
        match word.kind:
            case "flag":
                field, value = FLAGS[word.bare]
                self.fields[field] = value
            case "key":
                field, _, value = word.bare.partition("=")
                self._set(field, value)
            case "prefix":
                self._prefix(word.text.removesuffix(":"))
            case "positional":
                self._positional(word.bare)
            case "unknown key" | "unknown prefix":
                raise Refused(f"{word.kind} {word.text!r} in a disk spec", HINT)
            case "stray":
                hint = "check the key before it; a path with = in it goes last, after target="
                raise Refused("unexpected = in a disk spec", hint)

    def _set(self, field: str, value: str) -> None:
        value = value or {"format": "raw", "access": "w"}.get(field, "")
        earlier = self.fields.get(field)
        if field in CHOICES and value not in CHOICES[field]:
            hint = f"choose from {', '.join(CHOICES[field])}"
            raise Refused(f"unknown {field} {value!r} in a disk spec", hint)
        if field == "colo-port":
            if not re.match(r"[ \t-\r]*[-+]?0*[1-9]", value):
                raise Refused(f"colo-port {value!r} is not a port", HINT)
        elif field == "access":
            value = "w" if "w" in value else "r"
        elif field != "devtype" and earlier and (field not in CHOICES or earlier != value):
            raise Refused(f"the disk's {field} is given twice", "remove one of them")
        self.fields[field] = value

    def _prefix(self, name: str) -> None:
        self.fields["prefixes"] = f"{self.fields.get('prefixes', '')}{name}:"
        if name in FORMAT_PREFIXES:
            self._set("format", name)
        elif name in SCRIPT_PREFIXES:
            self._set("script", f"block-{name}")

    def _positional(self, value: str) -> None:
        if "target" not in self.fields:
            self._set("target", value)
        elif "prefixes" not in self.fields and "format" not in self.fields:
            if not self.fields["target"] and ":" in value:
                self._vdev(value)
                value = "empty"
            self._set("format", value)
        elif "vdev" not in self.fields:
            self._vdev(value)
        elif not self.has_all_positions:
            self.has_all_positions = True
            self._set("access", value)
        else:
            hint = "the positions are target, format, vdev and access"
            raise Refused(f"{value!r} is one value too many in a disk spec", hint)

    def _vdev(self, value: str) -> None:
        vdev, colon, devtype = value.rpartition(":")
        self._set("vdev", vdev if colon else value)
        if colon:
            self._set("devtype", devtype)
