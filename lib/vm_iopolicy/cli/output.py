"""Prints JSON, tables and warnings for the commands."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from vm_iopolicy.cli import streams

JSON_VERSION = 1


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps({"version": JSON_VERSION, **report}, indent=2))


def printable(text: str) -> str:
    """Escape control characters. Names come from users, and must not control the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def columns(rows: Iterable[Sequence[str]], indent: str = "") -> list[str]:
    """Align the rows in columns. A row is never wrapped, so that grep finds all of it."""
    table = [[printable(cell).replace("\n", "; ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in table]


def print_columns(rows: Iterable[Sequence[str]]) -> None:
    print_lines(columns(rows))


def warn(message: str) -> None:
    """Print to standard error. A failure is ignored, so that a command never stops halfway."""
    try:
        print(printable(message), file=sys.stderr)
    except OSError:
        streams.discard(sys.stderr)
