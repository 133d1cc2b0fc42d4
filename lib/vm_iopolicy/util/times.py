"""Formats times and durations for reports."""

from __future__ import annotations

import time

UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def duration(seconds: float) -> str:
    """Format a duration in its two largest units, as in 1h59m."""
    left = max(0, round(seconds))
    parts: list[str] = []
    for unit, length in UNITS.items():
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"
