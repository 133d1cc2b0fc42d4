"""What each slot held before we wrote it, kept in the domain's <metadata>.

There it follows the domain through migrations, saves, snapshots and clones. Entries that only a
newer release knows are kept as they are, so that it can still take its edits back.
"""

from __future__ import annotations

import json
import re
from typing import NamedTuple
from xml.etree.ElementTree import Element

from vm_iopolicy.hypervisors.libvirt import NAMESPACE
from vm_iopolicy.hypervisors.libvirt.xml import tree
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, members, number, split
from vm_iopolicy.hypervisors.libvirt.xml.tree import child, children, text
from vm_iopolicy.policy.runtime.setting_table import SLOTS
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.knob import Value

VERSION = "1"
PREFIX = "iopolicy"
NOT_IN_XML = r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]"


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
    ours = f"our metadata in {definition.name}"
    version = element.get("version")
    if version is None:
        raise Refused(f"{definition.place(element)}: {ours} is damaged: it has no version", hint)
    if version != VERSION:
        raise Refused(
            f"{definition.place(element)}: {ours} has format version {version}, "
            f"and this release reads version {VERSION}",
            f"upgrade vm-iopolicy here; or, {hint}",
        )
    entries = {}
    for each in filter(_is_known, children(element)):
        slot = each.get("name", "")
        try:
            entry = Entry(**json.loads(text(each) or ""))
            for value in entry:
                _check(slot, value)
        except (ValueError, TypeError, RecursionError, Refused):
            cause = f"{ours} is damaged at {slot!r}"
            raise Refused(f"{definition.place(each)}: {cause}", hint) from None
        entries[slot] = entry
    return entries


def write(definition: Definition, entries: Originals) -> None:
    unknown = _unknown(definition)
    if entries == stored(definition) and (entries or unknown or _element(definition) is None):
        return
    editor, root = definition.editor, definition.root
    heading = ("name", "uuid", "genid", "title", "description")
    after_heading = next((each for each in children(root) if each.tag not in heading), None)
    metadata = editor.ensure(root, "metadata", after_heading)
    if (old := _element(definition)) is not None:
        editor.remove(old)
    if entries or unknown:
        element = editor.add(metadata, f"{PREFIX}:originals")
        element.set(f"xmlns:{PREFIX}", NAMESPACE)
        _fill(editor, element, f"{PREFIX}:", entries, unknown)
    editor.prune(metadata)


def fragment(live: Definition, entries: Originals) -> str | None:
    """The element as virDomainSetMetadata takes it: libvirt adds the namespace."""
    element, unknown = Element("originals"), _unknown(live)
    _fill(tree.Editor(element), element, "", entries, unknown)
    return tree.serialise(element) if entries or unknown else None


def _fill(
    editor: tree.Editor,
    element: Element,
    prefix: str,
    entries: Originals,
    unknown: list[Element],
) -> None:
    element.set("version", VERSION)
    for slot, entry in sorted(entries.items()):
        each = editor.add(element, f"{prefix}slot")
        each.set("name", slot)
        each.text = json.dumps(entry._asdict())
    _copy(editor, unknown, element, prefix)


def _copy(editor: tree.Editor, elements: list[Element], parent: Element, prefix: str) -> None:
    for each in elements:
        copy = editor.add(parent, prefix + _local_name(each))
        copy.attrib.update(each.attrib)
        if inner := children(each):
            _copy(editor, inner, copy, prefix)
        else:
            copy.text = text(each)


def _unknown(definition: Definition) -> list[Element]:
    return [each for each in children(_element(definition)) if not _is_known(each)]


def _is_known(element: Element) -> bool:
    """A slot without a name counts as known, and is then found to be damaged."""
    kind, _, field = split(element.get("name", ""))
    return _local_name(element) == "slot" and (not kind or (kind, field) in SLOTS)


def _local_name(element: Element) -> str:
    return element.tag.rpartition(":")[2]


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


def _check(slot: str, value: Value) -> None:
    """Raises unless the value can be put in the slot and read back."""
    kind, name, field = split(slot)
    if (kind, field) not in SLOTS:
        raise TypeError(slot)
    holds = SLOTS[kind, field].holds
    if value is not None and not isinstance(value, dict if holds == "mapping" else str):
        raise TypeError(slot)
    if kind == "iothread":
        number(name)
    if value is None:
        return
    for key, content in value.items() if isinstance(value, dict) else [(field or kind, value)]:
        if not isinstance(content, str) or (
            not content.isprintable() and re.search(NOT_IN_XML, content)
        ):
            raise TypeError(content)
        if kind == "hugepages":
            members(key)
        elif isinstance(value, dict) and not (key.isascii() and key.isidentifier()):
            raise ValueError(key)
        if holds == "cpus":
            members(content)
        elif holds != "word" and key != "group_name":
            number(content)


def _nics_now(definition: Definition, entries: Originals) -> dict[str, str]:
    """By MAC address; failing that by position, since a clone has new addresses."""
    written: dict[str, dict[str, Value]] = {}
    for slot, entry in entries.items():
        kind, name, field = split(slot)
        if kind == "nic":
            written.setdefault(name, {})[field] = entry.written

    def is_same(name: str, key: str) -> bool:
        return name == key and not name.endswith(",")

    def has_moved(name: str, key: str) -> bool:
        return name.partition(",")[2] == key.partition(",")[2] != ""

    def is_copy(name: str, key: str) -> bool:
        """A stranger in the place of an unplugged interface has none of our values."""
        return name.partition(",")[0] == key.partition(",")[0] and any(
            definition.get(f"nic/{key}/{field}") == value for field, value in written[name].items()
        )

    free = list(definition.nics)
    renamed: dict[str, str] = {}
    for matches in (is_same, has_moved, is_copy):
        for name in sorted(written.keys() - renamed.keys()):
            if match := next((key for key in free if matches(name, key)), None):
                renamed[name] = match
                free.remove(match)
    return renamed
