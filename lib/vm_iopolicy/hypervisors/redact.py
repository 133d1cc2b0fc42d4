"""Hides secrets in messages. The target of a network disk can hold a key or a password."""

from __future__ import annotations

import re


def disk_target(target: str) -> str:
    """Return a path unchanged, and of any other target only the protocol."""
    if not target or target.startswith("/"):
        return target
    protocol = re.match(r"[a-z][a-z0-9+]*:", target)
    return f"{protocol[0] if protocol else ''}..."
