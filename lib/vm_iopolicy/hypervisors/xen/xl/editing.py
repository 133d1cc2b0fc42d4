"""Edits the disks in the text of an xl config, and undoes those edits. It writes no file.

A "literal" here is a disk's spec as it appears in the config, with its quotes and escapes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from vm_iopolicy.hypervisors.xen.xl import disk_grammar, disk_spec, syntax, undo_comment
from vm_iopolicy.hypervisors.xen.xl.config import Config
from vm_iopolicy.hypervisors.xen.xl.syntax import String, Value
from vm_iopolicy.hypervisors.xen.xl.undo_comment import FieldEdit, FieldValue, UndoRecord
from vm_iopolicy.util.errors import Refused

# For each vdev, the new values of fields in `disk_spec.EDITABLE`.
Wanted = Mapping[str, Mapping[str, Any]]

BY_HAND = "make the change by hand"


def is_edited(config: Config) -> bool:
    """Return whether the config has an undo comment, even a damaged one."""
    return undo_comment.is_present(config.text)


def without_edits(config: Config) -> Config:
    """Return the config as the administrator wrote it, with our edits undone. Raises Refused."""
    if not is_edited(config):
        return config
    record = undo_comment.read(config)
    literals = {}
    for index, disk in enumerate(config.disks):
        if entries := record.fields.get(disk.vdev):
            with _editing(config, index):
                literal = _literal(config, index)
                literals[index] = _undo(literal, entries, record.spellings.get(disk.vdev))
    result = _with_comment(Config(_splice(config, literals), config.origin), UndoRecord({}, {}))
    _check(config, result, record.fields)
    return result


def apply_edits(config: Config, wanted: Wanted) -> str:
    """Return the text with our earlier edits undone and `wanted` applied. Raises Refused."""
    base = without_edits(config)
    if missing := wanted.keys() - {disk.vdev for disk in base.disks}:
        raise Refused(f"{config.origin} has no disk {min(missing)!r}")
    record = UndoRecord({}, {})
    literals = {}
    for index, disk in enumerate(base.disks):
        entries = {
            field: FieldEdit(getattr(disk, field), value)
            for field, value in sorted(wanted.get(disk.vdev, {}).items())
            if getattr(disk, field) != value
        }
        if entries:
            # Errors give line numbers in `config`, because that is the file the administrator sees.
            with _editing(config, index):
                original = _literal(base, index)
                literals[index] = _apply(original, entries)
                record.fields[disk.vdev] = entries
                if _undo(literals[index], entries, None) != original:
                    record.spellings[disk.vdev] = original
    if not literals:
        return base.text
    result = _with_comment(Config(_splice(base, literals), config.origin), record)
    _check(base, result, record.fields)
    if without_edits(result).text != base.text:
        raise Refused(f"{config.origin}: the edit could not be undone exactly", BY_HAND)
    return result.text


def repoint(config: Config, vdev: str, device: str) -> str:
    """Return the text with our edits undone and the disk `vdev` on `device`. Raises Refused."""
    base = without_edits(config)
    literals = {}
    for index, disk in enumerate(base.disks):
        if disk.vdev == vdev:
            options = [f"script={disk.script}"] if disk.script else []
            options += ["no-discard"] if disk.discard is False else []
            options += ["untrusted"] if disk_grammar.read(disk.text).get("trusted") == "no" else []
            access = "w" if disk.writable else "r"
            literals[index] = f"'{','.join([*options, f'phy:{device}', vdev, access])}'"
    return Config(_splice(base, literals), config.origin).text


def _with_comment(config: Config, record: UndoRecord) -> Config:
    """Return the config with this record as its undo comment. Keep a newer release's lines."""
    comment = undo_comment.comment(record, undo_comment.unknown_lines(config.text))
    if is_edited(config):
        config = Config(undo_comment.remove(config.text), config.origin)
    if not comment:
        return config
    # Above the disks the comment is easy to see, and it cannot end up on an unfinished last line.
    above = config.text.rfind("\n", 0, config.starts.get("disk", 0)) + 1
    return Config(config.text[:above] + comment + config.text[above:], config.origin)


@contextmanager
def _editing(config: Config, index: int) -> Iterator[None]:
    """Add the disk's line and column to any refusal. Refuse a vdev that two disks have."""
    vdev = config.disks[index].vdev
    same_vdev = [other for other, disk in enumerate(config.disks) if disk.vdev == vdev]
    if len(same_vdev) > 1:
        where = config.place(config.disk_strings[same_vdev[1]].start)
        raise Refused(f"{where}: two disks are called {vdev!r}", "give each its own vdev")
    try:
        yield
    except Refused as error:
        where = config.place(config.disk_strings[index].start)
        raise Refused(f"{where}: {error.message}", error.hint) from None


def _apply(literal: str, entries: dict[str, FieldEdit]) -> str:
    spec = _spec(literal)
    if cause := disk_spec.contradiction(spec):
        raise Refused(f"xl cannot attach this disk: {cause}", "correct the disk's spec")
    edited = disk_spec.change(spec, {field: entry.written for field, entry in entries.items()})
    if cause := disk_spec.contradiction(edited):
        raise Refused(f"xl could not attach the edited disk: {cause}", "change the disk's policy")
    return syntax.requote(literal, edited)


def _undo(literal: str, entries: dict[str, FieldEdit], original_text: str | None) -> str:
    disk = disk_spec.parse(_spec(literal))
    ours = {f: entry.original for f, entry in entries.items() if getattr(disk, f) == entry.written}
    restored = _restore(disk.text, ours)
    if original_text is not None:
        # In a cloned config, the recorded text may describe another guest's disk.
        with suppress(Refused):
            is_same_disk = disk_grammar.read(_spec(original_text)) == disk_grammar.read(restored)
            if is_same_disk and _apply(original_text, entries) == literal:
                return original_text
    return literal if restored == disk.text else syntax.requote(literal, restored)


def _restore(spec: str, values: dict[str, FieldValue]) -> str:
    """Restore as many of the original values as are compatible with the rest of the spec."""

    def without(*fields: str) -> dict[str, FieldValue]:
        return {field: value for field, value in values.items() if field not in fields}

    harmless = without("backendtype", "script")
    attempts = [values, without("script"), without("backendtype"), harmless]
    if "backendtype" in values:
        # Neither the original nor ours suits the disk now, so xl may choose.
        attempts.append(harmless | {"backendtype": None})
    for attempt in attempts:
        with suppress(Refused):
            restored = disk_spec.change(spec, attempt)
            if not disk_spec.contradiction(restored):
                return restored
    return disk_spec.change(spec, harmless)


def _literal(config: Config, index: int) -> str:
    string = config.disk_strings[index]
    return config.text[string.start : string.end]


def _spec(literal: str) -> str:
    value = syntax.parse(f"spec={literal}", "").settings["spec"]
    if not isinstance(value, String) or value.end - value.start != len(literal):
        raise Refused("the disk's spec is not one string")
    return value.value


def _splice(config: Config, literals: dict[int, str]) -> str:
    text = config.text
    for index, literal in sorted(literals.items(), reverse=True):
        string = config.disk_strings[index]
        text = text[: string.start] + literal + text[string.end :]
    return text


def _check(before: Config, after: Config, edited: Wanted) -> None:
    if _meaning(before, edited) != _meaning(after, edited):
        raise Refused(f"{before.origin}: the edit would change other settings", BY_HAND)


def _meaning(config: Config, ignored: Wanted) -> dict[str, object]:
    """Return everything that xl reads from the config, except the fields in `ignored`."""
    disks = {}
    for string, disk in zip(config.disk_strings, config.disks, strict=True):
        fields = disk_grammar.read(disk.text).items()
        disks[string] = {f: value for f, value in fields if f not in ignored.get(disk.vdev, ())}

    def plain(value: Value) -> object:
        if isinstance(value, list):
            return [plain(member) for member in value]
        return disks.get(value, value.value)

    return {key: plain(value) for key, value in config.settings.items()}
