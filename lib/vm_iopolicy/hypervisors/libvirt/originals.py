"""What each slot held before we wrote it, kept in the domain's <metadata>.

There it follows the domain through migrations, saves, snapshots and clones.
"""

from __future__ import annotations

import json
from typing import NamedTuple
from xml.etree.ElementTree import Element

from vm_iopolicy.errors import Refused
from vm_iopolicy.hypervisors.libvirt import NAMESPACE, xmltree
from vm_iopolicy.hypervisors.libvirt.definition import SLOTS, Definition, split
from vm_iopolicy.hypervisors.libvirt.xmltree import child, children, text
from vm_iopolicy.knob import Value

VERSION = "1"
PREFIX = "iopolicy"


class Entry(NamedTuple):
    original: Value
    written: Value


Originals = dict[str, Entry]


def read(definition: Definition) -> Originals:
    """The entries for the devices that the domain still has."""
    entries = stored(definition)
    renamed = _nics_now(definition, entries)
    found = {}
    for slot, entry in entries.items():
        kind, name, field = split(slot)
        current = f"nic/{renamed.get(name)}/{field}" if kind == "nic" else slot
        if definition.has(current):
            found[current] = entry
    return found


def stored(definition: Definition) -> Originals:
    element = _element(definition)
    if element is None:
        return {}
    hint = f"to start afresh, run: virsh metadata DOMAIN {NAMESPACE} --remove"
    if (version := element.get("version")) != VERSION:
        raise Refused(
            f"our metadata in {definition.name} has format version {version}, "
            f"and this release reads version {VERSION}",
            f"upgrade vm-iopolicy here; or, {hint}",
        )
    entries = {}
    for each in children(element):
        slot = each.get("name", "")
        try:
            entry = Entry(**json.loads(text(each) or ""))
        except (ValueError, TypeError, RecursionError):
            entry = None
        if entry is None or not all(_fits(slot, value) for value in entry):
            raise Refused(f"our metadata in {definition.name} is damaged at {slot!r}", hint)
        entries[slot] = entry
    return entries


def write(definition: Definition, entries: Originals) -> None:
    if entries == stored(definition) and (entries or _element(definition) is None):
        return
    editor, root = definition.editor, definition.root
    heading = ("name", "uuid", "genid", "title", "description")
    after_heading = next((each for each in children(root) if each.tag not in heading), None)
    metadata = editor.ensure(root, "metadata", after_heading)
    if (old := _element(definition)) is not None:
        editor.remove(old)
    if entries:
        element = editor.add(metadata, f"{PREFIX}:originals")
        element.set(f"xmlns:{PREFIX}", NAMESPACE)
        _fill(editor, element, f"{PREFIX}:slot", entries)
    editor.prune(metadata)


def fragment(entries: Originals) -> str | None:
    """The element as virDomainSetMetadata takes it: libvirt adds the namespace."""
    element = Element("originals")
    _fill(xmltree.Editor(element), element, "slot", entries)
    return xmltree.serialise(element) if entries else None


def _fill(editor: xmltree.Editor, element: Element, tag: str, entries: Originals) -> None:
    element.set("version", VERSION)
    for slot, entry in sorted(entries.items()):
        each = editor.add(element, tag)
        each.set("name", slot)
        each.text = json.dumps(entry._asdict())


def _element(definition: Definition) -> Element | None:
    metadata = child(definition.root, "metadata")
    if metadata is None:
        return None
    for each in children(metadata):
        prefix, colon, _ = each.tag.partition(":")
        declared = definition.root.attrib | metadata.attrib | each.attrib
        if declared.get(f"xmlns:{prefix}" if colon else "xmlns") == NAMESPACE:
            return each
    return None


def _fits(slot: str, value: Value) -> bool:
    """The keys of a mapping become XML names, so they must be plain ones."""
    kind, _, field = split(slot)
    if (kind, field) not in SLOTS or not isinstance(value, SLOTS[kind, field] | None):
        return False
    return not isinstance(value, dict) or all(
        isinstance(content, str) and (kind == "hugepages" or (key.isascii() and key.isidentifier()))
        for key, content in value.items()
    )


def _nics_now(definition: Definition, entries: Originals) -> dict[str, str]:
    """By MAC address; failing that by position, since a clone has new addresses."""
    recorded = {name for kind, name, _ in map(split, entries) if kind == "nic"}
    free = list(definition.nics)
    renamed: dict[str, str] = {}
    for part in (slice(0, 2), slice(1, 2), slice(0, 1)):
        for name in sorted(recorded - renamed.keys()):
            mark = name.split(",")[part]
            match = next((key for key in free if any(mark) and key.split(",")[part] == mark), None)
            if match:
                renamed[name] = match
                free.remove(match)
    return renamed
