"""Which file a domain's policy goes in, and how that file names the domain and no other."""

from __future__ import annotations

import os
import re
from itertools import count
from typing import NamedTuple

from vm_iopolicy.policy.runtime import layout

LONGEST_STEM = 200


class Place(NamedTuple):
    path: str
    match: str | None  # None where the file's name says it.


class Namer:
    def __init__(self, config: str, domains: list[str]) -> None:
        self._folder = os.path.join(config, layout.DOMAINS)
        self._taken = {layout.stem(name) for name in layout.listing(self._folder, layout.SUFFIXES)}
        # A file that is broken from the start blocks the domain of its name, whatever it matches.
        self._domains = set(domains)

    def place(self, name: str) -> Place:
        if _is_stem(name) and name not in self._taken:
            stem, match = name, None
        else:
            plain = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).lstrip(".-")[:LONGEST_STEM] or "domain"
            stems = (plain if n == 1 else f"{plain}-{n}" for n in count(1))
            stem = next(each for each in stems if each not in self._taken | self._domains)
            match = exactly(name)
        self._taken.add(stem)
        return Place(os.path.join(self._folder, f"{stem}.yaml"), match)


def exactly(name: str) -> str:
    """A pattern for just this name."""
    return re.sub(r"[*?\[]", r"[\g<0>]", name)


def _is_stem(name: str) -> bool:
    is_visible = name.isprintable() and not name.startswith(".")
    return is_visible and "/" not in name and len(name.encode()) <= LONGEST_STEM
