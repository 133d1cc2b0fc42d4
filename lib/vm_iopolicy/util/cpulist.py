"""Parses and formats lists of CPUs or NUMA nodes as the kernel and libvirt write them: 0-3,^2,8."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

HIGHEST = 16383


def parse(text: str) -> list[int]:
    """Return the sorted members. Raises ValueError with the cause."""
    members: set[int] = set()
    for part in text.split(",") if text.strip() else ():
        item = part.strip()
        ends = [end.strip() for end in item.removeprefix("^").split("-")]
        if len(ends) > 2 or not all(e.isascii() and e.isdigit() and len(e) <= 20 for e in ends):
            raise ValueError(f"{item[:40]!r} is neither a number nor a range such as 2-3")
        first, last = int(ends[0]), int(ends[-1])
        if first > last:
            raise ValueError(f"the range {first}-{last} runs backwards")
        if last > HIGHEST:
            raise ValueError(f"{last} is above the highest possible number, {HIGHEST}")
        if item.startswith("^"):
            members.difference_update(range(first, last + 1))
        else:
            members.update(range(first, last + 1))
    return sorted(members)


def to_text(members: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for member in sorted(set(members)):
        if runs and runs[-1][1] == member - 1:
            runs[-1][1] = member
        else:
            runs.append([member, member])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
