"""Chooses the name of a domain's policy file, and a `match` that selects only that domain."""

from __future__ import annotations

import os
import re
from itertools import count
from typing import NamedTuple

from vm_iopolicy.policy.runtime import config_files

LONGEST_STEM = 200


class FileName(NamedTuple):
    path: str
    match: str | None  # None if the file is named after the domain.


class Namer:
    """Gives each imported domain a file name that is not in use."""

    def __init__(self, config: str, domains: list[str]) -> None:
        self._folder = os.path.join(config, config_files.DOMAINS)
        self._taken = {
            config_files.stem(name)
            for name in config_files.listing(self._folder, config_files.SUFFIXES)
        }
        # Other domains' names are avoided too. A file that has never been valid blocks the domain
        # that it is named after, whatever its `match` says.
        self._domains = set(domains)

    def place(self, name: str) -> FileName:
        if _is_stem(name) and name not in self._taken:
            stem, match = name, None
        else:
            plain = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).lstrip(".-")[:LONGEST_STEM] or "domain"
            stems = (plain if n == 1 else f"{plain}-{n}" for n in count(1))
            stem = next(
                candidate for candidate in stems if candidate not in self._taken | self._domains
            )
            match = exactly(name)
        self._taken.add(stem)
        return FileName(os.path.join(self._folder, f"{stem}.yaml"), match)


def exactly(name: str) -> str:
    """Return a glob that matches only this name."""
    return re.sub(r"[*?\[]", r"[\g<0>]", name)


def _is_stem(name: str) -> bool:
    """Return whether the domain's name can be a file's name, before the suffix."""
    is_visible = name.isprintable() and not name.startswith(".")
    return is_visible and "/" not in name and len(name.encode()) <= LONGEST_STEM
