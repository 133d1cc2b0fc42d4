"""The worker's job: the files and what is remembered of them in, compiled policy out."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from vm_iopolicy.paths import Paths
from vm_iopolicy.policy import cache, layout, sources
from vm_iopolicy.policy.assembly import host_settings
from vm_iopolicy.policy.compiler import Compilation, Translator
from vm_iopolicy.policy.policyset import PolicySet
from vm_iopolicy.policy.problems import Invalid, Problem
from vm_iopolicy.policy.refresh import LAST_VALID
from vm_iopolicy.policy.shapes import Compiled
from vm_iopolicy.policy.sources import Sources

RECORD_VERSION = 1


class Record(NamedTuple):
    """Text, since that is the one form of a policy that every later release can read."""

    valid: dict[str, str]
    accepted: Sources


def take(config: str, state: str, accept: bool) -> tuple[int, Compiled, bytes | None]:
    """The cache's format, the policy, and the record to save if it has changed."""
    paths = Paths(config, state)
    record, trouble = _read_record(paths)
    translate = _translator(paths)
    current = taken = sources.read_all(config)
    host = os.path.join(config, layout.HOST)
    if not accept and _is_manual(translate, host, current.get(host), record):
        taken = dict(record.accepted)
        if not _is_manual(translate, host, record.valid.get(host), record):
            taken[host] = current[host]
    compilation = Compilation(taken, record.valid, translate, hold_back=True)
    compiled = compilation.compiled()
    compiled["waiting"] = _plain(taken) != _plain(current)
    if trouble:
        compiled["problems"].append(trouble.pack())
    data = _encode(Record(compilation.valid_texts(), taken))
    return cache.FORMAT, compiled, data if trouble or data != _encode(record) else None


def _translator(paths: Paths) -> Translator:
    cached = cache.read(paths)
    if not cached or cached.retry_at or cached.code != layout.code_fingerprint():
        return Translator([])
    previous = PolicySet(cached.compiled)
    return Translator([previous.file(path) for path in cached.compiled["files"]])


def _is_manual(translate: Translator, path: str, source: str | Problem | None, old: Record) -> bool:
    for text in () if source is None else (source, old.valid.get(path)):
        if isinstance(text, str):
            try:
                return host_settings(translate(path, text)).get("apply") == "manual"
            except Invalid:
                continue
    return False


def _plain(files: Sources) -> dict[str, Any]:
    return {path: each if isinstance(each, str) else each.pack() for path, each in files.items()}


def _encode(record: Record) -> bytes:
    fields = {"version": RECORD_VERSION, "valid": record.valid, "accepted": _plain(record.accepted)}
    return json.dumps(fields, sort_keys=True).encode() + b"\n"


def _read_record(paths: Paths) -> tuple[Record, Problem | None]:
    path = cache.state_path(paths, LAST_VALID)
    try:
        with open(path, "rb") as file:
            fields = json.load(file)
        if fields["version"] != RECORD_VERSION:
            raise ValueError(f"its format version is {fields['version']}, not {RECORD_VERSION}")
        valid = {name: str(text) for name, text in fields["valid"].items()}
        accepted: Sources = {
            name: each if isinstance(each, str) else Problem(*each)
            for name, each in fields["accepted"].items()
        }
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return Record({}, {}), None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"the last valid files were lost, as this record could not be read: {error}"
        hint = "it is rebuilt from the files that are valid now"
        return Record({}, {}), Problem.of_file(path, cause, hint)
    # Two config directories can spell the same folder name in the state directory.
    if not all(name.startswith(paths.config) for name in valid | accepted):
        return Record({}, {}), None
    return Record(valid, accepted), None
