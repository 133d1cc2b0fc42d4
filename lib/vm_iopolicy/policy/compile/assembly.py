"""Builds a policy set from valid files, and makes up the sample domains on which to test it."""

from __future__ import annotations

import hashlib
import itertools
import json
import marshal
from collections.abc import Iterator
from typing import Any, NamedTuple

from vm_iopolicy.policy.runtime import config_files, patterns, policy_set
from vm_iopolicy.policy.runtime.compiled_types import Compiled, File, Rank, Violation
from vm_iopolicy.policy.runtime.policy_set import PolicySet

# At most this many pairs of globs are tested for a domain that matches both.
MAX_OVERLAPS = 500


class SampleDomain(NamedTuple):
    """A domain that a file names, or a made-up domain that matches a file's glob."""

    label: str
    name: str
    uuid: str | None = None
    globs_only: bool = False
    # Whether it stands for a name that matches two globs at once. There may be no such domain.
    overlap: bool = False

    @property
    def named(self) -> bool:
        return not self.globs_only and not self.uuid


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
                else:
                    self.compiled["names"].setdefault(pattern, []).append((path, rank))

    def sample_domains(self) -> Iterator[SampleDomain]:
        for name in self.compiled["names"]:
            if patterns.is_uuid(name):
                yield SampleDomain(name, patterns.sample_name("*"), name)
            else:
                yield SampleDomain(repr(name), name)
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
        return self.matching(sample.name, sample.uuid, sample.globs_only)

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
    return [file["path"], file["patterns"], file["profile"] and file["profile"][0], assignments]
