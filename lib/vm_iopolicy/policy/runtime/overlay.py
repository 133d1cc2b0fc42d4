"""How an override's values are laid over those of the files."""

from __future__ import annotations

from vm_iopolicy.policy.overrides import caps
from vm_iopolicy.policy.runtime import contradictions
from vm_iopolicy.policy.runtime.problems import Fault

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from vm_iopolicy.policy.runtime.entry import Entry

RATES = ("egress", "ingress")
# The keys that can contradict others, those that matter least first.
YIELDING = ("burst", "io.burst", "io.priority", "io.minimum", "aio", "cache", "io.class")


def lay(
    entries: dict[str, Entry], key: str, entry: Entry, by_glob: bool, own: dict[str, Any]
) -> None:
    """`own` is what the device has by hand, which counts where the files say nothing."""
    key, *route = key.split(caps.INSIDE)

    def value_of(name: str, origin: str) -> Any:
        is_set = origin in entries and entries[origin].value is not None
        return (entries[name].value if name in entries else None) if is_set else own.get(name)

    held = value_of(key, key)
    if not route:
        if by_glob and key in RATES and held and entry.value:
            entry = entry.merged(entries.get(key), min(held, entry.value))
        entries[key] = entry
    elif key.endswith("burst"):
        amended = caps.amend(held or {}, route, entry.value)
        value = {"for": 1, **amended} if entry.value or amended.keys() - {"for"} else None
        entries[key] = entry.merged(entries.get(key), value)
    else:
        of_burst, is_rate = key.replace("limit", "burst"), caps.is_rate(route[0])
        # A file's limit replaces a hand-made burst too.
        burst = value_of(of_burst, key) or None
        if is_rate and entry.value is not None:
            limit = caps.cap(held or {}, route[0], entry.value, may_raise=not by_glob)
        else:
            limit = caps.amend(held or {}, route, entry.value)
        entries[key] = entry.merged(entries.get(key), limit)
        left = caps.burst_beside(burst, route[0]) if burst and is_rate else burst
        if left != (entries[of_burst].value if of_burst in entries else None):
            entries[of_burst] = entry.merged(entries.get(of_burst), left)


def make_way(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Files can change under an override. What then contradicts it is left out while it lasts."""
    candidates = [key for key in YIELDING if key in entries]
    candidates.sort(key=lambda key: entries[key].is_override)
    left = {key: entry for key, entry in entries.items() if key not in candidates}
    for key in ("limit", "io.limit"):
        if key in left and not _fit({key: left[key]}):
            fallback = left.pop(key).beneath
            left |= {key: fallback} if fallback else {}
    for key in reversed(candidates):
        if _fit(left | {key: entries[key]}):
            left[key] = entries[key]
    return left


def _fit(entries: dict[str, Entry]) -> bool:
    try:
        contradictions.refuse(entries)
    except Fault:
        return False
    return True
