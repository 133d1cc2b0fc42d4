"""The general kinds of value, such as numbers, choices, rates and names.

Each kind is a subclass of `Form`. It parses a value, describes what it expects for an error
message, and gives its JSON Schema. `values` narrows these kinds for particular keys.
"""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, ClassVar

from vm_iopolicy.policy import spelling
from vm_iopolicy.policy.runtime import patterns
from vm_iopolicy.policy.runtime.limit_rates import QEMU_MAXIMUM
from vm_iopolicy.policy.schema import units
from vm_iopolicy.policy.schema.pydantic_compat import BadValue, Scalar
from vm_iopolicy.util import cpulist

MAX_GLOBS = 32
MAX_NAMES = 32
ON, OFF = ("true", "yes", "on"), ("false", "no", "off")
UNLIMITED = (*OFF, "none", "unlimited", "max")

_DIGITS = "0|[1-9][0-9]{0,30}"
_NUMBER = rf"(?:{_DIGITS})(?:\.[0-9]{{1,12}})?"


def show(value: object) -> str:
    """Format a value briefly, for an error message."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    text = repr(value) if isinstance(value, str) else spelling.setting("", value)
    return text if len(text) <= 60 else text[:57] + "..."


def suggest(word: str, choices: Iterable[str]) -> str | None:
    plain = unicodedata.normalize("NFKC", word[:60]).lower()
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(plain, by_lower_case, n=1)
    return f"did you mean {by_lower_case[close[0]]!r}?" if close else None


def either(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} or {last}" if most else last


def _text(value: object) -> str:
    """Return a value's text as in the file. The parser makes an int only from plain digits."""
    return str(value) if type(value) in (str, int) else ""


def _word(value: object) -> str:
    """Return a value as a lower-case word. Tools for YAML 1.1 rewrite off and no as false."""
    return show(value) if isinstance(value, bool) else _text(value).lower()


def _string(pattern: str) -> dict[str, Any]:
    return {"type": "string", "pattern": f"^(?:{pattern})$"}


class Form(Scalar):
    @classmethod
    def expected(cls) -> str:
        raise NotImplementedError

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        """Return alternative JSON Schemas. They cannot check the range of a value given as text."""
        raise NotImplementedError

    @classmethod
    def mismatch(cls, value: object, hint: str | None = None) -> ValueError:
        return BadValue(f"expected {cls.expected()}, not {show(value)}", hint)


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
        # Some tools write 5 as 5.0 in JSON. 1.000 is refused, because it may mean a thousand.
        text = _text(value).removesuffix(".0")
        if not re.fullmatch(f"-?(?:{_DIGITS})", text):
            hint = cls.hint if _word(value) in UNLIMITED else None
            raise cls.mismatch(
                value, hint or "write plain digits, with no separator or leading zero"
            )
        if text == "-0" or not cls.lowest <= int(text) <= cls.highest:
            raise cls.mismatch(value, cls.hint if int(text) <= cls.lowest else None)
        return int(text)


class Count(Whole):
    """A whole number that may also be written as 5k, 1.5M or 5_000."""

    _SHORT = f"({_NUMBER}) *([kKmM])"
    _GROUPED = "[1-9][0-9]{0,2}(?:_[0-9]{3}){1,9}"

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        return [*super().schemas(), _string(cls._SHORT), _string(cls._GROUPED)]

    @classmethod
    def parse(cls, value: object) -> int:
        if re.fullmatch(cls._GROUPED, _text(value)):
            return super().parse(_text(value).replace("_", ""))
        if short := re.fullmatch(cls._SHORT, _text(value)):
            count = Fraction(short[1]) * (10**3 if short[2] in "kK" else 10**6)
            if count.denominator > 1 or not cls.lowest <= count <= cls.highest:
                raise cls.mismatch(value, None if count else cls.hint)
            return int(count)
        return super().parse(value)


class Choice(Form):
    words: ClassVar[tuple[str, ...]]
    # Maps lower-case words to values: for other spellings, and for words that are not the value.
    meanings: ClassVar[dict[str, object]] = {}
    hint: ClassVar[str | None] = None

    @classmethod
    def expected(cls) -> str:
        return either(cls.words)

    @classmethod
    def spellings(cls) -> dict[str, object]:
        return {word.lower(): word for word in cls.words} | cls.meanings

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        flags = [flag for flag in (True, False) if show(flag) in cls.spellings()]
        # The enum is there so that editors can offer the words as completions.
        return [{"enum": [*cls.words, *flags]}, _string(units.any_case("|".join(cls.spellings())))]

    @classmethod
    def parse(cls, value: object) -> object:
        word = _word(value)
        if word not in cls.spellings():
            raise cls.mismatch(value, cls.hint or suggest(word, cls.words))
        return cls.spellings()[word]


class Quantity(Form):
    """A number with a unit."""

    noun: ClassVar[str]
    key: ClassVar[str]  # A key of this kind, which tells `spelling` how to format a value.
    unit: ClassVar[str]  # A regular expression, like those in `units`.
    bare: ClassVar[bool] = False  # Whether a number without a unit is accepted.
    lowest: ClassVar[int]
    highest: ClassVar[int]
    step: ClassVar[int] = 1
    hint: ClassVar[str]

    @classmethod
    def expected(cls) -> str:
        return cls.noun

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        unit = f"(?: *(?:{units.any_case(cls.unit)}))"
        if not cls.bare:
            return [_string(_NUMBER + unit)]
        whole = {"type": "integer", "minimum": cls.lowest, "maximum": cls.highest}
        return [whole, _string(f"{_NUMBER}{unit}?")]

    @classmethod
    def parse(cls, value: object) -> int:
        found = re.fullmatch(rf"({_NUMBER})(?: *([A-Za-z/]{{1,12}}))?", _text(value))
        if not found or not (found[2] or cls.bare):
            raise cls.mismatch(value, cls.hint)
        amount = cls.scale(found[1], found[2]) if found[2] else Fraction(found[1])
        if amount is None:
            raise cls.mismatch(value, cls.hint)
        if not cls.lowest <= amount <= cls.highest:
            ends = (spelling.setting(cls.key, end) for end in (cls.lowest, cls.highest))
            raise BadValue(f"{show(value)} is outside the range {' to '.join(ends)}", cls.hint)
        if amount % cls.step:
            step = spelling.setting(cls.key, cls.step)
            raise BadValue(f"{show(value)} is not a multiple of {step}", "round it")
        return int(amount)

    @classmethod
    def scale(cls, number: str, unit: str) -> Fraction | int | None:
        """Convert to base units. Return None if the unit is not of this kind."""
        raise NotImplementedError


class Throughput(Quantity):
    unit, bare = units.RATE, True
    of_disk: ClassVar[bool]

    @classmethod
    def parse(cls, value: object) -> int:
        if _word(value) in (*UNLIMITED, "0"):
            raise cls.mismatch(value, "leave the key out, or write null, for no limit on it")
        return super().parse(value)

    @classmethod
    def scale(cls, number: str, unit: str) -> int | None:
        if bits := units.bits(unit, cls.of_disk):
            return Fraction(number) * bits // (8 if cls.of_disk else 1)
        if not re.fullmatch(f"[kmgt]i?(?:/s)?|{units.RATE}", unit.lower()):
            return None
        prefix = unit.lower().partition("b")[0].removesuffix("/s")
        amount = number + prefix.title()
        if cls.of_disk and "b" not in unit.lower() and "i" not in prefix:
            cause = f"{number}{unit} could be in powers of 1000 or of 1024"
            raise BadValue(cause, f"write {amount}B/s or {amount}iB/s")
        cause = f"{number}{unit} could be bits or bytes a second"
        raise BadValue(cause, f"write {amount}bit/s for bits, or {amount}B/s for bytes")


class Bandwidth(Throughput):
    noun, key, of_disk = "a bandwidth such as 200MB/s", "bandwidth", True
    lowest, highest = 1000, QEMU_MAXIMUM
    hint = "write kB/s, MB/s or GB/s for powers of 1000, and KiB/s, MiB/s or GiB/s for 1024"


class Rate(Throughput):
    noun, key, of_disk = "a rate such as 100Mbit/s", "egress", False
    # libvirt counts in whole kilobytes a second.
    lowest, highest = 8000, 10**12
    hint = "write kbit/s, Mbit/s or Gbit/s for bits, and kB/s, MB/s or GB/s for bytes"


class Size(Quantity):
    unit, highest = units.SIZE, 2**30

    @classmethod
    def scale(cls, number: str, unit: str) -> Fraction | None:
        return Fraction(number) * units.size(unit) if re.fullmatch(cls.unit, unit.lower()) else None


class ReadAhead(Size):
    noun, key = "0 or a size such as 128K", "read_ahead"
    # The kernel counts it in pages.
    lowest, step = 0, 4096
    hint = "write K or M after the number: other tools count this in sectors or in kilobytes"

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        nothing = _string(units.any_case("|".join(("0", *OFF))))
        return [{"enum": [0, False]}, nothing, *super().schemas()]

    @classmethod
    def parse(cls, value: object) -> int:
        return 0 if _word(value) in ("0", *OFF) else super().parse(value)


class RequestSize(Size):
    noun, key = "a size such as 64K", "request_size"
    lowest, step = 4096, 512
    hint = "write K or M after the number"


class NetworkBurst(Size):
    noun, key = "a size such as 10M", "burst"
    # libvirt counts it in KiB. A smaller one would drop every large packet.
    lowest, highest, step = 2**16, 2**28, 1024
    hint = "write K or M after the number"


class Time(Quantity):
    factors: ClassVar[dict[str, int]]

    @classmethod
    def scale(cls, number: str, unit: str) -> Fraction | None:
        factor = cls.factors.get(unit.lower())
        return Fraction(number) * factor if factor else None


class Duration(Time):
    noun, key, bare = "a duration such as 30s", "for", True
    factors: ClassVar = {
        **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
        **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
        **dict.fromkeys(("h", "hour", "hours"), 3600),
    }
    unit = "|".join(factors)
    lowest, highest = 1, 2**32 - 1
    hint = "write one number with s, min or h, as in 90s"


class Latency(Time):
    noun, key = "a time such as 20ms", "latency"
    factors: ClassVar = {"us": 1, "usec": 1, "ms": 10**3, "msec": 10**3, "s": 10**6}
    unit = "|".join(factors)
    lowest, highest = 100, 60 * 10**6
    hint = "write us, ms or s after the number"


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
        text = _string("|".join([*map(units.any_case, cls.words), cls._LIST]))
        return [number, text, {"type": "array", "items": items, "minItems": 1}]

    @classmethod
    def parse(cls, value: object) -> object:
        if _word(value) in cls.words:
            return _word(value)
        text = ",".join(map(_text, value)) if isinstance(value, list) else _text(value)
        if len(text) > cls._LONGEST or not re.fullmatch(cls._LIST, text):
            raise cls.mismatch(value, "write numbers and ranges, with commas between them")
        try:
            cpus = cpulist.parse(text)
        except ValueError as error:
            raise BadValue(str(error), "write numbers and ranges, as in 2-3,8") from None
        if not cpus:
            raise BadValue(f"{show(value)} leaves no CPU", "name at least one")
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


class Tag(Name):
    noun, pattern = "a tag", "[A-Za-z0-9][A-Za-z0-9_.:=+-]{0,63}"
    hint = "use up to 64 letters, digits and _ . : = + -, starting with a letter or digit"


class Names(Form):
    """One name, or a list of them. The result is always a list."""

    member: ClassVar[type[Name]]

    @classmethod
    def expected(cls) -> str:
        return f"{cls.member.noun}, or a list of them"

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        one = cls.member.schemas()
        return [*one, {"type": "array", "items": {"anyOf": one}, "minItems": 1}]

    @classmethod
    def parse(cls, value: object) -> list[str]:
        if value == []:
            raise BadValue("the list is empty", f"give {cls.member.noun}, or remove the key")
        members = value if isinstance(value, list) else [value]
        if len(members) > MAX_NAMES:
            raise BadValue(f"the list has more than {MAX_NAMES} members", "use fewer")
        return list(dict.fromkeys(str(cls.member.parse(member)) for member in members))


class Tags(Names):
    member = Tag


class Match(Form):
    @classmethod
    def expected(cls) -> str:
        return "a name, glob or UUID, a list of them, or {tag: TAG}"

    @classmethod
    def schemas(cls) -> list[dict[str, Any]]:
        one = Pattern.schemas()
        by_tag: dict[str, Any] = {
            "type": "object",
            "properties": {"tag": {"anyOf": Tags.schemas()}},
        }
        by_tag |= {"required": ["tag"], "additionalProperties": False}
        return [*one, {"type": "array", "items": {"anyOf": one}, "minItems": 1}, by_tag]

    @classmethod
    def parse(cls, value: object) -> object:
        if value == []:
            raise BadValue("the list is empty", "name a domain, or remove the file")
        if isinstance(value, dict):
            if list(value) != ["tag"]:
                raise cls.mismatch(value, "write {tag: gold}, or {tag: [gold, silver]} for either")
            return {"tag": Tags.parse(value["tag"])}
        if not isinstance(value, list):
            return Pattern.parse(value)
        members = [str(Pattern.parse(member)) for member in value]
        if sum(map(patterns.is_glob, members)) > MAX_GLOBS:
            raise BadValue(
                f"more than {MAX_GLOBS} globs", "use fewer and wider ones, or list names"
            )
        return members
