"""Checks the policy files for `vm-iopolicy check`.

The files are checked as they are now. An invalid file is not replaced by its last valid version.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from vm_iopolicy.policy.compile import sources
from vm_iopolicy.policy.compile.compiler import Compilation, Translator
from vm_iopolicy.policy.runtime import config_files
from vm_iopolicy.policy.runtime.compiled_types import File
from vm_iopolicy.policy.runtime.problems import Problem
from vm_iopolicy.util import cpulist
from vm_iopolicy.util.errors import Refused

_BACKUP_SUFFIXES = ("~", ".bak", ".old", ".orig", ".rej", ".save", ".swp", ".tmp", ".disabled")
_NOT_POLICY = ("README", "README.md", config_files.HOST, *config_files.FOLDERS)


class CheckResult(NamedTuple):
    paths: list[str]
    errors: list[Problem]
    warnings: list[Problem]


def of_directory(config: str, online: list[int]) -> CheckResult:
    """Check a whole config directory. `online` lists this host's online CPUs."""
    if not os.path.isdir(config):
        raise Refused(f"{config} is not a directory", "name the policy directory with --config-dir")
    current = sources.read_all(config)
    result = Compilation(current, {}, Translator([]), hold_back=False)
    warnings = [
        *result.all_warnings(),
        *_offline_cpus(result.files, online),
        *_ignored_files(config),
    ]
    return CheckResult(sorted(current), result.problems, warnings)


def of_candidate(config: str, path: str, source: str | Problem, online: list[int]) -> CheckResult:
    """Check the directory as it would be with `source` in place of the file at `path`.

    A problem that was there before and does not involve that file is only a warning.
    """
    current = sources.read_all(config)
    translate = Translator([])
    result = Compilation({**current, path: source}, {}, translate, hold_back=False)
    known = set()
    if any(problem.path != path for problem in result.problems):
        before = Compilation(current, {}, translate, hold_back=False)
        known = {problem.pack() for problem in before.problems if not problem.involves(path)}
    errors = [problem for problem in result.problems if problem.pack() not in known]
    warnings = [problem for problem in result.problems if problem.pack() in known]
    return CheckResult(
        [path], errors, [*warnings, *result.all_warnings(), *_offline_cpus(result.files, online)]
    )


def place(config: str, path: str) -> str | None:
    """Return where in `config` the file `path` belongs, going by its folder's name and its own.

    Return None if no file of that name would be read as policy.
    """
    folder, name = os.path.split(os.path.normpath(path))
    folder = os.path.basename(folder)
    if folder in config_files.FOLDERS:
        is_read = name.endswith(config_files.FOLDERS[folder]) and not name.startswith(".")
        return os.path.join(config, folder, name) if is_read else None
    return os.path.join(config, name) if name == config_files.HOST else None


def _offline_cpus(files: dict[str, File], online: list[int]) -> Iterator[Problem]:
    for path, file in files.items():
        for _, _, key, value, position in file["assignments"]:
            if key not in ("iothreads.cpus", "io_cpus") or not isinstance(value, list):
                continue
            if absent := set(value).difference(online):
                cause = f"{key} names CPUs that are not online here: {cpulist.to_text(absent)}"
                hint = f"this host has {cpulist.to_text(online)}"
                yield Problem.at(path, file["text"], position, cause, hint)


def _ignored_files(config: str) -> Iterator[Problem]:
    """Warn of files that are not read and are not backups. Their names are probably mistyped."""
    for name in _unread_names(config, ()):
        if name.endswith((*config_files.SUFFIXES, ".d")):
            hint = (
                f"only these are read here: {', '.join([config_files.HOST, *config_files.FOLDERS])}"
            )
            yield Problem.of_file(os.path.join(config, name), "is ignored", hint)
    for folder, suffixes in config_files.FOLDERS.items():
        for name in _unread_names(os.path.join(config, folder), suffixes):
            hint = f"a file is read if its name ends in {' or '.join(suffixes)}"
            yield Problem.of_file(os.path.join(config, folder, name), "is ignored", hint)


def _unread_names(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    try:
        names = config_files.listing(folder, ("",))
    except OSError:
        return []
    return [
        name
        for name in names
        if not name.endswith(suffixes + _BACKUP_SUFFIXES) and name not in _NOT_POLICY
        if not name.startswith("#") and ".dpkg-" not in name and ".ucf-" not in name
    ]
