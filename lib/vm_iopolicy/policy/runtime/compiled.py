"""The shapes of compiled policy, all of which marshal can hold. Imported for type checking only."""

from __future__ import annotations

from typing import Any, TypedDict

# A line and a column, both from 1.
Position = tuple[int, int]
# Section, selector, key, value and position. The section is disks, network, or empty for the domain
# itself. An empty selector means every device, CD-ROMs too. A value of None removes the key.
Assignment = tuple[str, str, str, Any, Position]
# Path, line, column, cause, excerpt, hint, and whether the last valid version is in use.
PackedProblem = tuple[str, int, int, str, str, str | None, bool]
# The rule's path, the keys that lead to the value, the cause, a hint, and whether a key is missing.
Violation = tuple[str, tuple[str, ...], str, str | None, bool]
# Of two files that match a domain, the one with the higher rank wins.
Rank = tuple[int, int]


class File(TypedDict):
    """One valid file."""

    path: str
    text: str
    patterns: list[tuple[str, Rank]]
    profile: tuple[str, Position] | None
    assignments: list[Assignment]  # Lowest precedence first.
    warnings: list[PackedProblem]


class Compiled(TypedDict):
    """Every file in force. What a domain with no policy does not need stays marshalled."""

    bodies: bytes | memoryview  # Each File, marshalled, end to end.
    files: dict[str, tuple[int, int]]  # Where in the bodies each starts and ends.
    names: dict[str, list[tuple[str, Rank]]]
    globs: list[tuple[str, str, str, Rank]]  # The literal prefix, the glob, the path and the rank.
    profiles: dict[str, str]
    groups: dict[str, str]
    rules: list[str]
    verdicts: bytes  # The violations of each policy that could be foreseen, by its repr.
    blocked: dict[str, str]  # A domain's name, and the path of its file that was never valid.
    host: dict[str, Any]
    problems: list[PackedProblem]
    waiting: bool
    generation: str
