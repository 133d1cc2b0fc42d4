"""Formats counts and lists of names for messages."""

from __future__ import annotations

from collections.abc import Iterable

MOST_NAMED = 3


def count(number: int, noun: str) -> str:
    """Return, for example, "1 guest" or "2 guests"."""
    return f"{number} {noun}" + ("" if number == 1 else "s")


def abbreviate(names: Iterable[str]) -> str:
    """Return the first few distinct names and a count of the rest, as in "a, b, c and 7 more"."""
    distinct = list(dict.fromkeys(names))
    rest = distinct[MOST_NAMED:]
    return ", ".join(distinct[:MOST_NAMED]) + (f" and {len(rest)} more" if rest else "")
