"""Recompiles the policy after a change, and falls back to the previous policy if that fails."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable

from vm_iopolicy.policy.compile import worker, worker_main
from vm_iopolicy.policy.runtime import cache, change_detection, config_files, policy_set
from vm_iopolicy.policy.runtime.problems import Problem
from vm_iopolicy.state import disk_full_fallback, pause
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from vm_iopolicy.policy.runtime.compiled_types import Compiled

LOCK_DEADLINE = worker.DEADLINE + 10
RETRY_AFTER = 300.0


def load(paths: Paths, is_current: Callable[[cache.Cached], bool]) -> Compiled:
    """Recompile and save the policy, unless another process did so while this one waited."""
    with contextlib.ExitStack() as stack:
        write_error = None
        try:
            stack.enter_context(_lock(paths))
        except OSError as error:
            write_error = error
        except Refused as error:
            return _previous_policy(paths, error)
        cached = cache.read(paths)
        if cached and is_current(cached):
            return cached.compiled
        code, stamps = (
            change_detection.code_fingerprint(),
            change_detection.files_fingerprint(paths.config),
        )
        try:
            fresh, record = _compile_for_cache(paths, code, stamps, accept=False)
            compiled = fresh.compiled
        except worker.WorkerTimedOut as error:
            # The fallback is cached. Otherwise every guest's start would wait for the same timeout.
            compiled, record = _previous_policy(paths, error), None
            fresh = cache.Cached(code, stamps, compiled, time.time() + RETRY_AFTER)
        except worker.WorkerFailed as error:
            return _previous_policy(paths, error)
        if not write_error:
            try:
                _save(paths, fresh, record)
            except OSError as error:
                write_error = error
        # An ordinary user who runs a report is not expected to be able to save the policy.
        if write_error and not (isinstance(write_error, PermissionError) and os.geteuid()):
            cause = f"the last valid policy cannot be saved: {write_error.strerror}"
            compiled["problems"].append(Problem.of_file(paths.state, cause).pack())
        return compiled


def accept(paths: Paths) -> Compiled:
    with _lock(paths):
        code, stamps = (
            change_detection.code_fingerprint(),
            change_detection.files_fingerprint(paths.config),
        )
        try:
            fresh, record = _compile_for_cache(paths, code, stamps, accept=True)
        except worker.WorkerFailed as error:
            return _previous_policy(paths, error)
        _save(paths, fresh, record)
        return fresh.compiled


def preview(paths: Paths) -> Compiled:
    try:
        return _compile(paths, accept=True)[0]
    except worker.WorkerFailed as error:
        return _previous_policy(paths, error)


def _lock(paths: Paths) -> files.Lock:
    return files.Lock(cache.state_path(paths, "lock"), LOCK_DEADLINE)


def _compile(paths: Paths, accept: bool) -> tuple[Compiled, bytes | None]:
    version, compiled, record = worker.call(worker_main.COMPILE, paths.config, paths.state, accept)
    if version != cache.FORMAT:
        raise worker.WorkerFailed("the package was upgraded while this process ran", "restart it")
    return compiled, record


def _compile_for_cache(
    paths: Paths, code: bytes, stamps: bytes, accept: bool
) -> tuple[cache.Cached, bytes | None]:
    """`stamps` were taken before the files are read, so the next load sees an edit in between."""
    folders, was_paused = change_detection.folder_stamps(paths.config), pause.current(paths)
    compiled, record = _compile(paths, accept)
    folders_changed = folders != change_detection.folder_stamps(paths.config)
    waits_for_resume = compiled["waiting"] and (was_paused or pause.current(paths))
    # In both cases the same files may give another result next time. Empty stamps force a compile.
    return cache.Cached(
        code, b"" if folders_changed or waits_for_resume else stamps, compiled
    ), record


def _save(paths: Paths, fresh: cache.Cached, record: bytes | None) -> None:
    if record:
        disk_full_fallback.write(cache.last_valid_path(paths), record)
    disk_full_fallback.write(cache.path(paths), fresh.dump())


def _previous_policy(paths: Paths, error: Refused) -> Compiled:
    """Return the previous policy, with `error` among its problems.

    A domain whose file is not in the previous policy is blocked, as if the file was never valid.
    """
    cached = cache.read(paths)
    compiled = cached.compiled if cached else policy_set.empty()
    failure = Problem(paths.config, 0, 0, error.message, "", error.hint, cached is not None)
    problems = [failure.pack()]
    folder = os.path.join(paths.config, config_files.DOMAINS)
    names: list[str] = []
    if compiled["host"].get("apply") != "manual":
        with contextlib.suppress(OSError):
            names = config_files.listing(folder, config_files.SUFFIXES)
    for name in names:
        path = os.path.join(folder, name)
        if path not in compiled["files"] and config_files.stem(path) not in compiled["blocked"]:
            compiled["blocked"][config_files.stem(path)] = path
            problems.append(Problem.of_file(path, error.message, error.hint).pack())
            compiled["generation"] = "stand-in"
    compiled["problems"] = list(dict.fromkeys(compiled["problems"] + problems))
    return compiled
