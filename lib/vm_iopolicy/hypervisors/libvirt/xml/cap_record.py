"""Reads and formats the <metadata> element that tells the service's caps from a disk's limits.

QEMU has one throttle for a disk, so a cap replaces the limit in the disk's <iotune>. The record has
that limit, and travels with the XML into saved images and snapshots, and to other hosts.
"""

from __future__ import annotations

import json
from typing import NamedTuple
from xml.etree.ElementTree import Element

from vm_iopolicy.hypervisors.libvirt import CAPS_NAMESPACE
from vm_iopolicy.hypervisors.libvirt.xml import tree

VERSION = "1"
PREFIX = "iopolicy-caps"
UNITS = ("iops", "bytes")
DIRECTIONS = ("total", "read", "write")
# `virsh blkdeviotune` replaces each of these sets of fields as a whole, and keeps the other sets.
RATES = [[f"{way}_{unit}_sec" for way in DIRECTIONS] for unit in UNITS]
BURSTS = [[field + form for field in rates for form in ("_max", "_max_length")] for rates in RATES]
FIELDS = {field for fields in RATES + BURSTS for field in fields}

Iotune = dict[str, str]


class Entry(NamedTuple):
    """The record of one disk. It is stored before the cap, so it also has the previous cap."""

    limit: Iotune
    written: list[Iotune]


def find(root: Element) -> Element | None:
    """Return the record's element, unless the domain has none of this version."""
    for each in tree.children(tree.child(root, "metadata")):
        if CAPS_NAMESPACE in each.attrib.values() and each.get("version") == VERSION:
            return each
    return None


def parse(element: Element) -> dict[str, Entry]:
    """Return the entries by the disk's name. A damaged record has none."""
    try:
        return {
            disk: Entry(_checked(limit), list(map(_checked, written)))
            for disk, (limit, written) in json.loads(element.text or "").items()
        }
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {}


def fragment(entries: dict[str, Entry]) -> str | None:
    """Return the element as virDomainSetMetadata takes it. None removes it."""
    element = Element("caps", version=VERSION)
    element.text = json.dumps(entries, separators=(",", ":"))
    return tree.serialise(element) if entries else None


def without_cap(found: Iotune, entry: Entry) -> Iotune:
    """Return what the <iotune> would be without the cap. What others have set since then stays."""

    def is_ours(fields: list[str]) -> bool:
        return any(_part(found, fields) == _part(cap, fields) for cap in entry.written)

    if not any(_part(found, rates) and is_ours(rates) for rates in RATES):
        return found
    limit = {field: value for field, value in found.items() if field not in FIELDS}
    for fields in RATES + BURSTS:
        source = entry.limit if is_ours(fields) else found
        limit |= {field: source[field] for field in fields if field in source}
    return _valid(limit)


def is_same(one: Iotune, other: Iotune) -> bool:
    """Return whether two <iotune> elements have the same rates and bursts."""
    return _part(one, list(FIELDS)) == _part(other, list(FIELDS))


def _part(iotune: Iotune, fields: list[str]) -> Iotune:
    """Leave out a burst's length of one second, which libvirt fills in by itself."""
    found = {field: iotune[field] for field in fields if field in iotune}
    return {f: value for f, value in found.items() if not (f.endswith("_length") and value == "1")}


def _valid(iotune: Iotune) -> Iotune:
    """Leave out the fields that libvirt or QEMU would refuse beside the others."""
    refused = set() if _part(iotune, RATES[0]) else {"size_iops_sec"}
    for rate in RATES[0] + RATES[1]:
        burst, length = f"{rate}_max", f"{rate}_max_length"
        if burst in iotune and not 0 < int(iotune.get(rate, 0)) <= int(iotune[burst]):
            refused |= {burst, length}
        elif burst not in iotune and (rate not in iotune or iotune.get(length) != "1"):
            refused.add(length)
    kept = {field: value for field, value in iotune.items() if field not in refused}
    return kept if kept.keys() & FIELDS else {}


def _checked(iotune: dict[str, str]) -> Iotune:
    return {field: str(int(str(value))) for field, value in iotune.items() if field in FIELDS}
