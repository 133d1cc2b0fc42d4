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
    from vm_iopolicy.policy.runtime.domain_id import DomainId
    from vm_iopolicy.policy.runtime.glob_index import GlobIndex
    from vm_iopolicy.policy.runtime.resolved import Policy
    from vm_iopolicy.policy.runtime.setting_types import GroupIo, HostSettings

    # Takes the text of each rule by its path, and a policy's document.
    RuleChecker = Callable[[dict[str, str], dict[str, Any]], list[Violation]]
    FilesByGlob = dict[str, list[tuple[str, Rank]]]

# A hook looks up only a few names, and for those it is faster to try every glob than to index them.
SCANS_BEFORE_INDEX = 10
# In reports, the pattern of a match by tag is the tag with this before it.
TAGGED = "tagged "


def empty() -> Compiled:
    return {
        "bodies": b"",
        "files": {},
        "names": {},
        "tags": {},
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
        group_overrides_of: Callable[[str], list[Override]] = lambda _: [],
    ) -> None:
        """`find_migrated` returns the policy files that came with a domain from another host.

        `overrides_of` returns all of a domain's overrides, and `group_overrides_of` those of a
        group that are in force.
        """
        self.compiled = compiled
        self._check_rules = check_rules
        self._find_migrated = find_migrated
        self._overrides_of = overrides_of
        self._group_overrides_of = group_overrides_of
        host: Any = compiled["host"]
        self.host: HostSettings = host
        self.problems = [Problem(*packed) for packed in compiled["problems"]]
        self.waiting = compiled["waiting"]
        self.generation = compiled["generation"]
        self._files: dict[str, File] = {}
        self._scans = 0
        self._index: tuple[GlobIndex, FilesByGlob] | None = None
        self._violations: dict[str, list[Violation]] | None = None

    def concerns(self, domain: DomainId) -> bool:
        """Return whether the domain has a policy file or an override."""
        try:
            return self.has_files(domain) or bool(self._overrides_of(domain.name))
        except Refused:
            return True  # Its tags cannot be read, which resolving its policy will report.

    def has_files(self, domain: DomainId) -> bool:
        """Return whether a file matches the domain, counting files from a migration."""
        return self.has_local_files(domain) or self._find_migrated(domain.name) is not None

    def has_local_files(self, domain: DomainId) -> bool:
        """Return whether a file in this host's config directory matches the domain."""
        return bool(self._never_valid_file(domain) or self.matching(domain))

    def _never_valid_file(self, domain: DomainId) -> str | None:
        """What such a file matches is unknown, so its name is taken for a domain's or a tag."""
        blocked = self.compiled["blocked"]
        names = (domain.name, *domain.tags()) if blocked else ()
        return next((blocked[name] for name in names if name in blocked), None)

    def resolve(self, domain: DomainId, reverted: bool = False) -> Policy | None:
        """Return the domain's policy, or None if it has neither a file nor an override.

        Raises Refused if its files are invalid. On a `reverted` domain, only overrides apply.
        """
        base = None if reverted else self.resolve_files(domain)
        return self.overlay(base, in_force(self._overrides_of(domain.name)))

    def overlay(
        self, base: Policy | None, overrides: list[Override], overrides_win: bool = True
    ) -> Policy | None:
        """Return `base` with the overrides applied.

        The rules are not checked here. That needs jsonschema, and `vm-iopolicy override` did it.
        """
        if not overrides:
            return base
        from vm_iopolicy.policy.runtime.resolved import Policy

        layers = self._override_layers(overrides)
        if base:
            return Policy(base.layers, base.group_layers, layers, overrides_win)
        return Policy([], self._group_layers, layers, overrides_win)

    def _override_layers(self, overrides: list[Override]) -> list[File]:
        """A profile comes first, so that it does not undo an override of a single key."""
        from vm_iopolicy.policy.runtime import layering

        latest = {override.key: override for override in overrides}
        return [
            layering.override_layer(override)
            for override in sorted(overrides, key=lambda override: not override.is_profile)
            if latest[override.key] is override and not self.lacks_group(override)
        ]

    def with_group_overrides(self, group: str, overrides: list[Override]) -> PolicySet:
        """Return a copy in which the group has these overrides, even if they have ended."""

        def of_group(name: str) -> list[Override]:
            return overrides if name == group else self._group_overrides_of(name)

        return PolicySet(
            self.compiled, self._check_rules, self._find_migrated, self._overrides_of, of_group
        )

    def lacks_group(self, override: Override) -> bool:
        named = (value for _, _, key, value in override.assignments if key == "group" and value)
        return any(group not in self.compiled["groups"] for group in named)

    def resolve_valid_part(self, domain: DomainId) -> Policy | None:
        """Return the policy from the domain's files, or as much of it as is valid.

        If the files do not combine, the most specific ones are left out until the others do.
        """
        try:
            return self.resolve_files(domain)
        except Refused:
            matching = self.matching(domain)
        for highest in sorted(set(matching.values()), reverse=True):
            lower = {path: rank for path, rank in matching.items() if rank <= highest}
            try:
                return self._layered(lower, None)
            except InvalidCombination:
                continue
        return None

    def keys_over_invalid_files(
        self, domain: DomainId, valid: Policy | None, overrides: list[Override]
    ) -> list[str]:
        """Return the keys of the overrides whose setting is also in a file that `valid` omits."""
        from vm_iopolicy.policy.overrides.partial_limits import INSIDE

        kept = valid.files if valid else []
        left_out = (path for path in self.matching(domain) if path not in kept)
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

    def resolve_best_effort(self, domain: DomainId) -> Policy | None:
        """Resolve what is valid. During a pause, a domain may start although its files are not."""
        return self.overlay(
            self.resolve_valid_part(domain), in_force(self._overrides_of(domain.name))
        )

    def resolve_files(self, domain: DomainId) -> Policy | None:
        """Return the domain's policy without overrides. Raises Refused if a file is invalid."""
        if path := self._never_valid_file(domain):
            problems = (problem for problem in self.problems if problem.path == path)
            raise Refused("\n".join(map(str, problems)))
        matching = self.matching(domain)
        if not matching and (migrated := self._find_migrated(domain.name)):
            policy = migrated.combine(migrated.matching(domain), groups=self)
            if not policy and migrated.problems:
                raise Refused("\n".join(map(str, migrated.problems)))
            return policy
        return self.combine(matching)

    def group(self, name: str) -> GroupIo:
        from vm_iopolicy.policy.runtime.resolved import group_settings

        return group_settings(self._group_layers(name))

    def check_group(self, name: str) -> None:
        """Raise Refused if the group's overrides make its settings contradict each other."""
        from vm_iopolicy.policy.runtime import contradictions, layering

        entries = layering.scope_entries(self._group_layers(name), layering.DOMAIN)
        contradictions.check(layering.present(entries))

    def unmatched(self, domains: list[DomainId]) -> list[tuple[str, str]]:
        """Return the path and the pattern of each `match` that fits none of these domains."""
        every = {
            (path, name) for name, files in self.compiled["names"].items() for path, _ in files
        }
        every |= {(path, glob) for _, glob, path, _ in self.compiled["globs"] if glob != "*"}
        tags = self.compiled["tags"]
        every |= {(path, TAGGED + tag) for tag in tags for path in tags[tag]}
        used = {(path, pattern) for each in domains for pattern, path, _ in self.matches(each)}
        return sorted(every - used)

    def has_pattern(self, path: str, pattern: str) -> bool:
        """Whether the file is in force, and has this pattern as `matches` gives it."""
        own = self.file(path)["patterns"] if path in self.compiled["files"] else []
        return any(pattern == TAGGED * (rank[0] == patterns.TAG) + name for name, rank in own)

    def matching(self, domain: DomainId, globs_only: bool = False) -> dict[str, Rank]:
        """Return the path of each matching file, with the rank of its most specific match."""
        found = self._matching_globs(domain.name) if globs_only else self.matches(domain)
        return dict(sorted((path, rank) for _, path, rank in found))

    def matches(self, domain: DomainId) -> list[tuple[str, str, Rank]]:
        """Return each pattern that the domain matches, with the path of its file and its rank."""
        name, names, tags = domain.name, self.compiled["names"], self.compiled["tags"]
        found = self._matching_globs(name)
        for tag in domain.tags() if tags else ():
            found += [(TAGGED + tag, path, (patterns.TAG, 0)) for path in tags.get(tag, ())]
        for key in (name.lower() if patterns.is_uuid(name) else name, (domain.uuid or "").lower()):
            found += [(key, path, rank) for path, rank in names.get(key, ())]
        return found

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

        def group_layers(group: str) -> list[File]:
            owner = groups if groups and group in groups.compiled["groups"] else self
            return owner._group_layers(group)

        return Policy(layers, group_layers)

    def _group_layers(self, group: str) -> list[File]:
        """Return the group's file, and then its overrides."""
        overrides = self._override_layers(self._group_overrides_of(group))
        return [self.file(self.compiled["groups"][group]), *overrides]

    def file(self, path: str) -> File:
        if path not in self._files:
            self._files[path] = read_file(self.compiled, path)
        return self._files[path]

    def with_profiles(self, path: str) -> list[File]:
        """Return the profiles that a file includes, lowest first, and then the file itself."""
        file = self.file(path)
        return [*self.profile_layers([name for name, _ in file["profiles"]]), file]

    def profile_layers(self, names: list[str]) -> list[File]:
        """Return these profiles in order, each after those that it includes.

        A profile that several include comes only before the first, so that it undoes none of them.
        """
        layers: list[File] = []
        seen: set[str] = set()
        for listed in names:
            seen.discard(listed)
            stack = [(listed, False)]
            while stack:
                name, is_expanded = stack.pop()
                file = self.file(self.compiled["profiles"][name])
                if is_expanded:
                    layers.append(file)
                elif name not in seen:
                    seen.add(name)
                    stack += [(name, True), *((each, False) for each, _ in file["profiles"][::-1])]
        return layers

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
