"""An override of one key inside a limit, which must loosen nothing that it does not name."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Limit = dict[str, Any]

# In an assignment's key, between a limit or burst and the keys inside it: io.limit/per_gib/iops.
INSIDE = "/"
FAMILIES = {total: (f"read_{total}", f"write_{total}") for total in ("iops", "bandwidth")}


def amend(held: Limit, route: list[str], value: Any) -> Limit:
    """A copy with one value set, or removed by None."""
    key, *deeper = route
    inner = (amend(held.get(key, {}), deeper, value) or None) if deeper else value
    return {name: each for name, each in sorted({**held, key: inner}.items()) if each is not None}


def cap(limit: Limit, key: str, rate: int, may_raise: bool) -> Limit:
    """A limit has either a total or a rate for each direction, so one form may have to give way."""
    total = total_of(key)
    directions = FAMILIES[total]
    if key == total:
        if any(_is_tighter(limit, direction, rate) for direction in directions):
            for direction in directions:
                limit = _lower(limit, direction, rate, may_raise=False)
            return limit
        limit = {name: value for name, value in limit.items() if name not in directions}
    elif limit.get(total, rate + 1) <= rate:
        return limit
    else:
        limit = _by_direction(limit, total)
    return _lower(limit, key, rate, may_raise)


def burst_beside(burst: dict[str, int], key: str) -> dict[str, int] | None:
    """What is left of a burst once it can no longer exceed a cap on `key`."""
    kept = {name: value for name, value in burst.items() if total_of(name) != total_of(key)}
    return kept if kept.keys() - {"for"} else None


def is_rate(key: str) -> bool:
    return total_of(key) in FAMILIES


def total_of(key: str) -> str:
    return key.rpartition("_")[2]


def _is_tighter(limit: Limit, key: str, rate: int) -> bool:
    return key in limit.get("per_gib", ()) or limit.get(key, rate) < rate


def _lower(limit: Limit, key: str, rate: int, may_raise: bool) -> Limit:
    ceiling = rate if may_raise else min(rate, limit.get(key, rate))
    if limit.get("floor", {}).get(key, 0) > ceiling:
        limit = amend(limit, ["floor", key], ceiling)
    return amend(limit, [key], ceiling)


def _by_direction(limit: Limit, total: str) -> Limit:
    return {
        name: _by_direction(value, total) if isinstance(value, dict) else value
        for key, value in limit.items()
        for name in (FAMILIES[total] if key == total else [key])
    }
