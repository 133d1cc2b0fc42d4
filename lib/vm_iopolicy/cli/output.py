"""What commands print."""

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
    """Names come from users: keep their control characters away from the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def print_columns(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    """Aligned, one line a row and never wrapped, so that grep works."""
    table = [[printable(cell).replace("\n", "; ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print((indent + "  ".join(cells)).rstrip())


def warn(message: str) -> None:
    """Never fails: a message that nobody reads is no reason to stop halfway."""
    try:
        print(printable(message), file=sys.stderr)
    except OSError:
        streams.discard(sys.stderr)
