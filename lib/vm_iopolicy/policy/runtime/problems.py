"""Describes what is wrong with a policy file, and at which line and column."""

from __future__ import annotations

from vm_iopolicy.util.errors import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from vm_iopolicy.policy.runtime.compiled_types import PackedProblem, Position

EXCERPT_WIDTH = 100


class Problem:
    """One error or warning. The line and column are 0 if it concerns the whole file."""

    def __init__(
        self,
        path: str,
        line: int,
        column: int,
        cause: str,
        excerpt: str = "",
        hint: str | None = None,
        last_valid_in_use: bool = False,
    ) -> None:
        self.path = path
        self.line = line
        self.column = column
        self.cause = cause
        self.excerpt = excerpt
        self.hint = hint
        self.last_valid_in_use = last_valid_in_use
        self.related: list[str] = []  # The other files that take part. This is not stored.

    @classmethod
    def of_file(cls, path: str, cause: str, hint: str | None = None) -> Problem:
        return cls(path, 0, 0, cause, "", hint)

    @classmethod
    def at(
        cls, path: str, text: str, position: Position, cause: str, hint: str | None = None
    ) -> Problem:
        line, column = position
        lines = text.split("\n", line)
        excerpt = _excerpt(lines[line - 1], column) if line <= len(lines) else ""
        return cls(path, line, column, cause, excerpt, hint)

    def copy(self, related: Sequence[str] = (), last_valid_in_use: bool = False) -> Problem:
        """Return a copy that has these related files in addition to its own."""
        problem = Problem(*self.pack())
        problem.related = [*self.related, *related]
        problem.last_valid_in_use |= last_valid_in_use
        return problem

    def involves(self, path: str) -> bool:
        return path == self.path or path in self.related

    def pack(self) -> PackedProblem:
        return (
            self.path,
            self.line,
            self.column,
            self.cause,
            self.excerpt,
            self.hint,
            self.last_valid_in_use,
        )

    def report(self) -> dict[str, object]:
        """Return the problem for --json."""
        return {
            "path": self.path,
            "line": self.line or None,
            "column": self.column or None,
            "cause": self.cause,
            "hint": self.hint,
            "last_valid_in_use": self.last_valid_in_use,
        }

    def __str__(self) -> str:
        place = f"{self.path}:{self.line}:{self.column}" if self.line else self.path
        parts = [f"{place}: {self.cause}", self.excerpt, self.hint and f"hint: {self.hint}"]
        return "\n".join(part for part in parts if part)

    def __repr__(self) -> str:
        return f"Problem{self.pack()!r}"


class Invalid(Refused):
    """A file is not valid."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__("\n".join(map(str, problems)))
        self.problems = list(problems)


class InvalidCombination(Invalid):
    """Files are valid on their own, but together they do not give some domain a valid policy."""

    CONFLICT = "conflict"
    CONTRADICTION = "contradiction"
    FORBIDDEN = "forbidden by a rule"
    INCOMPLETE = "lacks what a rule requires"

    def __init__(self, kind: str, problem: Problem, suspects: list[str]) -> None:
        """`suspects` are the paths of the files that set the values, the likeliest cause first."""
        super().__init__(problem.copy(related=suspects))
        self.kind = kind
        self.suspects = suspects


def _excerpt(line: str, column: int) -> str:
    """Return the part of the line around the column, and a second line with a caret under it."""
    if not line.strip():
        return ""
    import re  # It is slow to import, and every hook imports this module.

    # Problems are logged, and a URI in `datastores` may hold a password, a key or a token.
    secret = r"(?<=://)[^\s\"']+(?=@)|(?:(?<=:key=)|(?<=\?)(?=\w+=))[^\s\"']+"
    line = re.sub(secret, lambda found: "*" * len(found[0]), line)
    indent = len(line) - len(line.lstrip())
    start = max(min(indent, column - 1), column - 1 - EXCERPT_WIDTH // 2)
    shown = "".join(c if c.isprintable() else " " for c in line[start : start + EXCERPT_WIDTH])
    return f"    {shown.rstrip()}\n    {' ' * (column - 1 - start)}^"
