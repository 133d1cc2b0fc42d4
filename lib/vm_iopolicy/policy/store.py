"""Loads the policy that is in force, and recompiles it when a file has changed.

Every hook imports this module. While no file has changed, loading costs one stat for each policy
file and one read of the compiled policy.
"""

from __future__ import annotations

import time

from vm_iopolicy.policy.overrides import records
from vm_iopolicy.policy.runtime import cache, change_detection, migrated_files
from vm_iopolicy.policy.runtime.policy_set import PolicySet, empty

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from vm_iopolicy.policy.runtime.compiled_types import Compiled, Violation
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


def load(paths: Paths, current_fingerprint: bytes | None = None) -> PolicySet:
    """Return the policy in force. This never fails: errors are in the result's `problems`.

    During a pause, edited files are not read. A caller that has just called `fingerprint` passes
    the result, so that the files are not examined twice.
    """
    cached = cache.read(paths)
    if cached and _is_current(cached, paths, current_fingerprint):
        return _policy_set(cached.compiled, paths, load)
    from vm_iopolicy.state import pause

    if cached and pause.current(paths):
        cached.compiled["waiting"] |= cached.files != change_detection.files_fingerprint(
            paths.config
        )
        return _policy_set(cached.compiled, paths, load)
    from vm_iopolicy.policy.compile import refresh

    return _policy_set(refresh.load(paths, lambda cached: _is_current(cached, paths)), paths, load)


def last_loaded(paths: Paths) -> PolicySet:
    """Return the policy that was compiled last, for a caller that cannot wait for `load`."""
    cached = cache.read(paths)
    return _policy_set(cached.compiled if cached else empty(), paths, last_loaded)


def accept(paths: Paths) -> PolicySet:
    """Put the current files in force, even under `apply: manual`. Raises if it cannot save them."""
    from vm_iopolicy.policy.compile import refresh

    return _policy_set(_up_to_date(paths) or refresh.accept(paths), paths, load)


def preview(paths: Paths) -> PolicySet:
    """Return what `accept` would return, without writing anything."""
    from vm_iopolicy.policy.compile import refresh

    return _policy_set(_up_to_date(paths) or refresh.preview(paths), paths, preview)


def fingerprint(paths: Paths) -> bytes:
    """Return a value that changes when a policy file changes or the package is upgraded."""
    return change_detection.code_fingerprint() + change_detection.files_fingerprint(paths.config)


def watched_folders(paths: Paths) -> list[str]:
    return change_detection.watched_folders(paths.config)


def _policy_set(compiled: Compiled, paths: Paths, read: Callable[[Paths], PolicySet]) -> PolicySet:
    def find_migrated(name: str) -> PolicySet | None:
        own_paths = migrated_files.find(paths, name)
        return PolicySet(read(own_paths).compiled, _check_rules) if own_paths else None

    return PolicySet(
        compiled,
        _check_rules,
        find_migrated,
        lambda name: records.read(paths, name),
        lambda group: records.in_force(records.read(paths, group, records.GROUPS)),
    )


def _check_rules(rules: dict[str, str], document: dict[str, Any]) -> list[Violation]:
    """This is called only for a combination of files that the compiler has not checked."""
    from vm_iopolicy.policy.compile import worker, worker_main

    violations: list[Violation] = worker.call(worker_main.CHECK_RULES, rules, document)
    return violations


def _is_current(cached: cache.Cached, paths: Paths, known: bytes | None = None) -> bool:
    if cached.retry_at and time.time() >= cached.retry_at:
        return False
    return cached.code + cached.files == (known or fingerprint(paths))


def _up_to_date(paths: Paths) -> Compiled | None:
    """Return the cached policy if it was compiled from the current files, with no edit waiting."""
    cached = cache.read(paths)
    if not cached or cached.retry_at or cached.compiled["waiting"]:
        return None
    return cached.compiled if _is_current(cached, paths) else None
