"""The policy in force. While no file has changed, this costs one stat a file and one read."""

from __future__ import annotations

import time

from vm_iopolicy.policy.overrides import records
from vm_iopolicy.policy.runtime import cache, layout, migrated
from vm_iopolicy.policy.runtime.policy_set import PolicySet, empty

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from vm_iopolicy.policy.runtime.compiled import Compiled, Violation
    from vm_iopolicy.util.paths import Paths

__all__ = [
    "PolicySet",
    "accept",
    "fingerprint",
    "last_loaded",
    "load",
    "preview",
    "watched_folders",
]


def load(paths: Paths) -> PolicySet:
    """Never fails: whatever went wrong is among the result's problems.

    During a pause, edited files are not read.
    """
    cached = cache.read(paths)
    if cached and _is_current(cached, paths):
        return _in_force(cached.compiled, paths, load)
    from vm_iopolicy.state import pause

    if cached and pause.current(paths):
        cached.compiled["waiting"] |= cached.files != layout.files_fingerprint(paths.config)
        return _in_force(cached.compiled, paths, load)
    from vm_iopolicy.policy.compile import refresh

    return _in_force(refresh.load(paths, lambda cached: _is_current(cached, paths)), paths, load)


def last_loaded(paths: Paths) -> PolicySet:
    """For a caller that cannot wait for `load`."""
    cached = cache.read(paths)
    return _in_force(cached.compiled if cached else empty(), paths, last_loaded)


def accept(paths: Paths) -> PolicySet:
    """Takes the current files, even under `apply: manual`. Raises if that cannot be recorded."""
    from vm_iopolicy.policy.compile import refresh

    return _in_force(_settled(paths) or refresh.accept(paths), paths, load)


def preview(paths: Paths) -> PolicySet:
    """What accept would give. Writes nothing."""
    from vm_iopolicy.policy.compile import refresh

    return _in_force(_settled(paths) or refresh.preview(paths), paths, preview)


def fingerprint(paths: Paths) -> bytes:
    return layout.code_fingerprint() + layout.files_fingerprint(paths.config)


def watched_folders(paths: Paths) -> list[str]:
    return layout.watched_folders(paths.config)


def _in_force(compiled: Compiled, paths: Paths, read: Callable[[Paths], PolicySet]) -> PolicySet:
    def find(name: str) -> PolicySet | None:
        own = migrated.find(paths, name)
        return PolicySet(read(own).compiled, _check_rules) if own else None

    return PolicySet(compiled, _check_rules, find, lambda name: records.of(paths, name))


def _check_rules(rules: dict[str, str], document: dict[str, Any]) -> list[Violation]:
    """This is called only for a combination of files that the compiler has not checked."""
    from vm_iopolicy.policy.compile import worker, worker_main

    violations: list[Violation] = worker.call(worker_main.CHECK_RULES, rules, document)
    return violations


def _is_current(cached: cache.Cached, paths: Paths) -> bool:
    if cached.retry_at and time.time() >= cached.retry_at:
        return False
    return cached.code + cached.files == fingerprint(paths)


def _settled(paths: Paths) -> Compiled | None:
    cached = cache.read(paths)
    if not cached or cached.retry_at or cached.compiled["waiting"]:
        return None
    return cached.compiled if _is_current(cached, paths) else None
