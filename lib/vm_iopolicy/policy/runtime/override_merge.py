"""Applies an override's values on top of the values from the policy files."""

from __future__ import annotations

from vm_iopolicy.policy.overrides import partial_limits
from vm_iopolicy.policy.runtime import contradictions
from vm_iopolicy.policy.runtime.problems import InvalidCombination

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from vm_iopolicy.policy.runtime.entry import Entry

NETWORK_RATES = ("egress", "ingress")
# The keys that can contradict other keys, from the least important to the most important.
DROP_ORDER = ("burst", "io.burst", "io.priority", "io.minimum", "aio", "cache", "io.class")


def apply(
    entries: dict[str, Entry], key: str, entry: Entry, by_glob: bool, manual: dict[str, Any]
) -> None:
    """Apply one assignment of an override to `entries`.

    `manual` has the limits that were set on the device by hand. They count where no file sets one.
    """
    key, *route = key.split(partial_limits.INSIDE)

    def value_of(name: str, origin: str) -> Any:
        is_set = origin in entries and entries[origin].value is not None
        return (entries[name].value if name in entries else None) if is_set else manual.get(name)

    current = value_of(key, key)
    if not route:
        if by_glob and key in NETWORK_RATES and current and entry.value:
            entry = entry.merged(entries.get(key), min(current, entry.value))
        entries[key] = entry
    elif key.endswith("burst"):
        changed = partial_limits.with_value(current or {}, route, entry.value)
        value = {"for": 1, **changed} if entry.value or changed.keys() - {"for"} else None
        entries[key] = entry.merged(entries.get(key), value)
    else:
        burst_key, is_rate = key.replace("limit", "burst"), partial_limits.is_rate(route[0])
        # A file's limit replaces a burst that was set by hand, too.
        burst = value_of(burst_key, key) or None
        if is_rate and entry.value is not None:
            limit = partial_limits.with_rate(
                current or {}, route[0], entry.value, may_raise=not by_glob
            )
        else:
            limit = partial_limits.with_value(current or {}, route, entry.value)
        entries[key] = entry.merged(entries.get(key), limit)
        new_burst = partial_limits.burst_without(burst, route[0]) if burst and is_rate else burst
        if new_burst != (entries[burst_key].value if burst_key in entries else None):
            entries[burst_key] = entry.merged(entries.get(burst_key), new_burst)


def drop_contradictions(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Return the entries without those that contradict an override.

    A file can be edited while an override is in force. The override wins until it ends.
    """
    candidates = [key for key in DROP_ORDER if key in entries]
    candidates.sort(key=lambda key: entries[key].is_override)
    kept = {key: entry for key, entry in entries.items() if key not in candidates}
    for key in ("limit", "io.limit"):
        if key in kept and not _is_consistent({key: kept[key]}):
            fallback = kept.pop(key).beneath
            kept |= {key: fallback} if fallback else {}
    for key in reversed(candidates):
        if _is_consistent(kept | {key: entries[key]}):
            kept[key] = entries[key]
    return kept


def _is_consistent(entries: dict[str, Entry]) -> bool:
    try:
        contradictions.check(entries)
    except InvalidCombination:
        return False
    return True
