"""Parses durations on the command line."""

from __future__ import annotations

import argparse
import re
from fractions import Fraction

from vm_iopolicy.util.times import UNITS

SHORTEST_WAIT, LONGEST_WAIT = 0.5, 3600
LONGEST_DOWNTIME = 2000  # QEMU's limit.
LONGEST = 366 * UNITS["d"]
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,3})?) ?(d|h|min|m|s) ?"


def period(text: str) -> int:
    """Parse a time such as 1h30m into seconds. A bare number is ambiguous, and is refused."""
    if not re.fullmatch(f"(?:{_PART}){{1,4}}", text.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90s, 30m, 2h or 1d")
    parts = re.findall(_PART, text.lower())
    seconds = int(sum(Fraction(count) * UNITS[unit[0]] for count, unit in parts))
    if not 1 <= seconds <= LONGEST:
        raise argparse.ArgumentTypeError(f"{text} is outside the range 1s to 366d")
    return seconds


def short_period(text: str) -> float:
    """Parse a time such as 300ms or 2s into seconds."""
    found = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]{1,3})?) ?(ms|s)", text.lower())
    value = float(found[1]) / (1000 if found[2] == "ms" else 1) if found else 0
    if not 0.001 <= value <= LONGEST_DOWNTIME:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time from 1ms to {LONGEST_DOWNTIME}s")
    return value


def seconds(text: str) -> float:
    try:
        value = float(text.removesuffix("s"))
    except ValueError:
        value = 0
    if not SHORTEST_WAIT <= value <= LONGEST_WAIT:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number of seconds from {SHORTEST_WAIT} to {LONGEST_WAIT}"
        )
    return value


def whole_seconds(text: str, lowest: int = 1) -> int:
    if not (re.fullmatch("[0-9]{1,9}", text) and lowest <= int(text) <= LONGEST_WAIT):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a whole number from {lowest} to {LONGEST_WAIT}"
        )
    return int(text)
