"""Keeps the undo records of a domain's XML in its <metadata>: what each slot held before.

There the records follow the domain through migrations, saves, snapshots and clones. Entries that
only a newer release knows are kept as they are, so that this newer release can still undo them.

There are two elements with the same format. Release 0.4.0 refuses a domain if the first element has
a slot that it does not know, but it ignores other namespaces. So all slots that were added after
0.4.0 are in the second element.
"""

from __future__ import annotations

import json
import re
from xml.etree.ElementTree import Element

from vm_iopolicy.hypervisors.libvirt import NAMESPACE
from vm_iopolicy.hypervisors.libvirt.xml import tree
from vm_iopolicy.hypervisors.libvirt.xml.definition import Definition, members, number, split
from vm_iopolicy.hypervisors.libvirt.xml.tree import children, text
from vm_iopolicy.policy.runtime.setting_table import SLOTS
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.knob import Value
from vm_iopolicy.util.light_typing import NamedTuple

VERSION = "1"
# It starts with NAMESPACE, so a search of the XML's text for NAMESPACE finds both elements.
SECOND_NAMESPACE = f"{NAMESPACE}:2"
PREFIXES = {NAMESPACE: "iopolicy", SECOND_NAMESPACE: "iopolicy2"}
# The fields of each kind of slot that 0.4.0 knows. Never add to this.
IN_FIRST_ELEMENT = {
    "disk": ("cache", "io", "discard", "iothread", "iotune"),
    "scsi": ("iothread",),
    "iothread": ("pin", "declaration"),
    "nic": ("inbound", "outbound"),
    **dict.fromkeys(("iothreads", "hugepages", "memory-source", "partition"), ("",)),
}
NOT_IN_XML = r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]"


class SlotOriginal(NamedTuple):
    original: Value
    written: Value


Originals = dict[str, SlotOriginal]


def read(definition: Definition) -> Originals:
    """Return the entries for the devices that the domain still has."""
    entries = stored(definition)
    renamed = {
        "nic": _current_nic_names(definition, entries),
        "disk": _current_disk_names(definition, entries),
    }
    found = {}
    for slot, entry in entries.items():
        kind, name, field = split(slot)
        current = f"{kind}/{renamed[kind].get(name)}/{field}" if kind in renamed else slot
        if definition.has(current):
            found[current] = entry
    return found


def stored(definition: Definition) -> Originals:
    """Return all the entries that this release knows. Raise Refused if they cannot be read."""
    return _stored_in(definition, SECOND_NAMESPACE) | _stored_in(definition, NAMESPACE)


def write(definition: Definition, entries: Originals) -> None:
    editor, root = definition.editor, definition.root
    for namespace, own_entries in _changed_elements(definition, entries):
        prefix, unknown = PREFIXES[namespace], _unknown(definition, namespace)
        heading = ("name", "uuid", "genid", "title", "description")
        after_heading = next((each for each in children(root) if each.tag not in heading), None)
        metadata = editor.ensure(root, "metadata", after_heading)
        if (old := _element(definition, namespace)) is not None:
            editor.remove(old)
        if own_entries or unknown:
            element = editor.add(metadata, f"{prefix}:originals")
            element.set(f"xmlns:{prefix}", namespace)
            _fill(editor, element, f"{prefix}:", own_entries, unknown)
        editor.prune(metadata)


def fragments(live: Definition, entries: Originals) -> dict[str, str | None]:
    """Return each element that has to change, by namespace, as virDomainSetMetadata takes it.

    libvirt adds the namespace itself, and None removes the element.
    """
    found: dict[str, str | None] = {}
    for namespace, own_entries in _changed_elements(live, entries):
        element, unknown = Element("originals"), _unknown(live, namespace)
        _fill(tree.Editor(element), element, "", own_entries, unknown)
        found[namespace] = tree.serialise(element) if own_entries or unknown else None
    return found


def _changed_elements(definition: Definition, entries: Originals) -> list[tuple[str, Originals]]:
    """Return the namespace and the entries of each element that must be rewritten or removed."""
    changed = []
    for namespace in PREFIXES:
        own = {slot: entry for slot, entry in entries.items() if _namespace_of(slot) == namespace}
        element = _element(definition, namespace)
        if own != _stored_in(definition, namespace) or not (element is None or children(element)):
            changed.append((namespace, own))
    return changed


def _namespace_of(slot: str) -> str:
    kind, _, field = split(slot)
    return NAMESPACE if field in IN_FIRST_ELEMENT.get(kind, ()) else SECOND_NAMESPACE


def _stored_in(definition: Definition, namespace: str) -> Originals:
    element = _element(definition, namespace)
    if element is None:
        return {}
    hint = f"to start afresh, run: virsh metadata DOMAIN {namespace} --remove"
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
    for record in filter(_is_known, children(element)):
        slot = record.get("name", "")
        try:
            entry = SlotOriginal(**json.loads(text(record) or ""))
            for value in entry:
                _check(slot, value)
        except (ValueError, TypeError, RecursionError, Refused):
            cause = f"{ours} is damaged at {slot!r}"
            raise Refused(f"{definition.place(record)}: {cause}", hint) from None
        entries[slot] = entry
    return entries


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


def _unknown(definition: Definition, namespace: str) -> list[Element]:
    """Return the records in one element that only a newer release understands."""
    return [record for record in children(_element(definition, namespace)) if not _is_known(record)]


def _is_known(element: Element) -> bool:
    """A slot without a name counts as known, so that it is reported as damaged."""
    kind, _, field = split(element.get("name", ""))
    return _local_name(element) == "slot" and (not kind or (kind, field) in SLOTS)


def _local_name(element: Element) -> str:
    return element.tag.rpartition(":")[2]


def _element(definition: Definition, namespace: str) -> Element | None:
    return tree.in_metadata(definition.root, namespace)


def _check(slot: str, value: Value) -> None:
    """Raise an exception unless the value can be put in the slot and read back."""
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


def _current_disk_names(definition: Definition, entries: Originals) -> dict[str, str]:
    """Map the disks' names in the entries to their names in the definition today.

    A disk that has moved to another bus has a new name, and is recognised by the limit that we gave
    it. Its other values are too common to tell it from a disk that we never changed.
    """
    recorded = {split(slot)[1] for slot in entries if split(slot)[0] == "disk"}
    found = {name: name for name in recorded if name in definition.disks}
    free = [name for name in definition.disks if name not in recorded]
    for name in sorted(recorded - found.keys()):
        limit = entries.get(f"disk/{name}/iotune", SlotOriginal(None, None)).written
        same = (each for each in free if limit and definition.get(f"disk/{each}/iotune") == limit)
        if new_name := next(same, None):
            found[name] = new_name
            free.remove(new_name)
    return found


def _current_nic_names(definition: Definition, entries: Originals) -> dict[str, str]:
    """Map the interfaces' names in the entries to their names in the definition today.

    They are matched by MAC address, and otherwise by position, because a clone has new addresses.
    """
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
        """A new interface in the position of an unplugged one does not have our values."""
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
