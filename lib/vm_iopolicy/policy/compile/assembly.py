"""Builds a policy set from valid files, and makes up the sample domains on which to test it."""

from __future__ import annotations

import hashlib
import itertools
import json
import marshal
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from vm_iopolicy.policy.runtime import config_files, patterns, policy_set
from vm_iopolicy.policy.runtime.compiled_types import Compiled, File, Rank, Violation
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.policy.runtime.policy_set import PolicySet
from vm_iopolicy.policy.runtime.problems import InvalidCombination, Problem

# At most this many pairs of globs are tested for a domain that matches both.
MAX_OVERLAPS = 500


class SampleDomain(NamedTuple):
    """A domain that a file names, or a made-up domain that matches a file's glob or tag."""

    label: str
    name: str
    uuid: str | None = None
    globs_only: bool = False
    # Whether it stands for a name that matches two globs at once. There may be no such domain.
    overlap: bool = False
    tags: tuple[str, ...] = ()

    @property
    def named(self) -> bool:
        return not (self.globs_only or self.uuid or self.tags)


class Assembly(PolicySet):
    """A policy set under construction. `files` must include each profile and group they name."""

    def __init__(self, files: dict[str, File]) -> None:
        super().__init__(policy_set.empty(), _check_rules)
        self._files = files
        self.compiled["profiles"] = by_name(files, config_files.PROFILES)
        self.compiled["groups"] = by_name(files, config_files.GROUPS)
        for path, file in sorted(files.items()):
            kind = config_files.kind(path)
            if kind == config_files.RULES:
                self.compiled["rules"].append(path)
            elif kind == config_files.HOST:
                self.compiled["host"] = host_settings(file)
            for pattern, rank in file["patterns"]:
                if rank[0] <= patterns.GLOB:
                    self.compiled["globs"].append((patterns.prefix(pattern), pattern, path, rank))
                elif rank[0] == patterns.TAG:
                    self.compiled["tags"].setdefault(pattern, []).append(path)
                else:
                    self.compiled["names"].setdefault(pattern, []).append((path, rank))

    def sample_domains(self) -> Iterator[SampleDomain]:
        for name in self.compiled["names"]:
            if patterns.is_uuid(name):
                yield SampleDomain(name, patterns.sample_name("*"), name)
            else:
                yield SampleDomain(repr(name), name)
        for tag in self.compiled["tags"]:
            yield SampleDomain(f"a domain tagged {tag}", patterns.sample_name("*"), tags=(tag,))
        globs = {glob: patterns.sample_name(glob) for _, glob, _, _ in self.compiled["globs"]}
        for glob, name in globs.items():
            yield SampleDomain(f"a domain that matches {glob!r}", name, globs_only=True)
        heads = [glob for glob in globs if glob.endswith("*") and glob != "*"]
        tails = [glob for glob in globs if glob.startswith("*") and glob != "*"]
        for head, tail in itertools.islice(itertools.product(heads, tails), MAX_OVERLAPS):
            if head != tail:
                label = f"a domain that matches {head!r} and {tail!r}"
                yield SampleDomain(label, globs[head] + globs[tail], globs_only=True, overlap=True)

    def files_of(self, sample: SampleDomain) -> dict[str, Rank]:
        domain = DomainId(sample.name, sample.uuid, lambda: sample.tags)
        return self.matching(domain, sample.globs_only)

    def with_each_tag(self, sample: SampleDomain) -> Iterator[SampleDomain]:
        """The files do not tell which tags a domain has, so it is tried with each."""
        for tag in () if sample.globs_only or sample.tags else self.compiled["tags"]:
            yield sample._replace(label=f"{sample.label} with the tag {tag}", tags=(tag,))

    def is_valid(self, sample: SampleDomain) -> bool:
        try:
            self.combine(self.files_of(sample))
        except InvalidCombination:
            return False
        return True

    def tag_conflicts(self) -> Iterator[Problem]:
        """Yield a warning for each domain whose own file is valid only with some of the tags."""
        for sample in (each for each in self.sample_domains() if each.named):
            variants = [sample, *self.with_each_tag(sample)]
            for variant in variants if len(variants) > 1 else ():
                try:
                    self.combine(self.files_of(variant))
                except InvalidCombination as error:
                    problem = error.problems[0].copy()
                    label = variant.label if variant.tags else f"{variant.label} without a tag"
                    problem.cause = f"{label} would be refused: {problem.cause}"
                    yield problem
                    break

    def dropped_rates(self) -> Iterator[Problem]:
        """Yield one warning for each rate that a limit takes away from another file's."""
        seen = set()
        for sample in (each for each in self.sample_domains() if not each.overlap):
            for variant in (sample, *self.with_each_tag(sample)):
                policy = None
                with suppress(InvalidCombination):
                    policy = self.combine(self.files_of(variant))
                for problem in policy.dropped_rates() if policy else ():
                    if (key := (problem.path, problem.line, problem.hint)) not in seen:
                        seen.add(key)
                        problem.cause = f"for {variant.label}, {problem.cause}"
                        yield problem

    def finish(self, blocked: dict[str, str]) -> Compiled:
        """Return the compiled policy. `blocked` has the domains whose file was never valid."""
        bodies = bytearray()
        for path, file in self._files.items():
            start = len(bodies)
            bodies += marshal.dumps(dict(file))
            self.compiled["files"][path] = start, len(bodies)
        self.compiled["bodies"] = bytes(bodies)
        self.compiled["verdicts"] = marshal.dumps(self.violations)
        self.compiled["blocked"] = blocked
        meaning = [sorted(blocked), *(_meaning(file) for _, file in sorted(self._files.items()))]
        self.compiled["generation"] = hashlib.sha256(json.dumps(meaning).encode()).hexdigest()[:16]
        return self.compiled


def by_name(files: dict[str, File], kind: str) -> dict[str, str]:
    """Return the paths of one kind of file, by name. A local file replaces a shipped one."""
    paths = sorted((path for path in files if config_files.kind(path) == kind), key=is_shipped)
    return {config_files.stem(path): path for path in reversed(paths)}


def is_shipped(path: str) -> bool:
    return path.startswith(config_files.SHIPPED + "/")


def host_settings(file: File) -> dict[str, Any]:
    return {key: value for _, _, key, value, _ in file["assignments"]}


def _check_rules(texts: dict[str, str], document: dict[str, Any]) -> list[Violation]:
    # jsonschema is slow to import, and most hosts have no rules.
    from vm_iopolicy.policy.compile import rules

    return rules.first_violation(texts, document)


def _meaning(file: File) -> list[Any]:
    """Return the file's content without the parts that a comment or a moved line can change."""
    if config_files.kind(file["path"]) == config_files.RULES:
        return [file["path"], json.loads(file["text"])]
    assignments = sorted((entry[:4] for entry in file["assignments"]), key=lambda entry: entry[0])
    return [file["path"], file["patterns"], [name for name, _ in file["profiles"]], assignments]
