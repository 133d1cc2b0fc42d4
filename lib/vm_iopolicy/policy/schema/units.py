"""Parses the units of rates and sizes, for both the policy files and the command line.

The patterns are in lower case and have no character classes, so that `any_case` can rewrite them.
"""

from __future__ import annotations

import re

RATE = "(?:(k|m|g|t)(i?))?(bits?|bytes?|b)(/s|/sec|ps)?"
SIZE = "(?:k|m|g|t)(?:i?b|i)?"
# If the prefix is in the wrong case, then the case of the b or B cannot be trusted either.
_MISCASED = ("m", "g", "t")


def any_case(pattern: str) -> str:
    """Make a pattern ignore case. JSON Schema has no flag for that."""
    return re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern)


def size(unit: str) -> int:
    """Return the bytes in one unit. It is always a power of 1024, as in LVM and the kernel."""
    return 1 << 10 * _power(unit[0])


def bits(unit: str, of_disk: bool = False) -> int | None:
    """Return a unit in bits a second, or None if it is not a rate or could be bits or bytes."""
    found = re.fullmatch(any_case(RATE), unit)
    if not found:
        return None
    prefix, binary, base, per = found.groups("")
    factor: int = (1024 if binary else 1000) ** _power(prefix)
    if len(base) > 1:
        return factor if base.lower().startswith("bit") else 8 * factor
    if base == "B":
        return None if per == "PS" or prefix in _MISCASED else 8 * factor
    if of_disk:
        # In a unit with no capitals at all the b is ambiguous, and disks are measured in bytes.
        return 8 * factor if unit.islower() and per != "ps" else None
    # mbps is ambiguous, because tc reads it as megabytes a second.
    return None if binary or prefix in _MISCASED else factor


def _power(prefix: str) -> int:
    return ("", "k", "m", "g", "t").index(prefix.lower())
