"""Parses and writes LVM's text metadata of an inner volume group, which says where each disk is."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from vm_iopolicy.util.errors import Error
from vm_iopolicy.util.units import SECTOR

Section = dict[str, Any]

_TOKEN = re.compile(r'#[^\n]*|"(?:[^"\\]|\\.)*"|[][{}=,]|[^\s\][{}=,#"]+', re.DOTALL)


class Span(NamedTuple):
    """A range of a logical volume, and its offset on the physical volume, in bytes."""

    start: int
    length: int
    offset: int


class CopiedRange(NamedTuple):
    """The offsets of the same data on the old and the new physical volume, and its length."""

    old: int
    new: int
    length: int


class Layout:
    """The metadata of one volume group."""

    def __init__(self, document: Section) -> None:
        self._document = document
        self.name, self._group = next((k, v) for k, v in document.items() if isinstance(v, dict))
        self.extent: int = self._group["extent_size"] * SECTOR
        self._physical: Section = self._group["physical_volumes"]
        self._logical: Section = self._group.get("logical_volumes", {})

    @classmethod
    def parse(cls, text: str) -> Layout:
        tokens = (token for token in _TOKEN.findall(text) if not token.startswith("#"))
        try:
            return cls(_section(tokens))
        except (StopIteration, ValueError, KeyError, TypeError) as error:
            raise Error(f"cannot read LVM's metadata: {error!r}") from None

    def text(self) -> str:
        return "".join(_lines(self._document))

    @property
    def names(self) -> list[str]:
        return [name for name in self._logical if not _is_pvmove(name)]

    @property
    def physical_uuids(self) -> list[str]:
        return [physical["id"] for physical in self._physical.values()]

    def size(self, name: str) -> int:
        return (
            sum(int(segment["extent_count"]) for segment in _segments(self._logical[name]))
            * self.extent
        )

    @property
    def used(self) -> int:
        return sum(map(self.size, self.names))

    def is_writable(self, name: str) -> bool:
        volume = self._logical[name]
        return bool({"WRITE", "WRITE_LOCKED"} & {*volume["status"], *volume.get("flags", ())})

    def obstacles(self) -> list[str]:
        """Return why the group cannot be active on two hosts, or cannot be moved as a whole."""
        found = [
            f"{self.name}/{name} is {segment['type']}, not linear"
            for name, volume in self._logical.items()
            for segment in _segments(volume)
            if segment["type"] != "striped" or segment["stripe_count"] != 1
        ]
        if len(self._physical) != 1:
            found.append(f"{self.name} has {len(self._physical)} physical volumes, not one")
        return list(dict.fromkeys(found))

    def spans(self, name: str) -> list[Span]:
        """Return the ranges of a logical volume. The group must have no `obstacles`."""
        (physical,) = self._physical.values()
        return [
            Span(
                segment["start_extent"] * self.extent,
                segment["extent_count"] * self.extent,
                physical["pe_start"] * SECTOR + segment["stripes"][1] * self.extent,
            )
            for segment in _segments(self._logical[name])
        ]

    def unused(self) -> Iterator[tuple[int, int]]:
        """Yield the offset and length of each range of the PV that no volume has, in bytes."""
        (physical,) = self._physical.values()
        at = physical["pe_start"] * SECTOR
        end = at + physical["pe_count"] * self.extent
        used = sorted((s.offset, s.length) for name in self.names for s in self.spans(name))
        for offset, length in [*used, (end, 0)]:
            if offset > at:
                yield at, offset - at
            at = offset + length

    def table(self, name: str, device: str, at: int = 0) -> str:
        """Return a device-mapper table from byte `at`. `device` is the PV's major:minor."""
        return "".join(
            f"{(at + start) // SECTOR} {length // SECTOR} linear {device} {offset // SECTOR}\n"
            for start, length, offset in self.spans(name)
        )

    def pairs(self, moved: Layout) -> Iterator[CopiedRange]:
        """Yield the ranges that hold the same data in this layout and in `moved`."""
        for name in self.names:
            for old in self.spans(name):
                for new in moved.spans(name):
                    start = max(old.start, new.start)
                    end = min(old.start + old.length, new.start + new.length)
                    if start < end:
                        yield CopiedRange(
                            old.offset + start - old.start,
                            new.offset + start - new.start,
                            end - start,
                        )

    def packed_on(self, uuid: str) -> Layout:
        """Return the layout with only the PV of this UUID, and the volumes end to end on it."""
        result = Layout(copy.deepcopy(self._document))
        key = next(key for key, physical in self._physical.items() if physical["id"] == uuid)
        if self.used > self._physical[key]["pe_count"] * self.extent:
            raise Error(f"the new volume is too small for the disks of {self.name}")
        for other in self._physical.keys() - {key}:
            del result._physical[other]
        first = 0
        for name, volume in result._logical.items():
            count = self.size(name) // self.extent
            for field in [field for field, value in volume.items() if isinstance(value, dict)]:
                del volume[field]
            volume["segment_count"] = 1
            volume["segment1"] = {
                "start_extent": 0,
                "extent_count": count,
                "type": "striped",
                "stripe_count": 1,
                "stripes": [key, first],
            }
            first += count
        result._group["seqno"] += 1
        return result


def _is_pvmove(name: str) -> bool:
    """LVM reserves this prefix for its own temporary volumes."""
    return name.startswith("pvmove")


def _segments(volume: Section) -> list[Section]:
    found = [value for value in volume.values() if isinstance(value, dict)]
    return sorted(found, key=lambda segment: segment["start_extent"])


def _section(tokens: Iterator[str]) -> Section:
    section: Section = {}
    while (key := next(tokens, "}")) != "}":
        section[key] = _section(tokens) if next(tokens) == "{" else _value(next(tokens), tokens)
    return section


def _value(token: str, tokens: Iterator[str]) -> Any:
    if token == "[":
        members = []
        while (token := next(tokens)) != "]":
            members += [] if token == "," else [_value(token, tokens)]
        return members
    return re.sub(r"\\(.)", r"\1", token[1:-1]) if token.startswith('"') else int(token)


def _lines(section: Section) -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from (f"{key} {{\n", *_lines(value), "}\n")
        else:
            yield f"{key} = {_format(value)}\n"


def _format(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format, value))}]"
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"' if isinstance(value, str) else str(value)
