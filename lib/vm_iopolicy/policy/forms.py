"""The forms that a value can take: how each is parsed, described and put in a JSON Schema."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, ClassVar

from vm_iopolicy import cpulist
from vm_iopolicy.policy import patterns, spelling
from vm_iopolicy.policy.compat import Scalar
from vm_iopolicy.policy.tiers import QEMU_MAXIMUM

MAX_GLOBS = 32

_DIGITS = "0|[1-9][0-9]{0,30}"
_NUMBER = rf"(?:{_DIGITS})(?:\.[0-9]{{1,12}})?"


def bad(cause: str, hint: str | None = None) -> ValueError:
    """Only the message survives both versions of pydantic, so the hint is its second line."""
    return ValueError(f"{cause}\n{hint or ''}")


def show(value: object) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    text = repr(value) if isinstance(value, str) else spelling.setting("", value)
    return text if len(text) <= 60 else text[:57] + "..."


def suggest(word: str, choices: Iterable[str]) -> str | None:
    plain = unicodedata.normalize("NFKC", word[:60]).lower()
    close = difflib.get_close_matches(plain, list(choices), n=1)
    return f"did you mean {close[0]!r}?" if close else None


def either(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} or {last}" if most else last


def _text(value: object) -> str:
    """A whole number was written in its one canonical way, so this is the text in the file."""
    return str(value) if type(value) in (str, int) else ""


def _string(pattern: str) -> dict[str, Any]:
    return {"type": "string", "pattern": f"^(?:{pattern})$"}


class Form(Scalar):
    @classmethod
    def expected(cls) -> str:
        raise NotImplementedError

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        """Alternatives. They cannot hold the range of a value that is written as text."""
        raise NotImplementedError

    @classmethod
    def mismatch(cls, value: object, hint: str | None = None) -> ValueError:
        return bad(f"expected {cls.expected()}, not {show(value)}", hint)


class Whole(Form):
    lowest: ClassVar[int] = 1
    highest: ClassVar[int]
    hint: ClassVar[str | None] = None

    @classmethod
    def expected(cls) -> str:
        if cls.lowest == cls.highest:
            return str(cls.lowest)
        highest = "10^15" if cls.highest == QEMU_MAXIMUM else cls.highest
        return f"a whole number from {cls.lowest} to {highest}"

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        return [
            {"type": "integer", "minimum": cls.lowest, "maximum": cls.highest},
            _string(rf"(?:{_DIGITS})(?:\.0)?"),
        ]

    @classmethod
    def parse(cls, value: object) -> int:
        # Some tools write every JSON number with a point. 1.000 may mean a thousand, so not that.
        text = _text(value).removesuffix(".0")
        if not re.fullmatch(f"-?(?:{_DIGITS})", text):
            raise cls.mismatch(value, "write plain digits, with no separator or leading zero")
        if text == "-0" or not cls.lowest <= int(text) <= cls.highest:
            raise cls.mismatch(value, cls.hint if int(text) <= cls.lowest else None)
        return int(text)


class Choice(Form):
    words: ClassVar[tuple[str, ...]]
    # What a word stands for, if not itself, and further spellings of it.
    meanings: ClassVar[dict[str, object]] = {}

    @classmethod
    def expected(cls) -> str:
        return either(cls.words)

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        words = dict.fromkeys([*cls.words, *cls.meanings])
        flags = [flag for flag in (True, False) if show(flag) in words]
        return [{"enum": [*words, *flags]}]

    @classmethod
    def parse(cls, value: object) -> object:
        word = show(value) if isinstance(value, bool) else _text(value)
        if word not in cls.words and word not in cls.meanings:
            raise cls.mismatch(value, suggest(word, cls.words))
        return cls.meanings.get(word, word)


class Quantity(Form):
    noun: ClassVar[str]
    key: ClassVar[str]  # Any key that spells its values in this form.
    units: ClassVar[dict[str, int]]  # With "" if a bare number will do.
    lowest: ClassVar[int]
    highest: ClassVar[int]
    step: ClassVar[int] = 1
    hint: ClassVar[str]

    @classmethod
    def expected(cls) -> str:
        return cls.noun

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        units = "|".join(unit for unit in cls.units if unit)
        highest = cls.highest if "" in cls.units else 0
        bare = _NUMBER if highest else "0"
        return [
            {"type": "integer", "minimum": cls.lowest, "maximum": highest},
            _string(f"{bare}|{_NUMBER} ?(?:{units})"),
        ]

    @classmethod
    def parse(cls, value: object) -> int:
        text = _text(value)
        if text == "0" and not cls.lowest:
            return 0
        found = re.fullmatch(rf"({_NUMBER})(?: ?([A-Za-z/]+))?", text)
        if not found or (found[2] or "") not in cls.units:
            raise cls.mismatch(value, cls.hint)
        amount = Fraction(found[1]) * cls.units[found[2] or ""]
        if not cls.lowest <= amount <= cls.highest:
            ends = (spelling.setting(cls.key, end) for end in (cls.lowest, cls.highest))
            raise bad(f"{show(value)} is outside the range {' to '.join(ends)}", cls.hint)
        if amount % cls.step:
            step = spelling.setting(cls.key, cls.step)
            raise bad(f"{show(value)} is not a multiple of {step}", "round it")
        return int(amount)


_DECIMAL = {"": 1, "k": 10**3, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_BYTE_RATES = {f"{prefix}B/s": factor for prefix, factor in (_DECIMAL | _BINARY).items()}
_BIT_RATES = {p + unit: n for p, n in _DECIMAL.items() for unit in ("bit/s", "bit", "bps", "b/s")}
_SIZES = {p[0] + end: n for p, n in _BINARY.items() for end in ("", "B", "iB")}


class Bandwidth(Quantity):
    noun, key = "a bandwidth such as 200MB/s", "bandwidth"
    units = _BYTE_RATES | {unit.removesuffix("/s"): n for unit, n in _BYTE_RATES.items()} | {"": 1}
    lowest, highest = 1000, QEMU_MAXIMUM
    hint = "write kB/s, MB/s or GB/s for powers of 1000, and KiB/s, MiB/s or GiB/s for 1024"


class Rate(Quantity):
    noun, key = "a rate such as 100Mbit/s", "egress"
    units = _BIT_RATES | {unit: 8 * factor for unit, factor in _BYTE_RATES.items()} | {"": 1}
    # libvirt counts in whole kilobytes a second.
    lowest, highest = 8000, 10**12
    hint = "write kbit/s, Mbit/s or Gbit/s for bits, and kB/s, MB/s or GB/s for bytes"


class Duration(Quantity):
    noun, key = "a duration such as 30s", "for"
    units: ClassVar = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
    lowest, highest = 1, 2**32 - 1
    hint = "write one number with s, min or h, as in 90s"


class ReadAhead(Quantity):
    noun, key = "0 or a size such as 128K", "read_ahead"
    units = _SIZES | {"k": 2**10, "kB": 2**10}
    # The kernel counts it in pages.
    lowest, highest, step = 0, 2**30, 4096
    hint = "write K or M after the number: other tools count this in sectors or in kilobytes"


class RequestSize(Quantity):
    noun, key = "a size such as 64K", "request_size"
    units = ReadAhead.units
    lowest, highest, step = 4096, 2**30, 512
    hint = "write K or M after the number"

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        return super().schemas()[1:]


class Latency(Quantity):
    noun, key = "a time such as 20ms", "latency"
    units: ClassVar = {"us": 1, "ms": 10**3, "s": 10**6}
    lowest, highest = 100, 60 * 10**6
    hint = "write us, ms or s after the number"

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        return super().schemas()[1:]


class Cpus(Form):
    words: ClassVar[tuple[str, ...]] = ()
    _ITEM = r" *(?:\^ *)?[0-9]{1,5} *(?:- *[0-9]{1,5} *)?"
    _LIST = f"{_ITEM}(?:,{_ITEM})*"
    _LONGEST = 2048

    @classmethod
    def expected(cls) -> str:
        return either([*cls.words, "CPUs such as 2-3,8"])

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        number = {"type": "integer", "minimum": 0, "maximum": cpulist.HIGHEST}
        items = {"anyOf": [number, _string(cls._LIST)]}
        text = _string("|".join([*cls.words, cls._LIST]))
        return [number, text, {"type": "array", "items": items, "minItems": 1}]

    @classmethod
    def parse(cls, value: object) -> object:
        if value in cls.words:
            return value
        text = ",".join(map(_text, value)) if isinstance(value, list) else _text(value)
        if len(text) > cls._LONGEST or not re.fullmatch(cls._LIST, text):
            raise cls.mismatch(value, "write numbers and ranges, with commas between them")
        try:
            cpus = cpulist.parse(text)
        except ValueError as error:
            raise bad(str(error), "write numbers and ranges, as in 2-3,8") from None
        if not cpus:
            raise bad(f"{show(value)} leaves no CPU", "name at least one")
        return cpus


class Name(Form):
    noun: ClassVar[str]
    pattern: ClassVar[str]
    hint: ClassVar[str]

    @classmethod
    def expected(cls) -> str:
        return cls.noun

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        return [_string(cls.pattern), {"type": "integer", "minimum": 0}]

    @classmethod
    def parse(cls, value: object) -> object:
        if isinstance(value, int) and (isinstance(value, bool) or value < 0):
            raise cls.mismatch(value, "put it in quotes")
        if not re.fullmatch(cls.pattern, _text(value)):
            raise cls.mismatch(value, cls.hint)
        return _text(value)


class Pattern(Name):
    noun, pattern = "a name, glob or UUID", r"[^\x00\n]{1,255}"
    hint = "write one line of at most 255 characters"


class Match(Form):
    @classmethod
    def expected(cls) -> str:
        return "a name, glob or UUID, or a list of them"

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        one = Pattern.schemas()
        return [*one, {"type": "array", "items": {"anyOf": one}, "minItems": 1}]

    @classmethod
    def parse(cls, value: object) -> object:
        if value == []:
            raise bad("the list is empty", "name a domain, or remove the file")
        if not isinstance(value, list):
            return Pattern.parse(value)
        members = [str(Pattern.parse(member)) for member in value]
        if sum(map(patterns.is_glob, members)) > MAX_GLOBS:
            raise bad(f"more than {MAX_GLOBS} globs", "use fewer and wider ones, or list names")
        return members
