"""Reads and writes the comment that holds a guest's tags in its xl config.

    # vm-iopolicy-tags: (format 1) gold nightly

Whoever types the line may leave the format out, and may put commas between the tags.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from vm_iopolicy.hypervisors.xen.xl.config import Config
from vm_iopolicy.util.errors import Refused

VERSION = "1"
_LINE = re.compile(
    r"^[ \t]*#[ \t]*vm-iopolicy-tags:[ \t]*(?:\(format ([0-9.]+)\))?(.*)\n?", re.MULTILINE
)


def read(config: Config) -> list[str]:
    tags: list[str] = []
    for line in _LINE.finditer(config.text):
        if line[1] not in (None, VERSION):
            raise Refused(
                f"{config.place(line.start())}: the tags have format version {line[1]}, "
                f"and this release reads version {VERSION}",
                "upgrade vm-iopolicy here, or replace them with: vm-iopolicy tag set",
            )
        tags += line[2].replace(",", " ").split()
    return list(dict.fromkeys(tags))


def with_tags(text: str, tags: Sequence[str]) -> str:
    """Return the config's text with these tags in its first line, in place of any others."""
    line = f"# vm-iopolicy-tags: (format {VERSION}) {' '.join(tags)}\n" if tags else ""
    return line + _LINE.sub("", text)
