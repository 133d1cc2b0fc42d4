"""Holds all the policy files in force, and resolves the policy of a domain from them.

Every hook imports this module. What only a domain with a policy needs is imported where it is used.
"""

from __future__ import annotations

import marshal

from vm_iopolicy.policy.overrides.records import in_force
from vm_iopolicy.policy.runtime import patterns
from vm_iopolicy.policy.runtime.problems import InvalidCombination, Problem
from vm_iopolicy.util.errors import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from vm_iopolicy.policy.overrides.records import Override
    from vm_iopolicy.policy.runtime.compiled_types import Compiled, File, Rank, Violation
    from vm_iopolicy.policy.runtime.glob_index import GlobIndex
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import GroupIo, HostSettings

    # Takes the text of each rule by its path, and a policy's document.
    RuleChecker = Callable[[dict[str, str], dict[str, Any]], list[Violation]]
    FilesByGlob = dict[str, list[tuple[str, Rank]]]

# A hook looks up only a few names, and for those it is faster to try every glob than to index them.
SCANS_BEFORE_INDEX = 10


def empty() -> Compiled:
    return {
        "bodies": b"",
        "files": {},
        "names": {},
        "globs": [],
        "profiles": {},
        "groups": {},
        "rules": [],
        "verdicts": marshal.dumps({}),
        "blocked": {},
        "host": {},
        "problems": [],
        "waiting": False,
        "generation": "",
    }


def read_file(compiled: Compiled, path: str) -> File:
    start, end = compiled["files"][path]
    file: File = marshal.loads(compiled["bodies"][start:end])
    return file


class PolicySet:
    def __init__(
        self,
        compiled: Compiled,
        check_rules: RuleChecker,
        find_migrated: Callable[[str], PolicySet | None] = lambda _: None,
        overrides_of: Callable[[str], list[Override]] = lambda _: [],
    ) -> None:
        """`find_migrated` returns the policy files that came with a domain from another host."""
        self.compiled = compiled
        self._check_rules = check_rules
        self._find_migrated = find_migrated
        self._overrides_of = overrides_of
        host: Any = compiled["host"]
        self.host: HostSettings = host
        self.problems = [Problem(*packed) for packed in compiled["problems"]]
        self.waiting = compiled["waiting"]
        self.generation = compiled["generation"]
        self._files: dict[str, File] = {}
        self._scans = 0
        self._index: tuple[GlobIndex, FilesByGlob] | None = None
        self._violations: dict[str, list[Violation]] | None = None

    def concerns(self, name: str, uuid: str | None) -> bool:
        """Return whether the domain has a policy file or an override."""
        return self.has_files(name, uuid) or bool(self._overrides_of(name))

    def has_files(self, name: str, uuid: str | None) -> bool:
        """Return whether a file matches the domain, counting files from a migration."""
        return self.has_local_files(name, uuid) or self._find_migrated(name) is not None

    def has_local_files(self, name: str, uuid: str | None) -> bool:
        """Return whether a file in this host's config directory matches the domain."""
        return name in self.compiled["blocked"] or bool(self.matching(name, uuid))

    def resolve(self, name: str, uuid: str | None, reverted: bool = False) -> Policy | None:
        """Return the domain's policy, or None if it has neither a file nor an override.

        Raises Refused if its files are invalid. On a `reverted` domain, only overrides apply.
        """
        base = None if reverted else self.resolve_files(name, uuid)
        return self.overlay(base, in_force(self._overrides_of(name)))

    def overlay(
        self, base: Policy | None, overrides: list[Override], overrides_win: bool = True
    ) -> Policy | None:
        """Return `base` with the overrides applied.

        The rules are not checked here. That needs jsonschema, and `vm-iopolicy override` did it.
        """
        if not overrides:
            return base
        from vm_iopolicy.policy.runtime import layering
        from vm_iopolicy.policy.runtime.resolved import Policy

        latest = {override.key: override for override in overrides}
        layers = [
            layering.override_layer(override)
            for override in overrides
            if latest[override.key] is override and not self.lacks_group(override)
        ]
        if base:
            return Policy(base.layers, base.group_file, layers, overrides_win)
        return Policy([], self._group_file, layers, overrides_win)

    def lacks_group(self, override: Override) -> bool:
        named = (value for _, _, key, value in override.assignments if key == "group" and value)
        return any(group not in self.compiled["groups"] for group in named)

    def resolve_valid_part(self, name: str, uuid: str | None) -> Policy | None:
        """Return the policy from the domain's files, or as much of it as is valid.

        If the files do not combine, the most specific ones are left out until the others do.
        """
        try:
            return self.resolve_files(name, uuid)
        except Refused:
            matching = self.matching(name, uuid)
        for highest in sorted(set(matching.values()), reverse=True):
            lower = {path: rank for path, rank in matching.items() if rank <= highest}
            try:
                return self._layered(lower, None)
            except InvalidCombination:
                continue
        return None

    def keys_over_invalid_files(
        self, name: str, uuid: str | None, valid: Policy | None, overrides: list[Override]
    ) -> list[str]:
        """Return the keys of the overrides whose setting is also in a file that `valid` omits."""
        from vm_iopolicy.policy.overrides.partial_limits import INSIDE

        kept = valid.files if valid else []
        left_out = (path for path in self.matching(name, uuid) if path not in kept)
        files = (file for path in left_out for file in self.with_profiles(path))
        named = {(item[0], item[2]) for file in files for item in file["assignments"]}
        return [
            override.key
            for override in overrides
            if any(
                (section, key.partition(INSIDE)[0]) in named
                for section, _, key, _ in override.assignments
            )
        ]

    def resolve_best_effort(self, name: str, uuid: str | None) -> Policy | None:
        """Resolve what is valid. During a pause, a domain may start although its files are not."""
        return self.overlay(self.resolve_valid_part(name, uuid), in_force(self._overrides_of(name)))

    def resolve_files(self, name: str, uuid: str | None) -> Policy | None:
        """Return the domain's policy without overrides. Raises Refused if a file is invalid."""
        if path := self.compiled["blocked"].get(name):
            problems = (problem for problem in self.problems if problem.path == path)
            raise Refused("\n".join(map(str, problems)))
        matching = self.matching(name, uuid)
        if not matching and (migrated := self._find_migrated(name)):
            policy = migrated.combine(migrated.matching(name, uuid), groups=self)
            if not policy and migrated.problems:
                raise Refused("\n".join(map(str, migrated.problems)))
            return policy
        return self.combine(matching)

    def group(self, name: str) -> GroupIo:
        from vm_iopolicy.policy.runtime.resolved import group_settings

        return group_settings(self._group_file(name))

    def unmatched(self, domains: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Return the path and pattern of each `match` that fits none of these names and UUIDs."""
        keys = {key for name, uuid in domains for key in _lookup_keys(name, uuid)}
        names = [
            (path, name)
            for name, files in self.compiled["names"].items()
            if name not in keys
            for path, _ in files
        ]
        used = {glob for name, _ in domains for glob, _, _ in self._matching_globs(name)} | {"*"}
        globs = [(path, glob) for _, glob, path, _ in self.compiled["globs"] if glob not in used]
        return sorted(names + globs)

    def matching(self, name: str, uuid: str | None, globs_only: bool = False) -> dict[str, Rank]:
        """Return the path of each matching file, with the rank of its most specific match."""
        found = [(path, rank) for _, path, rank in self._matching_globs(name)]
        for key in () if globs_only else _lookup_keys(name, uuid):
            found += self.compiled["names"].get(key, ())
        return dict(sorted(found))

    def _matching_globs(self, name: str) -> list[tuple[str, str, Rank]]:
        """Return each glob that matches the name, with the path of its file and its rank."""
        if self._scans < SCANS_BEFORE_INDEX:
            self._scans += 1
            return [
                (glob, path, rank)
                for prefix, glob, path, rank in self.compiled["globs"]
                if name.startswith(prefix) and patterns.matches(glob, name)
            ]
        index, files = self._index = self._index or self._build_index()
        return [(glob, path, rank) for glob in index.matching(name) for path, rank in files[glob]]

    def _build_index(self) -> tuple[GlobIndex, FilesByGlob]:
        from vm_iopolicy.policy.runtime.glob_index import GlobIndex

        files: FilesByGlob = {}
        for _, glob, path, rank in self.compiled["globs"]:
            files.setdefault(glob, []).append((path, rank))
        return GlobIndex(files), files

    def combine(self, matching: dict[str, Rank], groups: PolicySet | None = None) -> Policy | None:
        """Combine the matching files and check the rules.

        If the policy set `groups` has the domain's group too, its version of the group is used.
        """
        if not matching:
            return None
        policy = self._layered(matching, groups)
        if self.compiled["rules"]:
            self._enforce_rules(policy)
        return policy

    def _layered(self, matching: dict[str, Rank], groups: PolicySet | None) -> Policy:
        from vm_iopolicy.policy.runtime import layering
        from vm_iopolicy.policy.runtime.resolved import Policy

        by_rank: dict[Rank, list[list[File]]] = {}
        for path, rank in matching.items():
            by_rank.setdefault(rank, []).append(self.with_profiles(path))
        layers = []
        for _, equals in sorted(by_rank.items()):
            if len(equals) > 1:
                layering.check_conflicts(equals)
            layers += [file for files in equals for file in files]

        def group_file(group: str) -> File:
            owner = groups if groups and group in groups.compiled["groups"] else self
            return owner._group_file(group)

        return Policy(layers, group_file)

    def _group_file(self, group: str) -> File:
        return self.file(self.compiled["groups"][group])

    def file(self, path: str) -> File:
        if path not in self._files:
            self._files[path] = read_file(self.compiled, path)
        return self._files[path]

    def with_profiles(self, path: str) -> list[File]:
        """Return the profiles that a file includes, lowest first, and then the file itself."""
        layers = [self.file(path)]
        while profile := layers[-1]["profile"]:
            layers.append(self.file(self.compiled["profiles"][profile[0]]))
        return layers[::-1]

    @property
    def violations(self) -> dict[str, list[Violation]]:
        """The results of the rule checks so far, by the repr of the policy's document."""
        if self._violations is None:
            self._violations = marshal.loads(self.compiled["verdicts"])
        return self._violations

    def rules(self) -> dict[str, str]:
        return {path: self.file(path)["text"] for path in self.compiled["rules"]}

    def _enforce_rules(self, policy: Policy) -> None:
        document = policy.document()
        key = repr(document)
        if key not in self.violations:
            self.violations[key] = self._check_rules(self.rules(), document)
        if not self.violations[key]:
            return
        rule, keys, _, hint, missing = violation = self.violations[key][0]
        cause, highest = describe(violation), policy.layers[-1]
        entry = None if missing else policy.entry_at(keys)
        if entry:
            problem = entry.problem(cause, hint).copy(related=[rule])
            raise InvalidCombination(InvalidCombination.FORBIDDEN, problem, [entry.file["path"]])
        problem = Problem.at(highest["path"], highest["text"], (1, 1), cause, hint)
        raise InvalidCombination(InvalidCombination.INCOMPLETE, problem.copy(related=[rule]), [])


def describe(violation: Violation) -> str:
    rule, keys, cause, *_ = violation
    return f"{'.'.join(keys) or 'the policy'} breaks the rule {rule}: {cause}"


def _lookup_keys(name: str, uuid: str | None) -> list[str]:
    return [name.lower() if patterns.is_uuid(name) else name, (uuid or "").lower()]
