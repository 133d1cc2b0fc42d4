"""The types of the compiled policy. They are plain data, so that marshal can store them.

Modules that hooks use import this one only for type checking.
"""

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
    description: str
    patterns: list[tuple[str, Rank]]  # The rank tells a tag from a name.
    profiles: list[tuple[str, Position]]  # Lowest precedence first.
    assignments: list[Assignment]  # Lowest precedence first.
    # The position of each limit that has a rate set to null, with "iops" or "bandwidth".
    null_rates: list[tuple[Position, str]]
    warnings: list[PackedProblem]


class Compiled(TypedDict):
    """All the files in force. Parts that a domain without a policy does not need stay as bytes."""

    bodies: bytes | memoryview  # Every File, marshalled, one after the other.
    files: dict[str, tuple[int, int]]  # Where each file starts and ends in `bodies`.
    names: dict[str, list[tuple[str, Rank]]]  # For a name or UUID, the files that match it.
    tags: dict[str, list[str]]  # For a tag, the paths of the files that match it.
    globs: list[tuple[str, str, str, Rank]]  # The literal prefix, the glob, the path and the rank.
    profiles: dict[str, str]  # Paths by name.
    groups: dict[str, str]  # Paths by name.
    rules: list[str]  # Paths.
    verdicts: bytes  # The rule violations of each policy that the compiler checked, by its repr.
    blocked: dict[str, str]  # A domain's name, and the path of its file that was never valid.
    host: dict[str, Any]
    problems: list[PackedProblem]
    waiting: bool  # Whether edited files are waiting for `apply` or `resume`.
    generation: str  # A hash that changes when a setting changes, but not when a comment does.
