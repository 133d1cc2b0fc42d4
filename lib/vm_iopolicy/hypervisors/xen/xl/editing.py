"""Edits to the disks of an xl config, and taking them back. Text in, text out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from vm_iopolicy.hypervisors.xen.xl import disk_grammar, disk_spec, originals, syntax
from vm_iopolicy.hypervisors.xen.xl.config import Config
from vm_iopolicy.hypervisors.xen.xl.originals import Entry, Record, Setting
from vm_iopolicy.hypervisors.xen.xl.syntax import String, Value
from vm_iopolicy.util.errors import Refused

Wanted = Mapping[str, Mapping[str, Any]]

BY_HAND = "make the change by hand"


def is_edited(config: Config) -> bool:
    """True for a damaged comment too."""
    return originals.is_present(config.text)


def own(config: Config) -> Config:
    """The administrator's config, with our edits taken back. Raises Refused."""
    if not is_edited(config):
        return config
    record = originals.read(config)
    literals = {}
    for at, disk in enumerate(config.disks):
        if entries := record.fields.get(disk.vdev):
            with _editing(config, at):
                literal = _literal(config, at)
                literals[at] = _undo(literal, entries, record.spellings.get(disk.vdev))
    result = _with_comment(Config(_splice(config, literals), config.origin), Record({}, {}))
    _check(config, result, record.fields)
    return result


def revise(config: Config, wanted: Wanted) -> str:
    """The text with our earlier edits taken back and these made, by vdev. Raises Refused."""
    base = own(config)
    if missing := wanted.keys() - {disk.vdev for disk in base.disks}:
        raise Refused(f"{config.origin} has no disk {min(missing)!r}")
    record = Record({}, {})
    literals = {}
    for at, disk in enumerate(base.disks):
        entries = {
            field: Entry(getattr(disk, field), value)
            for field, value in sorted(wanted.get(disk.vdev, {}).items())
            if getattr(disk, field) != value
        }
        if entries:
            # The lines that the administrator sees are those of `config`.
            with _editing(config, at):
                original = _literal(base, at)
                literals[at] = _do(original, entries)
                record.fields[disk.vdev] = entries
                if _undo(literals[at], entries, None) != original:
                    record.spellings[disk.vdev] = original
    if not literals:
        return base.text
    result = _with_comment(Config(_splice(base, literals), config.origin), record)
    _check(base, result, record.fields)
    if own(result).text != base.text:
        raise Refused(f"{config.origin}: the edit could not be taken back exactly", BY_HAND)
    return result.text


def repoint(config: Config, vdev: str, device: str) -> str:
    """The text with our edits taken back, and this disk on a block device. Raises Refused."""
    base = own(config)
    literals = {}
    for at, disk in enumerate(base.disks):
        if disk.vdev == vdev:
            options = [f"script={disk.script}"] if disk.script else []
            options += ["no-discard"] if disk.discard is False else []
            options += ["untrusted"] if disk_grammar.read(disk.text).get("trusted") == "no" else []
            access = "w" if disk.writable else "r"
            literals[at] = f"'{','.join([*options, f'phy:{device}', vdev, access])}'"
    return Config(_splice(base, literals), config.origin).text


def _with_comment(config: Config, record: Record) -> Config:
    """The config with this record in our comment, beside any lines of a newer release."""
    comment = originals.comment(record, originals.unknown_lines(config.text))
    if is_edited(config):
        config = Config(originals.remove(config.text), config.origin)
    if not comment:
        return config
    # Above the disks, a comment is in sight, and never the file's unfinished last line.
    above = config.text.rfind("\n", 0, config.starts.get("disk", 0)) + 1
    return Config(config.text[:above] + comment + config.text[above:], config.origin)


@contextmanager
def _editing(config: Config, at: int) -> Iterator[None]:
    """Puts the disk's place before a refusal."""
    vdev = config.disks[at].vdev
    twins = [each for each, disk in enumerate(config.disks) if disk.vdev == vdev]
    if len(twins) > 1:
        where = config.place(config.disk_strings[twins[1]].start)
        raise Refused(f"{where}: two disks are called {vdev!r}", "give each its own vdev")
    try:
        yield
    except Refused as error:
        where = config.place(config.disk_strings[at].start)
        raise Refused(f"{where}: {error.message}", error.hint) from None


def _do(literal: str, entries: dict[str, Entry]) -> str:
    spec = _spec(literal)
    if cause := disk_spec.contradiction(spec):
        raise Refused(f"xl cannot attach this disk: {cause}", "correct the disk's spec")
    edited = disk_spec.change(spec, {field: entry.written for field, entry in entries.items()})
    if cause := disk_spec.contradiction(edited):
        raise Refused(f"xl could not attach the edited disk: {cause}", "change the disk's policy")
    return syntax.requote(literal, edited)


def _undo(literal: str, entries: dict[str, Entry], spelling: str | None) -> str:
    disk = disk_spec.parse(_spec(literal))
    ours = {f: entry.original for f, entry in entries.items() if getattr(disk, f) == entry.written}
    restored = _restore(disk.text, ours)
    if spelling is not None:
        # A clone's record spells the disk of another guest.
        with suppress(Refused):
            is_same_disk = disk_grammar.read(_spec(spelling)) == disk_grammar.read(restored)
            if is_same_disk and _do(spelling, entries) == literal:
                return spelling
    return literal if restored == disk.text else syntax.requote(literal, restored)


def _restore(spec: str, values: dict[str, Setting]) -> str:
    """Puts back as many of the values as go with the rest of the spec."""

    def leaving(*fields: str) -> dict[str, Setting]:
        return {field: value for field, value in values.items() if field not in fields}

    harmless = leaving("backendtype", "script")
    attempts = [values, leaving("script"), leaving("backendtype"), harmless]
    if "backendtype" in values:
        # Neither the original nor ours suits the disk now, so xl may choose.
        attempts.append(harmless | {"backendtype": None})
    for attempt in attempts:
        with suppress(Refused):
            restored = disk_spec.change(spec, attempt)
            if not disk_spec.contradiction(restored):
                return restored
    return disk_spec.change(spec, harmless)


def _literal(config: Config, at: int) -> str:
    string = config.disk_strings[at]
    return config.text[string.start : string.end]


def _spec(literal: str) -> str:
    value = syntax.parse(f"spec={literal}", "").settings["spec"]
    if not isinstance(value, String) or value.end - value.start != len(literal):
        raise Refused("the disk's spec is not one string")
    return value.value


def _splice(config: Config, literals: dict[int, str]) -> str:
    text = config.text
    for at, literal in sorted(literals.items(), reverse=True):
        string = config.disk_strings[at]
        text = text[: string.start] + literal + text[string.end :]
    return text


def _check(before: Config, after: Config, edited: Wanted) -> None:
    if _meaning(before, edited) != _meaning(after, edited):
        raise Refused(f"{before.origin}: the edit would change other settings", BY_HAND)


def _meaning(config: Config, ignored: Wanted) -> dict[str, object]:
    """All that xl reads, but for these fields of these disks."""
    disks = {}
    for string, disk in zip(config.disk_strings, config.disks, strict=True):
        fields = disk_grammar.read(disk.text).items()
        disks[string] = {f: value for f, value in fields if f not in ignored.get(disk.vdev, ())}

    def plain(value: Value) -> object:
        if isinstance(value, list):
            return [plain(member) for member in value]
        return disks.get(value, value.value)

    return {key: plain(value) for key, value in config.settings.items()}
