"""The worker's job: the files and what is remembered of them in, compiled policy out."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from vm_iopolicy.policy.compile import sources
from vm_iopolicy.policy.compile.assembly import host_settings, is_shipped
from vm_iopolicy.policy.compile.compiler import Compilation, Translator
from vm_iopolicy.policy.compile.sources import Sources
from vm_iopolicy.policy.runtime import cache, layout
from vm_iopolicy.policy.runtime.compiled import Compiled
from vm_iopolicy.policy.runtime.policy_set import read_file
from vm_iopolicy.policy.runtime.problems import Invalid, Problem
from vm_iopolicy.state import overflow, pause
from vm_iopolicy.util.paths import Paths

RECORD_VERSION = 1


class Record(NamedTuple):
    """Text, since that is the one form of a policy that every later release can read."""

    valid: dict[str, str]
    accepted: Sources


def run(config: str, state: str, accept: bool) -> tuple[int, Compiled, bytes | None]:
    """The cache's format, the policy, and the record to save if it has changed."""
    paths = Paths(config, state)
    record, trouble = _read_record(paths)
    cached = cache.read(paths)
    if trouble and cached:
        record = _record_of(cached)
    translate = _translator(cached)
    current, lost = _read_files(config, record)
    taken = current
    host = os.path.join(config, layout.HOST)
    # With no memory of what was accepted, making edits wait would leave no policy at all.
    edits_can_wait = not accept and bool(cached or not trouble)
    if edits_can_wait and record.accepted and pause.current(paths):
        taken = record.accepted
    elif edits_can_wait and _is_manual(translate, host, current.get(host), record):
        taken = dict(record.accepted)
        if not _is_manual(translate, host, record.valid.get(host), record):
            taken[host] = current[host]
    compilation = Compilation(taken, record.valid, translate, hold_back=True)
    compiled = compilation.compiled()
    compiled["waiting"] = _plain(taken) != _plain(current)
    compiled["problems"] += [problem.pack() for problem in (*lost, trouble) if problem]
    data = _encode(Record(compilation.valid_texts(), taken))
    return cache.FORMAT, compiled, data if trouble or data != _encode(record) else None


def _read_files(config: str, record: Record) -> tuple[Sources, list[Problem]]:
    """The files, and a problem for each directory that had files and has gone.

    Such a directory keeps the files that it had. A deployment may be swapping it, or its
    filesystem may not be mounted yet.
    """
    current, missing = sources.scan(config)
    problems = []
    for folder in missing:
        had = {path: each for path, each in record.accepted.items() if path.startswith(folder)}
        if had:
            current |= had
            hint = "put it back; to remove its policy, leave the directory empty"
            problems.append(Problem(folder, 0, 0, "is missing", "", hint, last_valid_in_use=True))
    host = os.path.join(config, layout.HOST)
    # An empty mount point lacks host.yaml as well, and that must not end `apply: manual`.
    if problems and host in record.accepted:
        current.setdefault(host, record.accepted[host])
    return current, problems


def _record_of(cached: cache.Cached) -> Record:
    """The compiled policy holds the text of every file that is in force."""
    own = (path for path in cached.compiled["files"] if not is_shipped(path))
    texts = {path: read_file(cached.compiled, path)["text"] for path in own}
    return Record(texts, dict(texts))


def _translator(cached: cache.Cached | None) -> Translator:
    if not cached or cached.retry_at or cached.code != layout.code_fingerprint():
        return Translator([])
    return Translator([read_file(cached.compiled, path) for path in cached.compiled["files"]])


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
    path = cache.last_valid_path(paths)
    try:
        fields = json.loads(overflow.read(path))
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
        cause = f"this record of the last valid files could not be read: {error}"
        hint = "it is rebuilt from the compiled policy, or else from the files that are valid now"
        return Record({}, {}), Problem.of_file(path, cause, hint)
    # Two config directories can spell the same folder name in the state directory.
    if not all(name.startswith(paths.config) for name in valid | accepted):
        return Record({}, {}), None
    return Record(valid, accepted), None
