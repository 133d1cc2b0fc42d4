"""Compiles the policy files. Of each it uses the current version, the last valid one, or none."""

from __future__ import annotations

from collections.abc import Iterator

from vm_iopolicy.policy.compile import references, sources
from vm_iopolicy.policy.compile.assembly import Assembly, SampleDomain, by_name, is_shipped
from vm_iopolicy.policy.compile.sources import Sources
from vm_iopolicy.policy.runtime import config_files
from vm_iopolicy.policy.runtime.compiled_types import Compiled, File
from vm_iopolicy.policy.runtime.problems import Invalid, InvalidCombination, Problem


class Translator:
    """Translates a file's text and caches the result. Only a new text imports a library."""

    def __init__(self, known: list[File]) -> None:
        self._known = {(file["path"], file["text"]): file for file in known}

    def __call__(self, path: str, text: str) -> File:
        if (path, text) not in self._known:
            if config_files.kind(path) == config_files.RULES:
                from vm_iopolicy.policy.compile.rules import translate
            else:
                from vm_iopolicy.policy.compile.file_assignments import translate
            self._known[path, text] = translate(path, text)
        return self._known[path, text]


class Compilation:
    """The files that are in force, and the problems of the files that were rejected."""

    def __init__(
        self, current: Sources, last_valid: dict[str, str], translate: Translator, hold_back: bool
    ) -> None:
        """With `hold_back`, an edit is rejected if it would make a domain's start be refused."""
        self.files: dict[str, File] = {}
        self.warnings: list[Problem] = []
        self._rejected: dict[str, list[Problem]] = {}
        self._errors: list[Problem] = []
        self._last_valid: dict[str, File] = {}
        self._current = dict(current)
        for path, text in last_valid.items():
            if path.rpartition("/")[0] in current:
                self._current[path] = text
            try:
                self._last_valid[path] = translate(path, text)
            except Invalid:
                continue
        for path, text in sources.read_shipped().items():
            self.files[path] = self._last_valid[path] = translate(path, text)
        self._translate_current(translate)
        self._reject_duplicate_names()
        while True:
            while self._reject_bad_references():
                pass
            self._assembly = Assembly(self.files)
            errors = list(_find_errors(self._assembly))
            if not (hold_back and self._hold_back(errors)):
                break
        self._report(errors)

    @property
    def problems(self) -> list[Problem]:
        found = []
        for path, problems in sorted(self._rejected.items()):
            in_use = path in self.files or any(other.startswith(path + "/") for other in self.files)
            found += [problem.copy(last_valid_in_use=in_use) for problem in problems]
        return found + self._errors

    def all_warnings(self) -> list[Problem]:
        """Include those that take long to find, which only `check` needs."""
        return [*self.warnings, *self._assembly.tag_conflicts(), *self._assembly.dropped_rates()]

    def valid_texts(self) -> dict[str, str]:
        return {path: file["text"] for path, file in self.files.items() if not is_shipped(path)}

    def compiled(self) -> Compiled:
        compiled = self._assembly.finish(
            {
                config_files.stem(path): path
                for path in self._rejected
                if config_files.kind(path) == config_files.DOMAINS and path not in self.files
            }
        )
        compiled["problems"] = [problem.pack() for problem in self.problems]
        return compiled

    def _translate_current(self, translate: Translator) -> None:
        for path, source in self._current.items():
            try:
                if isinstance(source, Problem):
                    raise Invalid(source)
                self.files[path] = translate(path, source)
            except Invalid as error:
                self._reject(path, *error.problems)

    def _is_changed(self, path: str) -> bool:
        return path in self.files and self.files[path] is not self._last_valid.get(path)

    def _reject(self, path: str, *problems: Problem) -> None:
        """Fall back to the file's last valid version. If that is rejected too, drop the file."""
        self._rejected.setdefault(path, list(problems))
        rejected = self.files.pop(path, None)
        if path in self._last_valid and self._last_valid[path] is not rejected:
            self.files[path] = self._last_valid[path]

    def _reject_duplicate_names(self) -> None:
        seen: dict[tuple[str, str], str] = {}
        for path in sorted(self.files, key=lambda path: (path not in self._last_valid, path)):
            if config_files.kind(path) in (
                config_files.PROFILES,
                config_files.GROUPS,
            ) and not is_shipped(path):
                first = seen.setdefault((config_files.kind(path), config_files.stem(path)), path)
                if first != path:
                    problem = Problem.of_file(path, f"has the same name as {first}", "keep one")
                    self._reject(path, problem.copy(related=[first]))

    def _reject_bad_references(self) -> bool:
        """Reject files whose profile or group is missing or loops. Return whether any was rejected.

        Profiles come first, because a profile's last valid version may satisfy its users.
        """
        known = {
            kind: by_name(self.files, kind) for kind in (config_files.PROFILES, config_files.GROUPS)
        }
        profiles = list(known[config_files.PROFILES].values())
        for path in sorted(profiles, key=lambda path: not self._is_changed(path)):
            if problem := references.loop(
                self.files[path], self.files, known[config_files.PROFILES]
            ):
                self._reject(path, problem)
                return True
            if self._reject_missing_reference(path, known):
                return True
        domains = [path for path in self.files if config_files.kind(path) == config_files.DOMAINS]
        return sum(self._reject_missing_reference(path, known) for path in domains) > 0

    def _reject_missing_reference(self, path: str, known: dict[str, dict[str, str]]) -> bool:
        """Deal with the file's first missing profile or group. Return whether there was one."""
        for reference in references.of(self.files[path]):
            kind, name, _ = reference
            if name in known[kind]:
                continue
            deleted = _path_named(self._last_valid, kind, name)
            named_before = path in self._last_valid and any(
                old[:2] == (kind, name) for old in references.of(self._last_valid[path])
            )
            if deleted and named_before and deleted not in self._rejected:
                cause = f"was removed, and {path} still names it"
                problem = Problem.of_file(deleted, cause, "put it back, or edit that file")
                self._reject(deleted, problem.copy(related=[path]))
                known[kind][name] = deleted
            else:
                broken = _path_named(self._rejected, kind, name)
                choices = list(known[kind])
                self._reject(path, references.missing(self.files[path], reference, choices, broken))
            return True
        return False

    def _hold_back(self, errors: list[tuple[SampleDomain, InvalidCombination]]) -> bool:
        """Reject the edits that caused these errors. Return whether any edit was rejected.

        The removal of a file and a change to a rule always take effect.
        """
        if not errors:
            return False
        before = self._previous_assembly()
        held: dict[str, Problem] = {}
        for sample, error in errors:
            if sample.overlap:
                continue
            try:
                had_policy = before.combine(before.files_of(sample)) is not None
            except InvalidCombination:
                continue
            # The domain had no policy to keep, and no single file is at fault. So every file stays
            # in force, and the domain's start is refused.
            if not had_policy and error.kind in (
                InvalidCombination.CONFLICT,
                InvalidCombination.INCOMPLETE,
            ):
                continue
            suspects = [path for path in error.suspects if self._is_changed(path)]
            if error.kind != InvalidCombination.CONFLICT or not suspects:
                involved = _involved_paths(self._assembly, sample) + _involved_paths(before, sample)
                suspects = (suspects or [path for path in involved if self._is_changed(path)])[:1]
            for path in suspects:
                held.setdefault(path, _attribute_to(path, _problem_for(sample, error)))
        for path, problem in held.items():
            self._reject(path, problem)
        return bool(held)

    def _previous_assembly(self) -> Assembly:
        """Return the last valid files, combined with the current rules."""
        files = {
            path: file
            for path, file in self._last_valid.items()
            if config_files.kind(path) in (config_files.PROFILES, config_files.GROUPS)
            or (config_files.kind(path) == config_files.DOMAINS and path in self.files)
        }
        files |= {path: self.files[path] for path in self._assembly.compiled["rules"]}
        while True:
            known = {
                kind: by_name(files, kind) for kind in (config_files.PROFILES, config_files.GROUPS)
            }
            complete = {
                path: file
                for path, file in files.items()
                if all(name in known[kind] for kind, name, _ in references.of(file))
            }
            if len(complete) == len(files):
                return Assembly(files)
            files = complete

    def _report(self, errors: list[tuple[SampleDomain, InvalidCombination]]) -> None:
        seen = set()
        for sample, error in errors:
            if error.message not in seen:
                seen.add(error.message)
                # A real domain that matches the glob may get the missing key from its own file.
                uncertain = sample.overlap or (
                    error.kind == InvalidCombination.INCOMPLETE and not sample.named
                )
                (self.warnings if uncertain else self._errors).append(_problem_for(sample, error))
        self.warnings += [
            Problem(*packed) for file in self.files.values() for packed in file["warnings"]
        ]


def _find_errors(assembly: Assembly) -> Iterator[tuple[SampleDomain, InvalidCombination]]:
    """Resolve the policy of each sample domain, and yield the errors."""
    outcomes: dict[object, InvalidCombination | None] = {}
    for sample in assembly.sample_domains():
        files = assembly.files_of(sample)
        combination = tuple(files.items())
        if combination not in outcomes:
            outcomes[combination] = None
            try:
                assembly.combine(files)
            except InvalidCombination as raised:
                outcomes[combination] = raised
        # A domain's own file may need its tier's: for a burst's limit, or a key that a rule asks.
        error = outcomes[combination]
        if error and not any(map(assembly.is_valid, assembly.with_each_tag(sample))):
            yield sample, error


def _involved_paths(assembly: Assembly, sample: SampleDomain) -> list[str]:
    """Return the paths of a domain's files and their profiles, highest precedence first."""
    ranks = assembly.files_of(sample)
    paths = sorted(ranks, key=ranks.__getitem__)
    return [file["path"] for path in paths for file in assembly.with_profiles(path)][::-1]


def _path_named(
    paths: dict[str, File] | dict[str, list[Problem]], kind: str, name: str
) -> str | None:
    return next(
        (p for p in paths if config_files.kind(p) == kind and config_files.stem(p) == name), None
    )


def _problem_for(sample: SampleDomain, error: InvalidCombination) -> Problem:
    problem = error.problems[0].copy()
    if config_files.stem(problem.path) != sample.name:
        problem.cause = f"for {sample.label}, {problem.cause}"
    return problem


def _attribute_to(path: str, problem: Problem) -> Problem:
    """Return the problem as one of the file at `path`, wherever it was found."""
    if problem.path == path:
        return problem
    place = f"{problem.path}:{problem.line}:{problem.column}"
    cause = f"conflicts with {place}: {problem.cause}"
    return Problem(path, 0, 0, cause, problem.excerpt, problem.hint)
