"""Runs LVM's reporting commands and parses their JSON output."""

from __future__ import annotations

import json

from vm_iopolicy.host import commands


def rows(
    kind: str, fields: str, *arguments: str, timeout: float | None = 60
) -> list[dict[str, str]]:
    """Return the rows of `lvs` if `kind` is "lv", or of `pvs` if it is "pv". Sizes are in bytes."""
    form = ("--reportformat", "json", "--units", "b", "--nosuffix", "-o", fields)
    output = commands.run("lvm", f"{kind}s", *form, *arguments, timeout=timeout, package="lvm2")
    try:
        found: list[dict[str, str]] = json.loads(output)["report"][0][kind]
    except (ValueError, LookupError):
        raise commands.CommandFailed(f"{kind}s printed no report: {output[:200]!r}") from None
    return found
