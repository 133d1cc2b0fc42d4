"""Parses the syntax of xl.cfg(5). It gives the last value of each key and its place in the text."""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

from vm_iopolicy.util.errors import Refused

MAX_DEPTH = 100
ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True))

_TOKEN = re.compile(
    r"""[ \t]*+(?:
        (?P<key>[a-z][a-z0-9._]*)
      | (?P<number>[0-9][0-9a-fx]*)
      | (?P<string>'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")
      | (?P<newline>(?:\#.*)?\n)
      | (?P<sign>\+=|[][,;=])
      | (?P<end>[\x00-\x7f\udc80-\udcff]?\Z)  # xl ignores one stray byte at the very end.
      | (?P<other>.)
    )""",
    re.VERBOSE,
)
_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")
_NOT_PYTHON = "xl reads no Python: a value is a quoted string, a whole number or a [list]"
_STRAYS = {
    "#": ("the last line is a comment with no newline after it", "end the file with a newline"),
    "\r": ("xl rejects a carriage return", "save the file with Unix line ends"),
    "\ufeff": ("xl rejects a byte order mark", "save the file as UTF-8 without one"),
    **dict.fromkeys("'\"", ("the string does not end on its line", "add the closing quote")),
}


class String(NamedTuple):
    """A quoted string or a number, which xl treats alike."""

    value: str
    start: int
    end: int


Value = String | list["Value"]


class Parsed(NamedTuple):
    settings: dict[str, Value]
    # The offset of the statement that began each key's value.
    starts: dict[str, int]


def place(text: str, origin: str, offset: int) -> str:
    """Return FILE:LINE:COLUMN for an offset in the text."""
    line = text.count("\n", 0, offset) + 1
    column = offset - text.rfind("\n", 0, offset)
    return f"{origin}:{line}:{column}"


def requote(literal: str, value: str) -> str:
    """Quote `value` with the same quotes and escapes as `literal` uses."""
    quote = literal[0]
    letters = ["\\", "n", quote, *re.findall(r"\\(.)", literal)]
    escapes = {ord(ESCAPES[letter]): f"\\{letter}" for letter in letters}
    return quote + value.translate(escapes) + quote


def parse(text: str, origin: str) -> Parsed:
    return _Parser(text, origin).file()


class _Parser:
    def __init__(self, text: str, origin: str) -> None:
        self.text = text
        self.origin = origin
        self.kind = self.token = ""
        self.start = self.end = 0
        self._advance()

    def file(self) -> Parsed:
        parsed = Parsed({}, {})
        while self.kind != "end":
            if self.kind == "key":
                self._assignment(*parsed)
                if self.kind not in ("newline", ";", "end"):
                    raise self._expected("the end of the line")
            elif self.kind in ("newline", ";"):
                self._advance()
            else:
                raise self._expected("a key")
        return parsed

    def _assignment(self, settings: dict[str, Value], starts: dict[str, int]) -> None:
        key, start = self.token, self.start
        self._advance()
        if self.kind not in ("=", "+="):
            raise self._expected(f"= after {key[:40]}")
        earlier = settings.get(key) if self.kind == "+=" else None
        self._advance()
        value = self._value(0)
        if earlier is None:
            settings[key], starts[key] = value, start
        elif isinstance(earlier, String) and isinstance(value, String):
            settings[key] = earlier._replace(value=earlier.value + value.value)
        elif isinstance(earlier, list) and isinstance(value, list):
            earlier.extend(value)
        else:
            cause = f"+= cannot join a string and a list in {key}"
            raise self._refusal(start, cause, "make both values lists, or both strings")

    def _value(self, depth: int) -> Value:
        if self.kind == "[":
            return self._list(depth + 1)
        if self.kind not in ("number", "string"):
            raise self._expected("a value")
        value = self.token if self.kind == "number" else self._unquoted()
        string = String(value, self.start, self.end)
        self._advance()
        return string

    def _list(self, depth: int) -> list[Value]:
        start = self.start
        if depth > MAX_DEPTH:
            raise self._refusal(start, f"lists nest more than {MAX_DEPTH} deep", "flatten them")
        members: list[Value] = []
        while not members or self.kind == ",":
            self._advance()
            self._skip_newlines()
            if self.kind in ("]", "end"):
                break
            members.append(self._value(depth))
            self._skip_newlines()
        if self.kind == "end":
            raise self._refusal(start, "the list does not end", "add the closing ]")
        if self.kind != "]":
            raise self._expected("a comma or ]")
        self._advance()
        return members

    def _unquoted(self) -> str:
        def unescape(found: re.Match[str]) -> str:
            offset = self.start + 1 + found.start()
            if found[1] is None:
                raise self._refusal(offset, "a string cannot hold a NUL byte", "remove it")
            # xl accepts some numeric escapes, but drops the characters around them.
            if found[1] not in ESCAPES:
                cause = f"xl cannot read a backslash before {found[1]!r}"
                raise self._refusal(
                    offset, cause, "write the character itself, or \\\\ for a backslash"
                )
            return ESCAPES[found[1]]

        return re.sub(r"\\(.)|\x00", unescape, self.token[1:-1])

    def _skip_newlines(self) -> None:
        while self.kind == "newline":
            self._advance()

    def _advance(self) -> None:
        found = _TOKEN.match(self.text, self.end)
        assert found and found.lastgroup
        kind = found.lastgroup
        self.token = found[kind]
        self.kind = self.token if kind == "sign" else kind
        self.start, self.end = found.span(kind)
        if kind == "other":
            raise self._stray()

    def _stray(self) -> Refused:
        if self.text.startswith(_UTF16_MARKS):
            return self._refusal(0, "xl rejects UTF-16", "save the file as UTF-8")
        # With carriage returns for line ends, the first comment runs to the end of the file.
        offset = (
            max(self.start, self.text.find("\r", self.start)) if self.token == "#" else self.start
        )
        stray = self.text[offset]
        if stray in _STRAYS:
            return self._refusal(offset, *_STRAYS[stray])
        if not (stray.isascii() and stray.isprintable()):
            hint = "retype the line with plain spaces and quotes"
        elif stray.isalpha():
            hint = "write keys in lower case, and text in quotes"
        else:
            hint = _NOT_PYTHON
        name = "" if stray.isascii() else unicodedata.name(stray, "").lower()
        return self._refusal(offset, f"unexpected {name or repr(stray)}", hint)

    def _expected(self, what: str) -> Refused:
        # A string may be a password, so it is not shown.
        names = {"newline": "the end of the line", "end": "the end of the file"}
        found = (names | {"string": "a string"}).get(self.kind, repr(self.token[:40]))
        return self._refusal(self.start, f"expected {what}, not {found}", _NOT_PYTHON)

    def _refusal(self, offset: int, cause: str, hint: str) -> Refused:
        return Refused(f"{place(self.text, self.origin, offset)}: {cause}", hint)
