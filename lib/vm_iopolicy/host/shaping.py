"""The rates that the kernel holds for a guest's tap device."""

from __future__ import annotations

import re

from vm_iopolicy.host import commands

RATE = re.compile(r"\b(?:htb|police)\b.*?\brate (\d+)([KMGT]?)bit")


def rate(device: str, to_guest: bool) -> int | None:
    """Bits a second, to the three or more digits that tc prints."""
    if to_guest:
        shown = commands.run("tc", "class", "show", "dev", device, package="iproute2")
    else:
        shown = commands.run("tc", "filter", "show", "dev", device, "ingress", package="iproute2")
    match = RATE.search(shown)
    return int(match[1]) * int(1000 ** " KMGT".index(match[2] or " ")) if match else None
