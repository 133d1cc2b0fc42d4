"""Which version of each file is in force: the current one, the last valid one, or none."""

from __future__ import annotations

from collections.abc import Iterator

from vm_iopolicy.policy.compile import references, sources
from vm_iopolicy.policy.compile.assembly import Assembly, Probe, by_name, is_shipped
from vm_iopolicy.policy.compile.sources import Sources
from vm_iopolicy.policy.runtime import layout
from vm_iopolicy.policy.runtime.compiled import Compiled, File
from vm_iopolicy.policy.runtime.problems import Fault, Invalid, Problem


class Translator:
    """Remembers its work, and imports a library only for a file that it has not seen."""

    def __init__(self, known: list[File]) -> None:
        self._known = {(file["path"], file["text"]): file for file in known}

    def __call__(self, path: str, text: str) -> File:
        if (path, text) not in self._known:
            if layout.kind(path) == layout.RULES:
                from vm_iopolicy.policy.compile.rules import translate
            else:
                from vm_iopolicy.policy.compile.translation import translate
            self._known[path, text] = translate(path, text)
        return self._known[path, text]


class Compilation:
    def __init__(
        self, current: Sources, last_valid: dict[str, str], translate: Translator, hold_back: bool
    ) -> None:
        """With `hold_back`, an edit that would get a domain refused counts as a broken file."""
        self.files: dict[str, File] = {}
        self.warnings: list[Problem] = []
        self._rejected: dict[str, list[Problem]] = {}
        self._faults: list[Problem] = []
        self._old: dict[str, File] = {}
        self._current = dict(current)
        for path, text in last_valid.items():
            if path.rpartition("/")[0] in current:
                self._current[path] = text
            try:
                self._old[path] = translate(path, text)
            except Invalid:
                continue
        for path, text in sources.read_shipped().items():
            self.files[path] = self._old[path] = translate(path, text)
        self._translate_current(translate)
        self._reject_namesakes()
        while True:
            while self._mend_references():
                pass
            self._assembly = Assembly(self.files)
            faults = list(_faults(self._assembly))
            if not (hold_back and self._hold_back(faults)):
                break
        self._report(faults)

    @property
    def problems(self) -> list[Problem]:
        found = []
        for path, problems in sorted(self._rejected.items()):
            in_use = path in self.files or any(each.startswith(path + "/") for each in self.files)
            found += [Problem(*problem.pack()[:-1], in_use) for problem in problems]
        return found + self._faults

    def valid_texts(self) -> dict[str, str]:
        return {path: file["text"] for path, file in self.files.items() if not is_shipped(path)}

    def compiled(self) -> Compiled:
        compiled = self._assembly.finish(
            {
                layout.stem(path): path
                for path in self._rejected
                if layout.kind(path) == layout.DOMAINS and path not in self.files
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
        return path in self.files and self.files[path] is not self._old.get(path)

    def _reject(self, path: str, *problems: Problem) -> None:
        """Steps back to the last valid version, or from there to none."""
        self._rejected.setdefault(path, list(problems))
        rejected = self.files.pop(path, None)
        if path in self._old and self._old[path] is not rejected:
            self.files[path] = self._old[path]

    def _reject_namesakes(self) -> None:
        seen: dict[tuple[str, str], str] = {}
        for path in sorted(self.files, key=lambda path: (path not in self._old, path)):
            if layout.kind(path) in (layout.PROFILES, layout.GROUPS) and not is_shipped(path):
                first = seen.setdefault((layout.kind(path), layout.stem(path)), path)
                if first != path:
                    self._reject(
                        path, Problem.of_file(path, f"has the name of {first}", "keep one")
                    )

    def _mend_references(self) -> bool:
        """Whether anything had to change. Profiles go first: their users may then be sound."""
        known = {kind: by_name(self.files, kind) for kind in (layout.PROFILES, layout.GROUPS)}
        profiles = list(known[layout.PROFILES].values())
        for path in sorted(profiles, key=lambda path: not self._is_changed(path)):
            if problem := references.loop(self.files[path], self.files, known[layout.PROFILES]):
                self._reject(path, problem)
                return True
            if self._mend(path, known):
                return True
        domains = [path for path in self.files if layout.kind(path) == layout.DOMAINS]
        return sum(self._mend(path, known) for path in domains) > 0

    def _mend(self, path: str, known: dict[str, dict[str, str]]) -> bool:
        for reference in references.of(self.files[path]):
            kind, name, _ = reference
            if name in known[kind]:
                continue
            deleted = _named(self._old, kind, name)
            named_before = path in self._old and any(
                each[:2] == (kind, name) for each in references.of(self._old[path])
            )
            if deleted and named_before and deleted not in self._rejected:
                cause = f"was removed, and {path} still names it"
                self._reject(deleted, Problem.of_file(deleted, cause, "put it back, or edit that"))
                known[kind][name] = deleted
            else:
                broken = _named(self._rejected, kind, name)
                choices = list(known[kind])
                self._reject(path, references.missing(self.files[path], reference, choices, broken))
            return True
        return False

    def _hold_back(self, faults: list[tuple[Probe, Fault]]) -> bool:
        """Whether any edit was held back. Removals and rules always take effect."""
        if not faults:
            return False
        before = self._before()
        held: dict[str, Problem] = {}
        for probe, fault in faults:
            if probe.overlap:
                continue
            try:
                had_policy = before.combine(before.files_of(probe)) is not None
            except Fault:
                continue
            # With nothing to protect and no one file to blame, the domain's start is refused.
            if not had_policy and fault.kind in (Fault.CONFLICT, Fault.INCOMPLETE):
                continue
            culprits = [path for path in fault.culprits if self._is_changed(path)]
            if fault.kind != Fault.CONFLICT or not culprits:
                involved = _involved(self._assembly, probe) + _involved(before, probe)
                culprits = (culprits or [path for path in involved if self._is_changed(path)])[:1]
            for path in culprits:
                held.setdefault(path, _blame(path, _for(probe, fault)))
        for path, problem in held.items():
            self._reject(path, problem)
        return bool(held)

    def _before(self) -> Assembly:
        """The last valid files under the current rules."""
        files = {
            path: file
            for path, file in self._old.items()
            if layout.kind(path) in (layout.PROFILES, layout.GROUPS)
            or (layout.kind(path) == layout.DOMAINS and path in self.files)
        }
        files |= {path: self.files[path] for path in self._assembly.compiled["rules"]}
        while True:
            known = {kind: by_name(files, kind) for kind in (layout.PROFILES, layout.GROUPS)}
            sound = {
                path: file
                for path, file in files.items()
                if all(name in known[kind] for kind, name, _ in references.of(file))
            }
            if len(sound) == len(files):
                return Assembly(files)
            files = sound

    def _report(self, faults: list[tuple[Probe, Fault]]) -> None:
        seen = set()
        for probe, fault in faults:
            if fault.message not in seen:
                seen.add(fault.message)
                # Each real domain behind a glob may have a file of its own that adds the rest.
                uncertain = probe.overlap or (fault.kind == Fault.INCOMPLETE and not probe.named)
                (self.warnings if uncertain else self._faults).append(_for(probe, fault))
        self.warnings += [Problem(*each) for f in self.files.values() for each in f["warnings"]]


def _faults(assembly: Assembly) -> Iterator[tuple[Probe, Fault]]:
    outcomes: dict[object, Fault | None] = {}
    for probe in assembly.probes():
        files = assembly.files_of(probe)
        mix = tuple(files.items())
        if mix not in outcomes:
            outcomes[mix] = None
            try:
                assembly.combine(files)
            except Fault as error:
                outcomes[mix] = error
        if fault := outcomes[mix]:
            yield probe, fault


def _involved(assembly: Assembly, probe: Probe) -> list[str]:
    """The paths of a domain's files and their profiles, highest first."""
    ranks = assembly.files_of(probe)
    paths = sorted(ranks, key=ranks.__getitem__)
    return [file["path"] for path in paths for file in assembly.with_profiles(path)][::-1]


def _named(paths: dict[str, File] | dict[str, list[Problem]], kind: str, name: str) -> str | None:
    return next((p for p in paths if layout.kind(p) == kind and layout.stem(p) == name), None)


def _for(probe: Probe, fault: Fault) -> Problem:
    problem = Problem(*fault.problems[0].pack())
    if layout.stem(problem.path) != probe.name:
        problem.cause = f"for {probe.label}, {problem.cause}"
    return problem


def _blame(path: str, problem: Problem) -> Problem:
    if problem.path == path:
        return problem
    place = f"{problem.path}:{problem.line}:{problem.column}"
    cause = f"does not fit with {place}: {problem.cause}"
    return Problem(path, 0, 0, cause, problem.excerpt, problem.hint)
