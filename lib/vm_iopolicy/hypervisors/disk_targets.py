"""Formats a disk's target for messages. A network target can hold a key or a password."""

from __future__ import annotations

import re


def shown(target: str) -> str:
    """A path is shown whole, and anything else only by its protocol."""
    if not target or target.startswith("/"):
        return target
    protocol = re.match(r"[a-z][a-z0-9+]*:", target)
    return f"{protocol[0] if protocol else ''}..."
