"""The worker's main job: it chooses the text of each file, and compiles the policy from it.

Under `apply: manual` and during a pause, the accepted text is used in place of an edited file.
"""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

from vm_iopolicy.policy.compile import sources
from vm_iopolicy.policy.compile.assembly import host_settings, is_shipped
from vm_iopolicy.policy.compile.compiler import Compilation, Translator
from vm_iopolicy.policy.compile.sources import Sources
from vm_iopolicy.policy.runtime import cache, change_detection, config_files
from vm_iopolicy.policy.runtime.compiled_types import Compiled
from vm_iopolicy.policy.runtime.policy_set import read_file
from vm_iopolicy.policy.runtime.problems import Invalid, Problem
from vm_iopolicy.state import disk_full_fallback, pause
from vm_iopolicy.util.paths import Paths

RECORD_VERSION = 1


class LastValid(NamedTuple):
    """The content of last-valid.json. It holds text, which every later release can read.

    `valid` has the last valid version of each file. `accepted` has the files that were last
    compiled, valid or not.
    """

    valid: dict[str, str]
    accepted: Sources


def run(config: str, state: str, accept: bool) -> tuple[int, Compiled, bytes | None]:
    """Return the cache's format, the policy, and the new last-valid.json if that has changed."""
    paths = Paths(config, state)
    record, record_problem = _read_record(paths)
    cached = cache.read(paths)
    if record_problem and cached:
        record = _record_of(cached)
    translate = _translator(cached)
    current, missing_folders = _read_files(config, record)
    chosen = current
    host = os.path.join(config, config_files.HOST)
    # If the record of the accepted files is lost, making edits wait would leave no policy at all.
    edits_can_wait = not accept and bool(cached or not record_problem)
    if edits_can_wait and record.accepted and pause.current(paths):
        chosen = record.accepted
    elif edits_can_wait and _is_manual(translate, host, current.get(host), record):
        chosen = dict(record.accepted)
        if not _is_manual(translate, host, record.valid.get(host), record):
            chosen[host] = current[host]
    compilation = Compilation(chosen, record.valid, translate, hold_back=True)
    compiled = compilation.compiled()
    compiled["waiting"] = _packed(chosen) != _packed(current)
    compiled["problems"] += [
        problem.pack() for problem in (*missing_folders, record_problem) if problem
    ]
    data = _encode(LastValid(compilation.valid_texts(), chosen))
    return cache.FORMAT, compiled, data if record_problem or data != _encode(record) else None


def _read_files(config: str, record: LastValid) -> tuple[Sources, list[Problem]]:
    """Return the files, and a problem for each directory that had files and is now missing.

    The accepted files of such a directory stay in force. A deployment may be swapping it, or its
    filesystem may not be mounted yet.
    """
    current, missing = sources.scan(config)
    problems = []
    for folder in missing:
        accepted = {
            path: source for path, source in record.accepted.items() if path.startswith(folder)
        }
        if accepted:
            current |= accepted
            hint = "put it back; to remove its policy, leave the directory empty"
            problems.append(Problem(folder, 0, 0, "is missing", "", hint, last_valid_in_use=True))
    host = os.path.join(config, config_files.HOST)
    # An empty mount point lacks host.yaml as well, and that must not end `apply: manual`.
    if problems and host in record.accepted:
        current.setdefault(host, record.accepted[host])
    return current, problems


def _record_of(cached: cache.Cached) -> LastValid:
    """Rebuild the record from the compiled policy, which has the text of every file in force."""
    own_paths = (path for path in cached.compiled["files"] if not is_shipped(path))
    texts = {path: read_file(cached.compiled, path)["text"] for path in own_paths}
    return LastValid(texts, dict(texts))


def _translator(cached: cache.Cached | None) -> Translator:
    if not cached or cached.retry_at or cached.code != change_detection.code_fingerprint():
        return Translator([])
    return Translator([read_file(cached.compiled, path) for path in cached.compiled["files"]])


def _is_manual(
    translate: Translator, path: str, source: str | Problem | None, old: LastValid
) -> bool:
    """Return whether host.yaml says `apply: manual`. If it is invalid, ask its last valid text."""
    for text in () if source is None else (source, old.valid.get(path)):
        if isinstance(text, str):
            try:
                return host_settings(translate(path, text)).get("apply") == "manual"
            except Invalid:
                continue
    return False


def _packed(files: Sources) -> dict[str, Any]:
    return {
        path: source if isinstance(source, str) else source.pack() for path, source in files.items()
    }


def _encode(record: LastValid) -> bytes:
    fields = {
        "version": RECORD_VERSION,
        "valid": record.valid,
        "accepted": _packed(record.accepted),
    }
    return json.dumps(fields, sort_keys=True).encode() + b"\n"


def _read_record(paths: Paths) -> tuple[LastValid, Problem | None]:
    path = cache.last_valid_path(paths)
    try:
        fields = json.loads(disk_full_fallback.read(path))
        if fields["version"] != RECORD_VERSION:
            raise ValueError(f"its format version is {fields['version']}, not {RECORD_VERSION}")
        valid = {name: str(text) for name, text in fields["valid"].items()}
        accepted: Sources = {
            name: source if isinstance(source, str) else Problem(*source)
            for name, source in fields["accepted"].items()
        }
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return LastValid({}, {}), None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"this record of the last valid files could not be read: {error}"
        hint = "it is rebuilt from the compiled policy, or else from the files that are valid now"
        return LastValid({}, {}), Problem.of_file(path, cause, hint)
    # Two config directories, such as /a/b and /a-b, can map to the same folder of the state.
    if not all(name.startswith(paths.config) for name in valid | accepted):
        return LastValid({}, {}), None
    return LastValid(valid, accepted), None
